"""Convolutions, pooling and stencils. No kernel is flipped."""

from __future__ import annotations

from opkiln.workbench.judge import sizes
from opkiln.workbench.judge.deferred import Arguments, F, Tensor
from opkiln.workbench.judge.draw import Draw
from opkiln.workbench.judge.problem import Problem, from_operator, rows_of

_IMAGE = (
    "const float* input, const float* kernel, float* output, int input_rows, int input_cols, "
    "int kernel_rows, int kernel_cols"
)
_FLIPPED = "the kernel is flipped; tap j meets input[i + j]"


def _unpadded(d: Draw, *size: int) -> Arguments:
    image, kernel = size[: len(size) // 2], size[len(size) // 2 :]
    result = (side - taps + 1 for side, taps in zip(image, kernel, strict=True))
    return d(*image), d(*kernel), d.out(*result), *size


def _blurred(input: Tensor, kernel: Tensor) -> Tensor:
    return F.conv2d(input[None], kernel[None, None], padding="same")


def _pool(d: Draw, n: int, c: int, h: int, w: int, size: int, stride: int, pad: int) -> Arguments:
    rows, columns = ((side + 2 * pad - size) // stride + 1 for side in (h, w))
    return d(n, c, h, w), d.out(n, c, rows, columns), n, c, h, w, size, stride, pad


def _jacobi(input: Tensor) -> Tensor:
    y = input.clone()
    y[1:-1, 1:-1] = (input[:-2, 1:-1] + input[2:, 1:-1] + input[1:-1, :-2] + input[1:-1, 2:]) / 4
    return y


def _causal(x: Tensor, weight: Tensor, bias: Tensor, L: int, K: int) -> Tensor:
    padded = F.pad(x, (0, 0, K - 1, 0))
    return sum((weight[:, k] * padded[:, K - 1 - k :][:, :L] for k in range(K)), bias)


PROBLEMS = (
    from_operator(
        "correlate",
        lambda input, kernel: (input, kernel),
        name="conv1d",
        aliases="1d-convolution",
        declaration="const float* input, const float* kernel, float* output, int input_size, "
        "int kernel_size",
        statement="For i up to input_size - kernel_size, write the sum over j of "
        "input[i + j] * kernel[j]. The kernel has at most 2047 taps.",
        is_easy=True,
        make=_unpadded,
        sizes=sizes.FILTERS,
        timed=[(1_500_000, 2047)],
        probe=(16384, 127),
        tolerance=1e-4,
        row=lambda at, input, kernel: {"input": input[at : at + len(kernel)]},
        mistakes={_FLIPPED: lambda input, kernel: input.unfold(0, len(kernel), 1) @ kernel.flip(0)},
        work=lambda output, kernel: output.numel() * kernel.numel(),
    ),
    from_operator(
        "max_pool2d",
        lambda input, kernel_size, stride, padding: (
            *(input, (kernel_size,) * 2, (stride,) * 2, (padding,) * 2, (1, 1), False),
        ),
        name="max-pool-2d",
        aliases="2d-max-pooling",
        declaration="const float* input, float* output, int N, int C, int H, int W, "
        "int kernel_size, int stride, int padding",
        statement="input is N x C x H x W. Write the maximum of each square window. Each side of "
        "the output is (side + 2 padding - kernel_size) / stride + 1, rounded down. Padding never "
        "wins.",
        make=_pool,
        sizes=sizes.POOLS,
        timed=[(4, 64, 256, 256, 3, 2, 1)],
        probe=(2, 8, 128, 128, 3, 2, 1),
        flat=True,
        sums=False,
        mistakes={
            "the maximum starts at 0 or at FLT_MIN, which is positive; start at -INFINITY": (
                lambda input, kernel_size, stride, padding: F.max_pool2d(
                    input, kernel_size, stride, padding
                ).relu()
            ),
            "padding counts as 0, and should never win": (
                lambda input, kernel_size, stride, padding: F.max_pool2d(
                    F.pad(input, (padding,) * 4), kernel_size, stride
                )
            ),
        },
    ),
    Problem(
        name="2d-convolution",
        declaration=_IMAGE,
        statement="Write to output[i, j] the sum of input[i + a, j + b] * kernel[a, b], wherever "
        "the whole kernel fits. The kernel's sides are at most 31.",
        make=_unpadded,
        sizes=sizes.parse(
            "1x1x1x1 2x3x1x2 3x3x2x2 5x4x3x1 17x18x3x3 20x35x5x4 33x31x31x31 40x67x31x2 "
            "50x49x15x15 130x97x3x5"
        ),
        timed=[(3072, 3072, 15, 15)],
        flat=True,
        reference=lambda input, kernel: F.conv2d(input[None], kernel[None, None]),
        length=lambda kernel: kernel.numel(),
        row=lambda at, input, kernel: {"input": input[at : at + len(kernel)]},
        mistakes={
            _FLIPPED: lambda input, kernel: F.conv2d(input[None], kernel.flip(0, 1)[None, None])
        },
        work=lambda output, kernel: output.numel() * kernel.numel(),
    ),
    Problem(
        name="3d-convolution",
        declaration="const float* input, const float* kernel, float* output, int input_depth, "
        "int input_rows, int input_cols, int kernel_depth, int kernel_rows, int kernel_cols",
        statement="Write to output[i, j, k] the sum of input[i + a, j + b, k + c] * "
        "kernel[a, b, c], wherever the whole kernel fits. The kernel's sides are at most 5.",
        make=_unpadded,
        sizes=sizes.parse(
            "1x1x1x1x1x1 2x2x3x1x2x2 3x4x5x2x3x1 5x5x5x5x5x5 6x9x11x3x2x4 10x7x35x2x3x3 "
            "9x10x11x5x5x5 19x18x34x3x1x2"
        ),
        timed=[(256, 128, 128, 5, 5, 5)],
        reference=lambda input, kernel: F.conv3d(input[None], kernel[None, None]),
        length=lambda kernel: kernel.numel(),
        row=lambda at, input, kernel: {"input": input[at : at + len(kernel)]},
        work=lambda output, kernel: output.numel() * kernel.numel(),
    ),
    Problem(
        name="gaussian-blur",
        declaration=_IMAGE,
        statement="The kernel's sides are odd and at most 21. Centre it on each pixel, and write "
        "the sum of its taps times the pixels under them, with zeros outside the image. It need "
        "not be symmetric or sum to 1.",
        make=lambda d, h, w, a, b: (d(h, w), d.uniform(0, 1, a, b), d.out(h, w), h, w, a, b),
        sizes=sizes.parse(
            "1x1x1x1 1x1x3x3 2x3x3x3 5x4x3x5 16x16x3x3 17x35x7x5 9x8x21x21 33x31x21x3 130x97x5x5"
        ),
        timed=[(512, 512, 7, 7), (4096, 4096, 7, 7)],
        flat=True,
        reference=_blurred,
        length=lambda kernel: kernel.numel(),
        mistakes={_FLIPPED: lambda input, kernel: _blurred(input, kernel.flip(0, 1))},
        work=lambda output, kernel: output.numel() * kernel.numel(),
    ),
    Problem(
        name="jacobi-stencil-2d",
        aliases="2d-jacobi-stencil",
        declaration="const float* input, float* output, int rows, int cols",
        statement="input is rows x cols. Write for each inner cell the mean of the four cells that "
        "share an edge with it, and copy the border.",
        make=lambda d, rows, columns: (d(rows, columns), d.out(rows, columns), rows, columns),
        sizes=sizes.RECTANGLES,
        timed=[(8192, 8192)],
        limit=100,
        reference=_jacobi,
        length=lambda: 4,
    ),
    Problem(
        name="causal-depthwise-conv1d",
        declaration="const float* x, const float* weight, const float* bias, float* output, "
        "int B, int L, int D, int K",
        statement="x and output are B x L x D, and weight is D x K, with K at most 8. Write "
        "bias[d] plus the sum of weight[d, k] * x[b, l - k, d] over the k that are at most l.",
        make=lambda d, b, n, c, k: (d(b, n, c), d(c, k), d(c), d.out(b, n, c), b, n, c, k),
        sizes=sizes.parse(
            "1x1x1x1 1x2x1x2 2x3x2x4 2x5x3x3 3x17x33x4 1x9x257x8 2x130x5x7 3x65x130x4"
        ),
        timed=[(8, 2048, 4096, 4)],
        reference=_causal,
        length=lambda K: K + 1,
        tolerance=1e-4,
        row=rows_of("x"),
        mistakes={
            "the taps are in reverse order; tap 0 meets the current position": (
                lambda x, weight, bias, L, K: _causal(x, weight.flip(1), bias, L, K)
            )
        },
    ),
)
