"""These are the judge's problems, easiest first."""

from __future__ import annotations

import re
from functools import partial
from typing import TYPE_CHECKING, Any

from opkiln.core.errors import unknown_name
from opkiln.core.late_import import Deferred
from opkiln.workbench.judge import sizes
from opkiln.workbench.judge.problem import Draw, Problem

if TYPE_CHECKING:
    import torch
    import torch.nn.functional as F
    from torch import Tensor

    from opkiln.core.signature import Arguments
    from opkiln.core.tensors import Shape
else:  # Listing the problems must not wait for PyTorch.
    torch, F = Deferred("torch"), Deferred("torch.nn.functional")

_UNARY = "const float* input, float* output, int N"
_BINARY = "const float* A, const float* B, float* C, int N"
_FULL = (2**26,)
_vector = partial(Problem, sizes=sizes.LENGTHS, probe=(2**18,))
_harder = partial(Problem, is_easy=False, sums=True)


def _unary(d: Draw, n: int) -> Arguments:
    return d(n), d.out(n), n


def _first(x: Tensor, *_: Any) -> Arguments:
    return (x,)


def _two(a: Tensor, b: Tensor, *_: Any) -> Arguments:
    return a, b


def _at(x: Tensor, index: Tensor) -> Tensor:
    """Return what a solution reads at these flat positions, with NaN for those past the end."""
    return F.pad(x.flatten(), (0, 1), value=torch.nan)[index.clamp(max=x.numel())]


def _strided(x: Tensor, rows: int, columns: int, stride: int) -> Tensor:
    return _at(x, torch.arange(rows)[:, None] * stride + torch.arange(columns))


def _gray(pixels: Tensor) -> Tensor:
    return pixels @ pixels.new_tensor([0.299, 0.587, 0.114])


def _glu(name: str, formula: str, mistakes: Any, timed: Shape) -> Problem:
    return _vector(
        name,
        _UNARY,
        f"N is even, and a and b are the two halves of input. Write the N / 2 values of {formula}.",
        lambda d, n: (d(2 * n), d.out(n), 2 * n),
        name,
        _first,
        timed=[timed, _FULL],
        mistakes={text: lambda x, *_, f=f: f(*x.chunk(2)) for text, f in mistakes.items()},
    )


def _heads(x: Tensor, h: int) -> Tensor:
    return x.view(len(x), h, -1).transpose(0, 1)[None]


def _attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(q[None], k[None], v[None], **options)


def _pool(d: Draw, n: int, c: int, h: int, w: int, size: int, stride: int, pad: int) -> Arguments:
    rows, columns = ((side + 2 * pad - size) // stride + 1 for side in (h, w))
    return d(n, c, h, w), d.out(n, c, rows, columns), n, c, h, w, size, stride, pad


_UNSCALED = "the scores are not divided by the square root of the head size"
PROBLEMS = (
    _vector(
        "vector-add",
        _BINARY,
        "Write A[i] + B[i] to C[i], for N elements.",
        lambda d, n: (d(n), d(n), d.out(n), n),
        "add",
        _two,
        timed=[(25_000_000,)],
    ),
    Problem(
        "matrix-add",
        _BINARY,
        "A, B and C are N x N. Write A + B to C.",
        lambda d, n: (d(n, n), d(n, n), d.out(n, n), n),
        "add",
        _two,
        sizes.SIDES,
        [(4096,)],
        (512,),
    ),
    Problem(
        "matrix-copy",
        "const float* A, float* B, int N",
        "Copy the N x N matrix A to B.",
        lambda d, n: (d(n, n), d.out(n, n), n),
        "copy",
        _first,
        sizes.SIDES,
        [(4096,)],
        (512,),
    ),
    Problem(
        "color-inversion",
        "unsigned char* image, int width, int height",
        "The image has height x width pixels of four bytes: red, green, blue and alpha. In place, "
        "turn each colour v into 255 - v. Alpha stays.",
        lambda d, w, h: (d(h * w * 4), w, h),
        "invert_colors",
        lambda image, *_: (image.view(-1, 4),),
        sizes.RECTANGLES,
        [(4096, 5120)],
        (512, 512),
        "uint8",
        in_place=True,
        mistakes={"alpha is inverted too; leave every fourth byte alone": lambda x, *_: 255 - x},
    ),
    Problem(
        "rgb-to-grayscale",
        "const float* input, float* output, int width, int height",
        "The image has height x width pixels of three floats. Write 0.299 R + 0.587 G + 0.114 B "
        "for each.",
        lambda d, w, h: (d(h * w * 3), d.out(h * w), w, h),
        "rgb_to_grayscale",
        lambda image, *_: (image.view(-1, 3),),
        sizes.RECTANGLES,
        [(2048, 2048), (4096, 4096)],
        (512, 512),
        mistakes={
            "the image is read as RGBA; a pixel has 3 values, so pixel i starts at 3 * i": (
                lambda x, y, *_: _gray(_strided(x, len(y), 3, 4))
            ),
            "red and blue are swapped": lambda x, *_: _gray(x.view(-1, 3).flip(1)),
            "the channels are read as planes, and they are interleaved": (
                lambda x, *_: _gray(x.view(3, -1).T)
            ),
        },
    ),
    _vector(
        "relu",
        _UNARY,
        "Write max(x, 0) for each of the N inputs x.",
        _unary,
        "relu",
        _first,
        timed=[(25_000_000,)],
    ),
    _vector(
        "leaky-relu",
        _UNARY,
        "For each of the N inputs x, write x if it is positive, and else 0.01 x.",
        _unary,
        "leaky_relu",
        lambda x, *_: (x, 0.01),
        timed=[(50_000_000,)],
        mistakes={"the slope is 0.1, and should be 0.01": lambda x, *_: F.leaky_relu(x, 0.1)},
    ),
    _vector(
        "sigmoid",
        "const float* X, float* Y, int N",
        "Write 1 / (1 + exp(-X[i])) to Y[i], for N elements.",
        _unary,
        "sigmoid",
        _first,
        timed=[(50_000_000,)],
        mistakes={"the exponent has lost its minus sign": lambda x, *_: torch.sigmoid(-x)},
    ),
    _vector(
        "silu",
        _UNARY,
        "Write x / (1 + exp(-x)) for each of the N inputs x.",
        _unary,
        "silu",
        _first,
        timed=[(50_000,), _FULL],
        mistakes={"this is the sigmoid; multiply it by x": lambda x, *_: torch.sigmoid(x)},
    ),
    _vector(
        "value-clipping",
        "const float* input, float* output, float lo, float hi, int N",
        "Write min(max(x, lo), hi) for each of the N inputs x. lo is at most hi.",
        lambda d, n: (d(n), d.out(n), *sorted(d(2).tolist()), n),
        "clip",
        lambda x, _, lo, hi, n: (x, lo, hi),
        timed=[(100_000,), _FULL],
    ),
    _glu(
        "swiglu",
        "silu(a) * b, where silu(a) = a / (1 + exp(-a))",
        {"the gate is on the wrong half; silu takes the first": lambda a, b: a * F.silu(b)},
        (50_000,),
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
        (500_000,),
    ),
    _vector(
        "reverse-array",
        "float* input, int N",
        "Reverse the N elements in place.",
        lambda d, n: (d(n), n),
        "reverse",
        lambda x, _: (x, 0),
        timed=[(25_000_000,)],
        in_place=True,
        mistakes={
            "the array is as it was: each pair is swapped twice, or never; swap only N / 2": (
                lambda x, _: x
            )
        },
    ),
    _vector(
        "interleave",
        "const float* A, const float* B, float* output, int N",
        "A and B have N elements. Write the 2 N values A[0], B[0], A[1], B[1] and so on.",
        lambda d, n: (d(n), d(n), d.out(2 * n), n),
        "interleave",
        _two,
        timed=[(25_000_000,)],
        mistakes={"B comes first, and A should": lambda a, b, *_: torch.stack([b, a], 1)},
    ),
    Problem(
        "conv1d",
        "const float* input, const float* kernel, float* output, int input_size, int kernel_size",
        "For i up to input_size - kernel_size, write the sum over j of input[i + j] * kernel[j]. "
        "The kernel has at most 2047 taps.",
        lambda d, n, k: (d(n), d(k), d.out(n - k + 1), n, k),
        "correlate",
        _two,
        sizes.FILTERS,
        [(1_500_000, 2047)],
        (16384, 127),
        sums=True,
        mistakes={
            "the kernel is flipped; tap j meets input[i + j]": (
                lambda x, h, *_: x.unfold(0, len(h), 1) @ h.flip(0)
            )
        },
    ),
    Problem(
        "matmul",
        "const float* A, const float* B, float* C, int M, int N, int K",
        "A is M x N and B is N x K. Write their M x K product to C. Mind that N is the inner size.",
        lambda d, m, n, k: (d(m, n), d(n, k), d.out(m, k), m, n, k),
        "matmul",
        _two,
        sizes.PRODUCTS,
        [(8192, 6144, 4096)],
        (128, 128, 128),
        sums=True,
        mistakes={
            "B is read with a row stride of N; it is N x K, so its rows are K apart": (
                lambda a, b, _, m, n, k: a @ _strided(b, n, k, n)
            ),
            "B is read with a row stride of M; it is N x K, so its rows are K apart": (
                lambda a, b, _, m, n, k: a @ _strided(b, n, k, m)
            ),
            "A is read with a row stride of K; it is M x N, so its rows are N apart": (
                lambda a, b, _, m, n, k: _strided(a, m, n, k) @ b
            ),
            "B is read transposed": lambda a, b, _, m, n, k: a @ b.view(k, n).T,
            "K is taken for the inner size; here that is N": (
                lambda a, b, c, m, n, k: _at(
                    _strided(a, m, k, k) @ _strided(b, k, n, n), torch.arange(m * k)
                )
            ),
        },
    ),
    Problem(
        "transpose",
        "const float* input, float* output, int rows, int cols",
        "input is rows x cols. Write its cols x rows transpose.",
        lambda d, rows, columns: (d(rows, columns), d.out(columns, rows), rows, columns),
        "transpose",
        _first,
        sizes.RECTANGLES,
        [(7000, 6000)],
        (512, 512),
        mistakes={"rows and cols are swapped": lambda x, y, *_: x.view(y.shape).T},
    ),
    _vector(
        "rainbow-table",
        "const int* input, unsigned int* output, int N, int R",
        "Hash each of the N inputs R times over with 32-bit FNV-1a: start from 2166136261, and for "
        "each of the four bytes, low byte first, XOR it in and multiply by 16777619.",
        lambda d, n: (d(n), d.out(n, dtype=torch.uint32), n, 10 if n > 2**17 else n % 4 + 1),
        "fnv1a",
        lambda x, _, n, rounds: (x, rounds),
        timed=[(5_000_000,)],
        dtype_name="int32",
    ),
    Problem(
        "simple-inference",
        "const float* input, const float* weight, const float* bias, float* output",
        "solve(input, model, output): model is an nn.Linear, perhaps with no bias, and input is a "
        "batch of rows. Write the model's result to output.",
        lambda d, m, k, n: (d(m, k), d(n, k), d(n) if m % 4 else None, d.out(m, n)),
        "linear",
        lambda x, weight, bias, _: (x, weight, bias, None),
        sizes.PRODUCTS,
        [(1000, 512, 256)],
        (128, 128, 128),
        languages=("pytorch",),
        mistakes={"the bias is missing": lambda x, weight, *_: x @ weight.T},
    ),
    _harder(
        "reduction",
        _UNARY,
        "Write the sum of the N inputs to output[0].",
        lambda d, n: (d(n), d.out(1), n),
        "sum",
        lambda x, *_: (x, (0,), True),
        sizes.LENGTHS,
        [(4_194_304,), _FULL],
        (2**18,),
        whole_numbers=True,
    ),
    _harder(
        "dot-product",
        "const float* A, const float* B, float* result, int N",
        "Write the sum of A[i] * B[i] over N elements to result[0].",
        lambda d, n: (d(n), d(n), d.out(1), n),
        "matmul",
        _two,
        sizes.LENGTHS,
        [(5,), _FULL],
        (2**18,),
        whole_numbers=True,
    ),
    _harder(
        "prefix-sum",
        _UNARY,
        "Write input[0] + ... + input[i] to output[i], for N elements.",
        _unary,
        "cumsum",
        lambda x, *_: (x, 0),
        sizes.LENGTHS,
        [(250_000,), _FULL],
        (2**18,),
        whole_numbers=True,
        mistakes={
            "the scan is exclusive; each sum includes its own element": lambda x, *_: (
                x.cumsum(0) - x
            )
        },
    ),
    _harder(
        "softmax",
        _UNARY,
        "The N inputs are one vector. Write exp(x) / sum(exp(x)); exp(x) itself may overflow.",
        _unary,
        "softmax",
        lambda x, *_: (x, 0),
        sizes.LENGTHS[:-1],
        [(500_000,), _FULL],
        (2**18,),
    ),
    _harder(
        "max-pool-2d",
        "const float* input, float* output, int N, int C, int H, int W, int kernel_size, "
        "int stride, int padding",
        "input is N x C x H x W. Write the maximum of each square window. Each side of the output "
        "is (side + 2 padding - kernel_size) / stride + 1, rounded down. Padding never wins.",
        _pool,
        "max_pool2d",
        lambda x, *rest: (x, *((each, each) for each in (*rest[-3:], 1)), False),
        sizes.POOLS,
        [(4, 64, 256, 256, 3, 2, 1)],
        (2, 8, 128, 128, 3, 2, 1),
        sums=False,
        mistakes={
            "the maximum starts at 0 or at FLT_MIN, which is positive; start at -INFINITY": (
                lambda x, *rest: F.max_pool2d(x, *rest[-3:]).relu()
            ),
            "padding counts as 0, and should never win": (
                lambda x, *rest: F.max_pool2d(F.pad(x, rest[-1:] * 4), *rest[-3:-1])
            ),
        },
    ),
    _harder(
        "gemm-fp16",
        "const half* A, const half* B, half* C, int M, int N, int K, float alpha, float beta",
        "A is M x K, B is K x N and C is M x N; each size is at least 16. Replace C by "
        "alpha A B + beta C, computed in float.",
        lambda d, m, n, k: (d(m, k), d(k, n), d(m, n), m, n, k, (m % 3 + 1) / 2, (n % 5 - 2) / 2),
        "matmul",
        _two,
        sizes.HALF_PRODUCTS,
        [(1024, 1024, 1024), (4096, 4096, 4096)],
        (128, 128, 128),
        "float16",
        in_place=True,
        sums=False,
        finish=lambda y, a, b, c, m, n, k, alpha, beta: alpha * y + beta * c,
        mistakes={"beta C is missing": lambda a, b, c, m, n, k, alpha, beta: alpha * a @ b},
    ),
    _harder(
        "softmax-attention",
        "const float* Q, const float* K, const float* V, float* output, int M, int N, int d",
        "Q and output are M x d, and K and V are N x d, with d at most 128. Write "
        "softmax(Q K^T / sqrt(d)) V, with the softmax over each row.",
        lambda d, m, n, size: (d(m, size), d(n, size), d(n, size), d.out(m, size), m, n, size),
        "attention",
        lambda q, k, v, *_: (q[None, None], k[None, None], v[None, None], None, False, None, False),
        sizes.QUERIES,
        [(512, 256, 128), (8192, 8192, 128)],
        (64, 128, 64),
        mistakes={_UNSCALED: lambda q, k, v, *_: _attend(q, k, v, scale=1.0)},
    ),
    _harder(
        "causal-attention",
        "const float* Q, const float* K, const float* V, float* output, int M, int d",
        "All four are M x d, with d at most 128. Write softmax(Q K^T / sqrt(d)) V, where row i "
        "sees only the keys 0 to i.",
        lambda d, m, size: (d(m, size), d(m, size), d(m, size), d.out(m, size), m, size),
        "attention",
        lambda q, k, v, *_: (q[None, None], k[None, None], v[None, None], None, True, None, False),
        sizes.CAUSAL,
        [(5000, 128)],
        (128, 64),
        mistakes={
            "there is no mask: row i sees the keys after i": lambda q, k, v, *_: _attend(q, k, v),
            _UNSCALED: lambda q, k, v, *_: _attend(q, k, v, scale=1.0, is_causal=True),
        },
    ),
    _harder(
        "multi-head-attention",
        "const float* Q, const float* K, const float* V, float* output, int N, int d_model, int h",
        "All four are N x d_model, with d_model at most 1024. Each of the h heads is a run of "
        "d = d_model / h columns. For each, write softmax(Q K^T / sqrt(d)) V to its own columns.",
        lambda d, n, size, h: (d(n, size), d(n, size), d(n, size), d.out(n, size), n, size, h),
        "attention",
        lambda q, k, v, _, n, size, h: (
            *(_heads(x, h) for x in (q, k, v)),
            None,
            False,
            None,
            False,
        ),
        sizes.HEADS,
        [(1024, 1024, 16)],
        (64, 128, 2),
        finish=lambda y, *_: y[0].transpose(0, 1),
        mistakes={
            "the scores are divided by sqrt(d_model), and not by that of a head's size": (
                lambda q, k, v, _, n, size, h: _attend(
                    *(_heads(x, h)[0] for x in (q, k, v)), scale=size**-0.5
                )[0].transpose(0, 1)
            )
        },
    ),
)


def plain(name: str) -> str:
    """Letter case, a leading number and the kind of separator make no difference."""
    return re.sub(r"^\d+-", "", re.sub(r"[\W_]+", "-", name.lower()).strip("-"))


def find(name: str) -> Problem | None:
    """Return the problem of this name, ignoring case, separators and a leading number."""
    return next((problem for problem in PROBLEMS if problem.name == plain(name)), None)


def named(name: str) -> Problem:
    if problem := find(name):
        return problem
    raise unknown_name("problem", name, (problem.name for problem in PROBLEMS))
