"""Softmax and the normalisations."""

from __future__ import annotations

from opkiln.workbench.judge import sizes
from opkiln.workbench.judge.deferred import Arguments, Tensor, torch
from opkiln.workbench.judge.draw import Draw
from opkiln.workbench.judge.problem import Problem, from_operator
from opkiln.workbench.judge.problems.pointwise import FULL, UNARY, unary

_EPS = 1e-5
_STANDARD = "(x - mean) / sqrt(variance + eps)"
_ROWS = sizes.parse("1x1 1x2 2x3 5x4 3x33 17x32 33x65 4x257 2x1025 1025x3 3x4096 130x515")


def _standardized(x: Tensor, dim: int, eps: float) -> Tensor:
    variance, mean = torch.var_mean(x, dim, correction=0, keepdim=True)
    return (x - mean) * (variance + eps).rsqrt()


def _size_of_standardized(x: Tensor, dim: int, eps: float) -> Tensor:
    """Allow for the mean's rounding, and for a variance found as mean(x^2) - mean(x)^2."""
    scale = (x.var(dim, correction=0, keepdim=True) + eps).rsqrt()
    cancellation = x.square().mean(dim, keepdim=True) * scale.square()
    centred = (x.abs() + x.abs().mean(dim, keepdim=True)) * scale
    return centred + _standardized(x, dim, eps).abs() * cancellation


def rms_normalized(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _affine(d: Draw, channels: int) -> Arguments:
    return d.uniform(0.5, 2, channels), d.uniform(-1, 1, channels)


def _rows(d: Draw, n: int, c: int) -> Arguments:
    return d(n, c), *_affine(d, c), d.out(n, c), n, c, _EPS


def _groups(X: Tensor, gamma: Tensor, beta: Tensor, N: int, G: int, eps: float) -> Tensor:
    y = _standardized(X.view(N, G, -1), 2, eps).view_as(X)
    return y * gamma[:, None, None] + beta[:, None, None]


def _group_terms(X: Tensor, gamma: Tensor, beta: Tensor, N: int, G: int, eps: float) -> Arguments:
    size = _size_of_standardized(X.view(N, G, -1), 2, eps).view_as(X)
    return size * gamma[:, None, None] + beta.abs()[:, None, None], X.numel() // (N * G)


def _tokens(d: Draw, b: int, t: int, v: int, p: int, n: int) -> Arguments:
    ids = d.integers(0, v - 1, b, t), d.integers(0, p - 1, t)
    return *ids, d(v, n), d(p, n), *_affine(d, n), d.out(b, t, n), b, t, v, p, n, _EPS


def _embedded(
    token_ids: Tensor,
    position_ids: Tensor,
    token_embeddings: Tensor,
    position_embeddings: Tensor,
    **_: object,
) -> Tensor:
    return token_embeddings[token_ids.long()] + position_embeddings[position_ids.long()]


def _softmax_terms(input: Tensor, output: Tensor, N: int) -> Arguments:
    # exp(x - logsumexp(x)) rounds a number as large as the maximum, and that is a relative error.
    return output * (1 + (input.abs() + input.max().abs()) / (4 + N / 8)), N


PROBLEMS = (
    from_operator(
        "softmax",
        lambda input: (input, 0),
        name="softmax",
        declaration=UNARY,
        statement="The N inputs are one vector. Write exp(x) / sum(exp(x)); exp(x) itself may "
        "overflow.",
        make=unary,
        sizes=sizes.LENGTHS[:-1],
        timed=[(500_000,), FULL],
        probe=(2**18,),
        terms=_softmax_terms,
    ),
    Problem(
        name="rms-normalization",
        declaration="const float* input, float gamma, float beta, float* output, int N, float eps",
        statement="The N inputs are one vector. Write gamma x / sqrt(mean(x^2) + eps) + beta.",
        make=lambda d, n: (d(n), d.between(1, 12) / 4, d.between(-4, 4) / 4, d.out(n), n, _EPS),
        sizes=sizes.FEW_LENGTHS,
        timed=[(100_000,), FULL],
        limit=100,
        reference=lambda input, gamma, beta, eps: gamma * rms_normalized(input, eps) + beta,
        length=lambda N: N,
    ),
    Problem(
        name="fused-residual-add-rms-norm",
        aliases="fused-residual-add-and-rms-norm",
        declaration="const float* x, const float* residual, const float* weight, float* out, "
        "int N, int C, float eps",
        outputs="out",
        statement="x, residual and out are N x C. For each row z of x + residual, write "
        "z / sqrt(mean(z^2) + eps) * weight.",
        make=lambda d, n, c: (d(n, c), d(n, c), d.uniform(0.5, 1.5, c), d.out(n, c), n, c, _EPS),
        sizes=[*_ROWS, (2, 40_003)],
        timed=[(4096, 4096)],
        limit=10,
        reference=lambda x, residual, weight, eps: rms_normalized(x + residual, eps) * weight,
        terms=lambda out, C: (out.abs(), C),
    ),
    Problem(
        name="layer-normalization",
        declaration="const float* input, const float* weight, const float* bias, float* output, "
        "int N, int C, float eps",
        statement=f"input is N x C. Along each row, write {_STANDARD} * weight + bias. The "
        "variance divides by C.",
        make=_rows,
        sizes=_ROWS,
        timed=[(65536, 512)],
        limit=10,
        reference=lambda input, weight, bias, eps: _standardized(input, 1, eps) * weight + bias,
        terms=lambda input, weight, bias, C, eps: (
            _size_of_standardized(input, 1, eps) * weight + bias.abs(),
            C,
        ),
        tolerance=1e-4,
    ),
    Problem(
        name="batch-normalization",
        declaration="const float* input, const float* gamma, const float* beta, float* output, "
        "int N, int C, float eps",
        statement=f"input is N x C. Down each column c, write {_STANDARD} * gamma[c] + beta[c]. "
        "The variance divides by N.",
        make=_rows,
        sizes=sizes.parse("1x1 2x1 3x2 4x5 33x3 32x17 65x33 257x4 3x1024 4099x3 515x130"),
        timed=[(5000, 512)],
        limit=10,
        reference=lambda input, gamma, beta, eps: _standardized(input, 0, eps) * gamma + beta,
        terms=lambda input, gamma, beta, N, eps: (
            _size_of_standardized(input, 0, eps) * gamma + beta.abs(),
            N,
        ),
    ),
    Problem(
        name="group-normalization",
        declaration="const float* X, const float* gamma, const float* beta, float* Y, int N, "
        "int C, int H, int W, int G, float eps",
        outputs="Y",
        statement="X is N x C x H x W. Each sample's channels form G groups of C / G neighbours. "
        f"Within a group, write {_STANDARD} * gamma[c] + beta[c], for channel c. The variance "
        "divides by the group's number of elements.",
        make=lambda d, n, c, h, w, g: (
            *(d(n, c, h, w), *_affine(d, c), d.out(n, c, h, w)),
            *(n, c, h, w, g, _EPS),
        ),
        sizes=sizes.parse(
            "1x1x1x2x1 1x2x1x2x1 2x4x2x3x2 2x6x5x3x3 3x8x7x9x8 1x12x17x15x2 2x96x3x3x32 "
            "1x4x65x33x1 3x32x31x33x4"
        ),
        timed=[(8, 512, 64, 64, 32)],
        limit=10,
        reference=_groups,
        terms=_group_terms,
        tolerance=1e-4,
    ),
    Problem(
        name="token-embedding-layer",
        declaration="const int* token_ids, const int* position_ids, const float* token_embeddings, "
        "const float* position_embeddings, const float* gamma, const float* beta, float* output, "
        "int B, int T, int V, int P, int D, float eps",
        statement="token_ids is B x T, position_ids has T elements, the tables are V x D and P x "
        "D, and output is B x T x D. Let x be the row of token_ids[b, t] plus the row of "
        f"position_ids[t]. Write {_STANDARD} * gamma + beta. The variance divides by D.",
        make=_tokens,
        sizes=sizes.parse(
            "1x1x1x1x1 1x2x3x4x2 2x3x5x4x7 3x5x40x9x32 2x17x100x33x65 2x3x9x5x1024 5x33x300x64x257"
        ),
        timed=[(32, 512, 30_000, 2048, 768)],
        data=("normal", "small"),
        reference=lambda gamma, beta, eps, **named: (
            _standardized(_embedded(**named), 2, eps) * gamma + beta
        ),
        terms=lambda gamma, beta, D, eps, **named: (
            _size_of_standardized(_embedded(**named), 2, eps) * gamma + beta.abs(),
            D,
        ),
        tolerance=1e-4,
        reads_all=False,
    ),
)
