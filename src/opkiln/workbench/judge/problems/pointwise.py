"""Problems in which an element of the result needs only one or a few of the input."""

from __future__ import annotations

from functools import partial
from typing import Any

from opkiln.workbench.judge import sizes
from opkiln.workbench.judge.deferred import Arguments, F, Tensor, torch
from opkiln.workbench.judge.draw import Draw
from opkiln.workbench.judge.problem import Problem, from_operator, rows_of
from opkiln.workbench.judge.problems.misreading import strided

UNARY = "const float* input, float* output, int N"
_BINARY = "const float* A, const float* B, float* C, int N"
FULL = (2**26,)
_easy = partial(from_operator, is_easy=True, sums=False)
_vector = partial(_easy, sizes=sizes.LENGTHS, probe=(2**18,))
_square = partial(_easy, sizes=sizes.SIDES, timed=[(4096,)], probe=(512,))
_image = partial(_easy, sizes=sizes.RECTANGLES, probe=(512, 512))


def unary(d: Draw, n: int) -> Arguments:
    return d(n), d.out(n), n


def _input(input: Tensor) -> Arguments:
    return (input,)


def _gray(pixels: Tensor) -> Tensor:
    return pixels @ pixels.new_tensor([0.299, 0.587, 0.114])


def _glu(name: str, formula: str, mistakes: Any, **fields: Any) -> Problem:
    return _vector(
        name,
        _input,
        name=name,
        declaration=UNARY,
        statement="N is even, and a and b are the two halves of input. "
        f"Write the N / 2 values of {formula}.",
        make=lambda d, n: (d(2 * n), d.out(n), 2 * n),
        # The gate may be computed as 1 + tanh or 1 + erf, whose error is absolute.
        terms=lambda input: (torch.mul(*input.chunk(2)).abs(), 1),
        mistakes={text: lambda input, f=f: f(*input.chunk(2)) for text, f in mistakes.items()},
        **fields,
    )


def _rope(d: Draw, m: int, n: int) -> Arguments:
    cos, sin = (d.normal(m, n // 2).repeat(1, 2) for _ in range(2))
    return d(m, n), cos, sin, d.out(m, n), m, n


def _rotate_half(x: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], -1)


def _dequantized(X: Tensor, S: Tensor, M: int, N: int, TILE_SIZE: int) -> Tensor:
    return X * S[torch.arange(M) // TILE_SIZE][:, torch.arange(N) // TILE_SIZE]


PROBLEMS = (
    _vector(
        "add",
        lambda A, B: (A, B),
        name="vector-add",
        aliases="vector-addition",
        declaration=_BINARY,
        outputs="C",
        statement="Write A[i] + B[i] to C[i], for N elements.",
        make=lambda d, n: (d(n), d(n), d.out(n), n),
        timed=[(25_000_000,)],
    ),
    _square(
        "add",
        lambda A, B: (A, B),
        name="matrix-add",
        aliases="matrix-addition",
        declaration=_BINARY,
        outputs="C",
        statement="A, B and C are N x N. Write A + B to C.",
        make=lambda d, n: (d(n, n), d(n, n), d.out(n, n), n),
    ),
    _square(
        "copy",
        lambda A: (A,),
        name="matrix-copy",
        declaration="const float* A, float* B, int N",
        outputs="B",
        statement="Copy the N x N matrix A to B.",
        make=lambda d, n: (d(n, n), d.out(n, n), n),
    ),
    _image(
        "invert_colors",
        lambda image: (image.view(-1, 4),),
        name="color-inversion",
        declaration="unsigned char* image, int width, int height",
        outputs="image",
        statement="The image has height x width pixels of four bytes: red, green, blue and alpha. "
        "In place, turn each colour v into 255 - v. Alpha stays.",
        make=lambda d, w, h: (d(h * w * 4), w, h),
        timed=[(4096, 5120)],
        dtype_name="uint8",
        in_place=True,
        mistakes={
            "alpha is inverted too; leave every fourth byte alone": lambda image: 255 - image
        },
    ),
    _image(
        "rgb_to_grayscale",
        lambda input: (input.view(-1, 3),),
        name="rgb-to-grayscale",
        declaration="const float* input, float* output, int width, int height",
        statement="The image has height x width pixels of three floats. "
        "Write 0.299 R + 0.587 G + 0.114 B for each.",
        make=lambda d, w, h: (d(h * w * 3), d.out(h * w), w, h),
        timed=[(2048, 2048), (4096, 4096)],
        mistakes={
            "the image is read as RGBA; a pixel has 3 values, so pixel i starts at 3 * i": (
                lambda input, output: _gray(strided(input, len(output), 3, 4))
            ),
            "red and blue are swapped": lambda input: _gray(input.view(-1, 3).flip(1)),
            "the channels are read as planes, and they are interleaved": (
                lambda input: _gray(input.view(3, -1).T)
            ),
        },
    ),
    _vector(
        "relu",
        _input,
        name="relu",
        aliases="relu-activation",
        declaration=UNARY,
        statement="Write max(x, 0) for each of the N inputs x.",
        make=unary,
        timed=[(25_000_000,)],
    ),
    _vector(
        "leaky_relu",
        lambda input: (input, 0.01),
        name="leaky-relu",
        declaration=UNARY,
        statement="For each of the N inputs x, write x if it is positive, and else 0.01 x.",
        make=unary,
        timed=[(50_000_000,)],
        tolerance=1e-6,
        mistakes={"the slope is 0.1, and should be 0.01": lambda input: F.leaky_relu(input, 0.1)},
    ),
    _vector(
        "sigmoid",
        lambda X: (X,),
        name="sigmoid",
        aliases="sigmoid-activation",
        declaration="const float* X, float* Y, int N",
        outputs="Y",
        statement="Write 1 / (1 + exp(-X[i])) to Y[i], for N elements.",
        make=unary,
        timed=[(50_000_000,)],
        terms=lambda: (1.0, 1),  # The error of (1 + tanh(x / 2)) / 2 is absolute.
        mistakes={"the exponent has lost its minus sign": lambda X: torch.sigmoid(-X)},
    ),
    _vector(
        "silu",
        _input,
        name="silu",
        aliases="sigmoid-linear-unit",
        declaration=UNARY,
        statement="Write x / (1 + exp(-x)) for each of the N inputs x.",
        make=unary,
        timed=[(50_000,), FULL],
        mistakes={"this is the sigmoid; multiply it by x": lambda input: torch.sigmoid(input)},
    ),
    _vector(
        "clip",
        lambda input, lo, hi: (input, lo, hi),
        name="value-clipping",
        declaration="const float* input, float* output, float lo, float hi, int N",
        statement="Write min(max(x, lo), hi) for each of the N inputs x. lo is at most hi.",
        make=lambda d, n: (d(n), d.out(n), *sorted(d(2).tolist()), n),
        timed=[(100_000,), FULL],
    ),
    _glu(
        "swiglu",
        "silu(a) * b, where silu(a) = a / (1 + exp(-a))",
        {"the gate is on the wrong half; silu takes the first": lambda a, b: a * F.silu(b)},
        aliases="swish-gated-linear-unit",
        timed=[(50_000,), FULL],
        tolerance=(1e-4, 1e-5),
    ),
    _glu(
        "geglu",
        "a * gelu(b), where gelu(b) = b (1 + erf(b / sqrt(2))) / 2",
        {
            "the gate is on the wrong half; gelu takes the second": lambda a, b: F.gelu(a) * b,
            "this is gelu's tanh approximation; use erf": (
                lambda a, b: a * F.gelu(b, approximate="tanh")
            ),
        },
        aliases="gaussian-error-gated-linear-unit",
        timed=[(500_000,), FULL],
        tolerance=1e-4,
    ),
    _vector(
        "reverse",
        lambda input: (input, 0),
        name="reverse-array",
        declaration="float* input, int N",
        outputs="input",
        statement="Reverse the N elements in place.",
        make=lambda d, n: (d(n), n),
        timed=[(25_000_000,)],
        in_place=True,
        mistakes={
            "the array is as it was: each pair is swapped twice, or never; swap only N / 2": (
                lambda input: input
            )
        },
    ),
    _vector(
        "interleave",
        lambda A, B: (A, B),
        name="interleave",
        aliases="interleave-arrays",
        declaration="const float* A, const float* B, float* output, int N",
        statement="A and B have N elements. Write the 2 N values A[0], B[0], A[1], B[1] and so on.",
        make=lambda d, n: (d(n), d(n), d.out(2 * n), n),
        timed=[(25_000_000,)],
        mistakes={"B comes first, and A should": lambda A, B: torch.stack([B, A], 1)},
    ),
    _image(
        "transpose",
        _input,
        name="transpose",
        aliases="matrix-transpose",
        declaration="const float* input, float* output, int rows, int cols",
        statement="input is rows x cols. Write its cols x rows transpose.",
        make=lambda d, rows, columns: (d(rows, columns), d.out(columns, rows), rows, columns),
        timed=[(7000, 6000)],
        mistakes={"rows and cols are swapped": lambda input, output: input.view(output.shape).T},
    ),
    _vector(
        "fnv1a",
        lambda input, R: (input, R),
        name="rainbow-table",
        declaration="const int* input, unsigned int* output, int N, int R",
        statement="Hash each of the N inputs R times over with 32-bit FNV-1a: start from "
        "2166136261, and for each of the four bytes, low byte first, XOR it in and multiply by "
        "16777619.",
        make=lambda d, n: (d(n), d.out(n, dtype=torch.uint32), n, 10 if n > 2**17 else n % 4 + 1),
        timed=[(5_000_000,)],
        dtype_name="int32",
    ),
    Problem(
        name="rope-embedding",
        aliases="rotary-positional-embedding",
        declaration="float* Q, float* cos, float* sin, float* output, int M, int D",
        statement="All four are M x D, and D is even. A row of Q has halves a and b. Write "
        "(a, b) * cos + (-b, a) * sin. Each table's second half repeats its first.",
        make=_rope,
        sizes=sizes.parse("1x2 2x4 3x6 5x16 17x34 33x64 4x130 65x128 3x2050 1025x8 515x128"),
        timed=[(1_048_576, 128)],
        reference=lambda Q, cos, sin: Q * cos + _rotate_half(Q) * sin,
        terms=lambda Q, cos, sin: ((Q * cos).abs() + (_rotate_half(Q) * sin).abs(), 2),
        tolerance=1e-4,
        row=rows_of("Q", "cos", "sin"),
        mistakes={
            "the turn goes the wrong way": lambda Q, cos, sin: Q * cos - _rotate_half(Q) * sin
        },
    ),
    Problem(
        name="weight-dequantization",
        declaration="const float* X, const float* S, float* Y, int M, int N, int TILE_SIZE",
        outputs="Y",
        statement="X and Y are M x N, cut into square tiles of side TILE_SIZE (16, 32, 64 or 128); "
        "the last ones may be partial. S is a matrix with one scale for each tile. "
        "Write each element of X times its tile's scale.",
        make=lambda d, m, n, t: (d(m, n), d.normal(-(-m // t), -(-n // t)), d.out(m, n), m, n, t),
        sizes=sizes.parse(
            "1x1x16 3x17x16 16x16x16 33x31x16 40x70x32 65x129x64 130x257x128 515x259x32"
        ),
        timed=[(8192, 8192, 128)],
        reference=_dequantized,
        terms=lambda: (0.0, 1),
    ),
)
