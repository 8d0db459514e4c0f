"""Matrix products."""

from __future__ import annotations

from typing import Any

from opkiln.workbench.judge import sizes
from opkiln.workbench.judge.deferred import Arguments, F, Tensor, torch
from opkiln.workbench.judge.draw import Draw
from opkiln.workbench.judge.problem import Problem, from_operator, rows_of
from opkiln.workbench.judge.problems.misreading import read_at, strided

_BATCHES = sizes.parse(
    "1x1x1x1 2x1x2x1 2x2x3x4 3x5x4x3 2x16x16x16 3x17x15x18 1x2x3x1024 128x3x2x2 2x33x65x31 "
    "3x66x70x64"
)


def _batched(kind: str, **fields: Any) -> Problem:
    return Problem(
        declaration=f"const {kind}* A, const {kind}* B, {kind}* C, int BATCH, int M, int N, int K",
        outputs="C",
        statement="A is BATCH x M x K, B is BATCH x K x N and C is BATCH x M x N. Write the "
        "product of each pair of matrices, summed in float.",
        make=lambda d, b, m, n, k: (d(b, m, k), d(b, k, n), d.out(b, m, n), b, m, n, k),
        sizes=_BATCHES,
        timed=[(32, 256, 256, 256)],
        limit=10,
        reference=lambda A, B: A @ B,
        length=lambda K: K,
        row=rows_of("A", "B"),
        work=lambda C, K: C.numel() * K,
        **fields,
    )


def _sparse(d: Draw, m: int, n: int, *k: int) -> Arguments:
    a = d(m, n) * d.chance(0.35 if m * n > 8 else 1, m, n)
    return a, d(n, *k), d.out(m, *k), m, n, *k, int(a.count_nonzero())


def _int8_case(d: Draw, m: int, n: int, k: int) -> Arguments:
    a, b = (d.integers(-128, 127, *shape, dtype=torch.int8) for shape in ((m, k), (k, n)))
    # The last scale leaves most results in range, and makes a few saturate.
    scales = d.uniform(0.05, 0.1, 3) * torch.tensor([1, 1, 8 * k**0.5])
    zero_points = (d.between(-20, 20) for _ in range(3))
    return a, b, d.out(m, n, dtype=torch.int8), m, n, k, *scales.tolist(), *zero_points


def _int8_product(A: Tensor, B: Tensor, nudge: float = 1, **p: Any) -> Tensor:
    sums = (A.double() - p["zero_point_A"]) @ (B.double() - p["zero_point_B"])
    scaled = sums * (nudge * p["scale_A"] * p["scale_B"] / p["scale_C"])
    return (scaled.round() + p["zero_point_C"]).clamp(-128, 127)


def _int8_nearest(got: Tensor, **named: Any) -> Tensor:
    """Near a tie, the order of the scales decides which way a result rounds."""
    low, high = (_int8_product(nudge=nudge, **named) for nudge in (1 - 1e-6, 1 + 1e-6))
    return torch.where(got == low, low, high)


def _int4_case(d: Draw, m: int, n: int, k: int, group: int) -> Arguments:
    packed = d.integers(0, 255, n, k // 2, dtype=torch.uint8)
    scales = d.uniform(0.01, 0.11, n, k // group)
    return d(m, k), packed, scales, d.out(m, n), m, n, k, group


def _int4_weights(w_q: Tensor, scales: Tensor, group_size: int) -> Tensor:
    nibbles = torch.stack([w_q >> 4, w_q & 15], 2).flatten(1).to(scales.dtype)
    return ((nibbles - 8) * scales.repeat_interleave(group_size, 1)).T


def _power_terms(input: Tensor, N: int, P: int) -> Arguments:
    """A solution may multiply any two lower powers, and later products spread their errors."""
    powers = [torch.linalg.matrix_power(input, p).abs() for p in range(P)]
    return 2 * sum((powers[p] @ powers[P - p]).max() for p in range(1, P)), N


def _lora_case(d: Draw, batch: int, inner: int, outer: int, rank: int) -> Arguments:
    weights = (
        d.normal(*shape, scale=0.2) for shape in ((outer, inner), (rank, inner), (outer, rank))
    )
    scalars = batch, inner, outer, rank, d.between(1, 6) / 4
    return d(batch, inner), *weights, d.out(batch, outer), *scalars


def _mlp_case(d: Draw, m: int, n: int, hidden: int) -> Arguments:
    shapes = (n, hidden), (n, hidden), (hidden, n)
    return d(m, n), *(d.normal(*s, scale=s[0] ** -0.5) for s in shapes), d.out(m, n), m, n, hidden


def _mlp_terms(x: Tensor, W_gate: Tensor, W_up: Tensor, W_down: Tensor) -> Arguments:
    hidden = (x.abs() @ W_gate.abs()) * (x @ W_up).abs() + (x @ W_gate).abs() * (
        x.abs() @ W_up.abs()
    )
    return hidden @ W_down.abs(), sum(W_up.shape)


PROBLEMS = (
    from_operator(
        "matmul",
        lambda A, B: (A, B),
        name="matmul",
        aliases="matrix-multiplication",
        declaration="const float* A, const float* B, float* C, int M, int N, int K",
        outputs="C",
        statement="A is M x N and B is N x K. Write their M x K product to C. Mind that N is the "
        "inner size.",
        is_easy=True,
        make=lambda d, m, n, k: (d(m, n), d(n, k), d.out(m, k), m, n, k),
        sizes=sizes.PRODUCTS,
        timed=[(8192, 6144, 4096)],
        probe=(128, 128, 128),
        tolerance=1e-4,
        row=rows_of("A"),
        mistakes={
            "B is read with a row stride of N; it is N x K, so its rows are K apart": (
                lambda A, B, N, K: A @ strided(B, N, K, N)
            ),
            "B is read with a row stride of M; it is N x K, so its rows are K apart": (
                lambda A, B, M, N, K: A @ strided(B, N, K, M)
            ),
            "A is read with a row stride of K; it is M x N, so its rows are N apart": (
                lambda A, B, M, N, K: strided(A, M, N, K) @ B
            ),
            "B is read transposed": lambda A, B, N, K: A @ B.view(K, N).T,
            "K is taken for the inner size; here that is N": (
                lambda A, B, M, N, K: read_at(
                    strided(A, M, K, K) @ strided(B, K, N, N), torch.arange(M * K)
                )
            ),
        },
        work=lambda M, N, K: M * N * K,
    ),
    from_operator(
        "linear",
        lambda input, weight, bias: (input, weight, bias, None),
        name="simple-inference",
        declaration="const float* input, const float* weight, const float* bias, float* output",
        statement="solve(input, model, output): model is an nn.Linear, perhaps with no bias, and "
        "input is a batch of rows. Write the model's result to output.",
        is_easy=True,
        languages=("pytorch",),
        sums=False,
        make=lambda d, m, k, n: (d(m, k), d(n, k), d(n) if m % 4 else None, d.out(m, n)),
        sizes=sizes.PRODUCTS,
        timed=[(1000, 512, 256)],
        mistakes={"the bias is missing": lambda input, weight: input @ weight.T},
        work=lambda input, weight: len(input) * weight.numel(),
    ),
    from_operator(
        "matmul",
        lambda A, B: (A, B),
        lambda y, C, alpha, beta: alpha * y + beta * C,
        name="gemm-fp16",
        aliases="gemm general-matrix-multiplication general-matrix-multiplication-gemm",
        declaration="const half* A, const half* B, half* C, int M, int N, int K, float alpha, "
        "float beta",
        outputs="C",
        statement="A is M x K, B is K x N and C is M x N; each size is at least 16. Replace C by "
        "alpha A B + beta C, computed in float.",
        make=lambda d, m, n, k: (
            *(d(m, k), d(k, n), d(m, n), m, n, k),
            *((m % 3 + 1) / 2, (n % 5 - 2) / 2),
        ),
        sizes=sizes.HALF_PRODUCTS,
        timed=[(1024, 1024, 1024), (4096, 4096, 4096)],
        probe=(128, 128, 128),
        dtype_name="float16",
        in_place=True,
        tolerance=0.05,
        row=rows_of("A"),
        mistakes={"beta C is missing": lambda A, B, alpha: alpha * A @ B},
        work=lambda M, N, K: M * N * K,
    ),
    _batched(
        "float", name="batched-matrix-multiplication", aliases="batched-matrix-multiplication-fp32"
    ),
    _batched(
        "half",
        name="fp16-batched-matmul",
        aliases="fp16-batched-matrix-multiplication",
        dtype_name="float16",
        data=("normal", "large", "small"),
        tolerance=0.05,
    ),
    Problem(
        name="int8-quantized-matmul",
        declaration="const int8_t* A, const int8_t* B, int8_t* C, int M, int N, int K, "
        "float scale_A, float scale_B, float scale_C, int zero_point_A, int zero_point_B, "
        "int zero_point_C",
        outputs="C",
        statement="A is M x K, B is K x N and C is M x N. Multiply A - zero_point_A by "
        "B - zero_point_B in integers. Scale by scale_A scale_B / scale_C, round to the nearest "
        "whole number, add zero_point_C, and clamp to -128..127.",
        make=_int8_case,
        sizes=sizes.PRODUCTS,
        timed=[(8192, 4096, 2048)],
        data=("normal",),
        reference=_int8_product,
        nearest=_int8_nearest,
        row=rows_of("A"),
        work=lambda M, N, K: M * N * K,
    ),
    Problem(
        name="int4-matmul",
        aliases="int4-weight-only-quantized-matmul",
        declaration="const half* x, const uint8_t* w_q, const half* scales, half* y, int M, "
        "int N, int K, int group_size",
        outputs="y",
        statement="x is M x K and y is M x N. Each row of w_q packs K nibbles into K / 2 bytes, "
        "high nibble first. W[n, k] = (nibble - 8) * scales[n, k / group_size], where group_size "
        "is a power of two that divides K. Write x W^T, summed in float.",
        make=_int4_case,
        sizes=sizes.parse(
            "1x1x2x2 2x3x4x2 3x5x16x4 16x16x32x32 17x15x48x16 5x33x256x128 65x66x192x64"
        ),
        timed=[(4096, 4096, 4096, 128)],
        dtype_name="float16",
        data=("normal", "large", "negative"),
        reference=lambda x, w_q, scales, group_size: x @ _int4_weights(w_q, scales, group_size),
        # Tensor cores need W rounded to half. Those errors are independent, so they add as squares.
        terms=lambda x, w_q, scales, group_size, K: (
            x.abs() @ (w := _int4_weights(w_q, scales, group_size)).abs(),
            K,
            (x.square() @ w.square()).sqrt(),
        ),
        tolerance=1e-2,
        row=rows_of("x"),
        work=lambda M, N, K: M * N * K,
    ),
    Problem(
        name="sparse-matrix-vector-multiplication",
        declaration="const float* A, const float* x, float* y, int M, int N, int nnz",
        outputs="y",
        statement="A is M x N and stored in full, though only nnz of its elements, about a third, "
        "are not zero. Write A x to y.",
        make=_sparse,
        sizes=sizes.RECTANGLES,
        timed=[(1000, 10_000)],
        reference=lambda A, x: A @ x,
        length=lambda N: N,
        tolerance=1e-3,
    ),
    Problem(
        name="sparse-matrix-dense-matrix-multiplication",
        declaration="const float* A, const float* B, float* C, int M, int N, int K, int nnz",
        outputs="C",
        statement="A is M x N and stored in full, though only nnz of its elements, about a third, "
        "are not zero. B is N x K. Write their M x K product to C.",
        make=_sparse,
        sizes=sizes.PRODUCTS,
        timed=[(4096, 2048, 512)],
        limit=10,
        reference=lambda A, B: A @ B,
        length=lambda N: N,
        tolerance=1e-3,
        row=rows_of("A"),
        work=lambda M, N, K: M * N * K,
    ),
    Problem(
        name="matrix-power",
        declaration="const float* input, float* output, int N, int P",
        statement="input is N x N. Write the product of P copies of it, for P from 1 to 20.",
        make=lambda d, n, p: (d.normal(n, n, scale=n**-0.5), d.out(n, n), n, p),
        sizes=sizes.parse("1x1 2x1 2x2 3x3 4x20 5x4 16x7 17x6 33x13 32x8 65x3 130x2"),
        timed=[(512, 3)],
        data=("normal",),
        flat=True,
        reference=lambda input, P: torch.linalg.matrix_power(input, P),
        terms=_power_terms,
        tolerance=1e-4,
        mistakes={"each element is raised to the power P": lambda input, P: input**P},
        work=lambda N, P: N**3 * (P.bit_length() - 1),
    ),
    Problem(
        name="lora-linear",
        declaration="const float* x, const float* W, const float* A, const float* B, "
        "float* output, int batch, int d_in, int d_out, int rank, float lora_scale",
        statement="x is batch x d_in, W is d_out x d_in, A is rank x d_in and B is d_out x rank. "
        "Write x W^T + lora_scale (x A^T) B^T.",
        make=_lora_case,
        sizes=sizes.parse("1x2x2x1 2x3x4x2 5x7x6x3 16x32x16x8 17x33x31x5 3x1031x9x4 33x130x70x65"),
        timed=[(256, 4096, 4096, 64)],
        reference=lambda x, W, A, B, lora_scale: x @ W.T + lora_scale * (x @ A.T) @ B.T,
        length=lambda d_in, rank: d_in + rank,
        tolerance=1e-4,
        row=rows_of("x"),
        mistakes={"the low-rank term is missing": lambda x, W: x @ W.T},
        work=lambda batch, W, A, B: batch * (W.numel() + A.numel() + B.numel()),
    ),
    Problem(
        name="swiglu-mlp-block",
        declaration="const float* x, const float* W_gate, const float* W_up, const float* W_down, "
        "float* output, int M, int d_model, int d_ffn",
        statement="x and output are M x d_model, W_gate and W_up are d_model x d_ffn, and W_down "
        "is d_ffn x d_model. Write (silu(x W_gate) * (x W_up)) W_down.",
        make=_mlp_case,
        sizes=sizes.parse("1x1x1 1x2x3 2x3x4 5x4x9 16x16x32 17x15x34 3x33x260 33x64x65 66x70x130"),
        timed=[(512, 4096, 14336)],
        limit=10,
        reference=lambda x, W_gate, W_up, W_down: (F.silu(x @ W_gate) * (x @ W_up)) @ W_down,
        terms=_mlp_terms,
        tolerance=1e-4,
        work=lambda M, W_up: 3 * M * W_up.numel(),
    ),
)
