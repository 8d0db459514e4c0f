"""Sums and counts."""

from __future__ import annotations

from functools import partial

from opkiln.workbench.judge import sizes
from opkiln.workbench.judge.deferred import Arguments, F, Tensor, torch
from opkiln.workbench.judge.draw import Draw
from opkiln.workbench.judge.problem import Problem, from_operator
from opkiln.workbench.judge.problems.pointwise import FULL, UNARY

_sum = partial(from_operator, sizes=sizes.LENGTHS, probe=(2**18,), whole_numbers=True)
_counted = partial(Problem, dtype_name="int32")
_ENDS = "Indices start at 0, and both ends are included."


def _dot(d: Draw, n: int) -> Arguments:
    return d(n), d(n), d.out(1), n


def _count(d: Draw, *shape: int) -> Arguments:
    x = d.integers(1, 4, *shape)
    return x, d.out(1), *shape, int(x.view(-1)[-1])


def _box(d: Draw, *shape: int) -> Arguments:
    ends = (end for n in shape for end in (d.between(0, n // 3), d.between(2 * n // 3, n - 1)))
    return d.integers(1, 10, *shape), d.out(1), *shape, *ends


def _box_sum(x: Tensor, *ends: int) -> Tensor:
    return x[tuple(slice(a, b + 1) for a, b in zip(ends[::2], ends[1::2], strict=True))].sum()


def _best_window(input: Tensor, window_size: int) -> Tensor:
    sums = F.pad(input.cumsum(0), (1, 0))
    return (sums[window_size:] - sums[:-window_size]).max()


PROBLEMS = (
    _sum(
        "sum",
        lambda input: (input, (0,), True),
        name="reduction",
        declaration=UNARY,
        statement="Write the sum of the N inputs to output[0].",
        make=lambda d, n: (d(n), d.out(1), n),
        timed=[(4_194_304,), FULL],
    ),
    _sum(
        "matmul",
        lambda A, B: (A, B),
        name="dot-product",
        declaration="const float* A, const float* B, float* result, int N",
        outputs="result",
        statement="Write the sum of A[i] * B[i] over N elements to result[0].",
        make=_dot,
        timed=[(5,), FULL],
    ),
    Problem(
        name="fp16-dot-product",
        declaration="const half* A, const half* B, half* result, int N",
        outputs="result",
        statement="Add up A[i] * B[i] over N elements in float, and round the sum once, into "
        "result[0].",
        make=_dot,
        sizes=sizes.LENGTHS,
        timed=[(100_000_000,)],
        dtype_name="float16",
        limit=4,
        data=("normal", "small"),
        whole_numbers=True,
        reference=lambda A, B: A @ B,
        length=lambda N: N,
        tolerance=0.05,
    ),
    Problem(
        name="monte-carlo-integration",
        declaration="const float* y_samples, float* result, float a, float b, int n_samples",
        outputs="result",
        statement="y_samples holds a function's values at n_samples points from a to b. Write "
        "(b - a) times their mean to result[0].",
        make=lambda d, n: (d(n) + 1, d.out(1), d.between(-40, 3) / 4, d.between(4, 40) / 4, n),
        sizes=sizes.LENGTHS[:-1],
        timed=[(10_000_000,), FULL],
        reference=lambda y_samples, a, b: (b - a) * y_samples.mean(),
        terms=lambda y_samples, a, b, n_samples: ((b - a) * y_samples.abs().mean(), n_samples),
        tolerance=1e-2,
    ),
    _counted(
        name="count-array-element",
        declaration="const int* input, int* output, int N, int K",
        statement="Write to output[0] how many of the N inputs equal K.",
        make=_count,
        sizes=sizes.LENGTHS,
        timed=[(100_000_000,)],
        reference=lambda input, K: (input == K).sum(),
    ),
    _counted(
        name="count-2d-array-element",
        declaration="const int* input, int* output, int N, int M, int K",
        statement="input is N x M. Write to output[0] how many of its elements equal K.",
        make=_count,
        sizes=sizes.RECTANGLES,
        timed=[(10_000, 10_000)],
        reference=lambda input, K: (input == K).sum(),
    ),
    _counted(
        name="count-3d-array-element",
        declaration="const int* input, int* output, int N, int M, int K, int P",
        statement="input is N x M x K. Write to output[0] how many of its elements equal P.",
        make=_count,
        sizes=sizes.BOXES,
        timed=[(500, 500, 500)],
        reference=lambda input, P: (input == P).sum(),
    ),
    _counted(
        name="subarray-sum",
        declaration="const int* input, int* output, int N, int S, int E",
        statement=f"Write input[S] + ... + input[E] to output[0]. {_ENDS}",
        make=_box,
        sizes=sizes.LENGTHS,
        timed=[(100_000_000,)],
        reference=lambda input, S, E: _box_sum(input, S, E),
        reads_all=False,
        mistakes={"input[E] is left out": lambda input, S, E: input[S:E].sum()},
    ),
    _counted(
        name="2d-subarray-sum",
        declaration="const int* input, int* output, int N, int M, int S_ROW, int E_ROW, "
        "int S_COL, int E_COL",
        statement="input is N x M. Write to output[0] the sum over rows S_ROW to E_ROW and columns "
        f"S_COL to E_COL. {_ENDS}",
        make=_box,
        sizes=sizes.RECTANGLES,
        timed=[(10_000, 10_000)],
        reference=lambda input, S_ROW, E_ROW, S_COL, E_COL: _box_sum(
            input, S_ROW, E_ROW, S_COL, E_COL
        ),
        reads_all=False,
    ),
    _counted(
        name="3d-subarray-sum",
        declaration="const int* input, int* output, int N, int M, int K, int S_DEP, int E_DEP, "
        "int S_ROW, int E_ROW, int S_COL, int E_COL",
        statement="input is N x M x K. Write to output[0] the sum over planes S_DEP to E_DEP, rows "
        f"S_ROW to E_ROW and columns S_COL to E_COL. {_ENDS}",
        make=_box,
        sizes=sizes.BOXES,
        timed=[(500, 500, 500)],
        reference=lambda input, S_DEP, E_DEP, S_ROW, E_ROW, S_COL, E_COL: _box_sum(
            input, S_DEP, E_DEP, S_ROW, E_ROW, S_COL, E_COL
        ),
        reads_all=False,
    ),
    _counted(
        name="max-subarray-sum",
        declaration="const int* input, int* output, int N, int window_size",
        statement="Write to output[0] the largest sum of exactly window_size neighbouring inputs. "
        "It may be negative.",
        make=lambda d, n, w: (d.integers(-10, -1 if n % 4 == 1 else 10, n), d.out(1), n, w),
        sizes=sizes.parse(
            "1x1 2x1 3x2 5x5 8x3 33x7 66x20 258x31 1025x1 1027x513 4099x1100 9002x40"
        ),
        timed=[(50_000, 25_000)],
        reference=_best_window,
        mistakes={
            "the maximum starts at 0, and the answer may be negative": (
                lambda input, window_size: _best_window(input, window_size).relu()
            )
        },
    ),
    _counted(
        name="histogramming",
        aliases="histogram",
        declaration="const int* input, int* histogram, int N, int num_bins",
        outputs="histogram",
        statement="The N inputs lie from 0 to num_bins - 1, and num_bins is at most 1024. Write to "
        "histogram[v] how many of them equal v.",
        make=lambda d, n, bins: (d.integers(0, bins - 1, n), d.out(bins), n, bins),
        sizes=sizes.parse(
            "1x1 2x3 7x4 33x2 256x256 257x31 5x1024 1025x300 4099x1024 33001x1 262147x1000"
        ),
        timed=[(50_000_000, 256)],
        reference=lambda input, num_bins: torch.bincount(input, minlength=num_bins),
    ),
)
