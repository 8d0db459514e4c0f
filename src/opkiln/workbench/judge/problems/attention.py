"""Attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opkiln.workbench.judge import sizes
from opkiln.workbench.judge.deferred import Arguments, F, Tensor, torch
from opkiln.workbench.judge.draw import Draw
from opkiln.workbench.judge.problem import Problem, call, from_operator, rows_of

_QKV = "const float* Q, const float* K, const float* V, float* output"
_UNSCALED = "the scores are not divided by the square root of the head size"
_FORMULA = "softmax(Q K^T / sqrt(d)) V"


def weights(q: Tensor, k: Tensor, bias: Tensor | float = 0.0) -> Tensor:
    return (q @ k.mT / q.shape[-1] ** 0.5 + bias).softmax(-1)


def _size_of_weights(q: Tensor, k: Tensor, bias: Tensor | float, number: int) -> Tensor:
    """Return the weights, enlarged so that a bound of `number` terms covers their own error."""
    scores = q.abs() @ k.abs().mT / q.shape[-1] ** 0.5
    scores += torch.as_tensor(bias).abs().nan_to_num(posinf=0)
    p = weights(q, k, bias)
    error = p * scores * ((32 + q.shape[-1]) / (32 + number))
    return p + error + p * error.sum(-1, keepdim=True)


def _softmax_attention(
    operands: Callable[..., Arguments],
    arrange: Callable[[Tensor], Tensor] = lambda y: y,
    **fields: Any,
) -> Problem:
    """Make a problem from a function that gives its queries, keys, values and bias."""

    def reference(**named: Any) -> Tensor:
        q, k, v, bias = call(operands, named)
        return arrange(weights(q, k, bias) @ v)

    def terms(**named: Any) -> Arguments:
        q, k, v, bias = call(operands, named)
        return arrange(_size_of_weights(q, k, bias, k.shape[-2]) @ v.abs()), k.shape[-2]

    return Problem(reference=reference, terms=terms, **{"limit": 10, **fields})


def _one_head(d: Draw, m: int, n: int, size: int) -> Arguments:
    return d(m, size), d(n, size), d(n, size), d.out(m, size)


def _self(d: Draw, m: int, size: int, *others: int) -> Arguments:
    return *_one_head(d, m, m, size), m, size, *others


def behind(queries: int, keys: int) -> Tensor:
    """Return how many places each key lies behind each query."""
    return torch.arange(queries)[:, None] - torch.arange(keys)


def only(seen: Tensor) -> Tensor:
    return torch.where(seen, 0.0, -torch.inf)


def heads(x: Tensor, count: int) -> Tensor:
    return x.reshape(len(x), count, -1).transpose(0, 1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(q[None], k[None], v[None], **options)[0]


def _with_sinks(M: int, num_sinks: int, window_size: int) -> Tensor:
    lag = behind(M, M)
    return only((lag >= 0) & ((lag < window_size) | (torch.arange(M) < num_sinks)))


def _cache(d: Draw, h: int, n: int, size: int) -> Arguments:
    caches = (d.integers(-128, 127, h, n, size, dtype=torch.int8) for _ in range(2))
    scales = (d.uniform(0.005, 0.03, h, n) for _ in range(2))
    return d(h, size), *caches, *scales, d.out(h, size), h, n, size


def _backward_case(d: Draw, m: int, n: int, size: int) -> Arguments:
    q, k, v, out = _one_head(d, m, n, size)
    return q, k, v, d(m, size), out, d.out(n, size), d.out(n, size), m, n, size


def _gradients(Q: Tensor, K: Tensor, V: Tensor, dO: Tensor, d: int) -> Arguments:
    p, dp = weights(Q, K), dO @ V.T
    ds = p * (dp - (p * dp).sum(1, keepdim=True)) / d**0.5
    return ds @ K, ds.T @ Q, p.T @ dO


def _gradient_terms(Q: Tensor, K: Tensor, V: Tensor, dO: Tensor, M: int, N: int, d: int) -> Any:
    number = M + N + d
    p, dp = _size_of_weights(Q, K, 0.0, number), dO.abs() @ V.abs().T
    ds = (p * dp + weights(Q, K) * (p * dp).sum(1, keepdim=True)) / d**0.5
    return [(size, number) for size in (ds @ K.abs(), ds.T @ Q.abs(), p.T @ dO.abs())]


def _linear(Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
    q, k = (torch.where(x > 0, x + 1, x.exp()) for x in (Q, K))
    return q @ (k.T @ V) / (q @ k.sum(0))[:, None]


def _decaying(Q: Tensor, K: Tensor, V: Tensor, seq_len: int, d_model: int, gamma: float) -> Tensor:
    decay = (gamma ** behind(seq_len, seq_len).relu().to(Q.dtype)).tril()
    return (Q @ K.T / d_model**0.5 * decay) @ V


PROBLEMS = (
    from_operator(
        "attention",
        lambda Q, K, V: (Q[None, None], K[None, None], V[None, None], None, False, None, False),
        name="softmax-attention",
        declaration=f"{_QKV}, int M, int N, int d",
        statement="Q and output are M x d, and K and V are N x d, with d at most 128. Write "
        f"{_FORMULA}, with the softmax over each row.",
        make=lambda d, *size: (*_one_head(d, *size), *size),
        sizes=sizes.QUERIES,
        timed=[(512, 256, 128), (8192, 8192, 128)],
        probe=(64, 128, 64),
        tolerance=1e-4,
        row=rows_of("Q"),
        mistakes={_UNSCALED: lambda Q, K, V: _sdpa(Q, K, V, scale=1.0)},
        work=lambda M, N, d: 2 * M * N * d,
    ),
    from_operator(
        "attention",
        lambda Q, K, V: (Q[None, None], K[None, None], V[None, None], None, True, None, False),
        name="causal-attention",
        aliases="casual-attention causal-self-attention",
        declaration=f"{_QKV}, int M, int d",
        statement=f"All four are M x d, with d at most 128. Write {_FORMULA}, where row i sees "
        "only the keys 0 to i.",
        make=_self,
        sizes=sizes.CAUSAL,
        timed=[(5000, 128)],
        probe=(128, 64),
        mistakes={
            "there is no mask: row i sees the keys after i": lambda Q, K, V: _sdpa(Q, K, V),
            _UNSCALED: lambda Q, K, V: _sdpa(Q, K, V, scale=1.0, is_causal=True),
        },
        work=lambda M, d: M * M * d,
    ),
    from_operator(
        "attention",
        lambda Q, K, V, h: (*(heads(x, h)[None] for x in (Q, K, V)), None, False, None, False),
        lambda y: y[0].transpose(0, 1),
        name="multi-head-attention",
        aliases="multi-head-self-attention",
        declaration=f"{_QKV}, int N, int d_model, int h",
        statement="All four are N x d_model, with d_model at most 1024. Each of the h heads is a "
        f"run of d = d_model / h columns. For each, write {_FORMULA} to its own columns.",
        make=_self,
        sizes=sizes.HEADS,
        timed=[(1024, 1024, 16)],
        probe=(64, 128, 2),
        row=rows_of("Q"),
        mistakes={
            "the scores are divided by sqrt(d_model), and not by that of a head's size": (
                lambda Q, K, V, d_model, h: _sdpa(
                    *(heads(x, h) for x in (Q, K, V)), scale=d_model**-0.5
                ).transpose(0, 1)
            )
        },
        work=lambda N, d_model: 2 * N * N * d_model,
    ),
    _softmax_attention(
        lambda Q, K, V: (*(x.transpose(0, 1) for x in (Q, K, V)), 0.0),
        lambda y: y.transpose(0, 1),
        name="multi-head-cross-attention",
        declaration=f"{_QKV}, int M, int N, int H, int D",
        statement="Q and output are M x H x D, and K and V are N x H x D, with D at most 256. For "
        "each of the H heads, write softmax(Q K^T / sqrt(D)) V.",
        make=lambda d, m, n, h, s: (d(m, h, s), d(n, h, s), d(n, h, s), d.out(m, h, s), m, n, h, s),
        sizes=sizes.parse(
            "1x1x1x1 1x2x2x2 2x3x2x4 5x17x3x3 17x33x2x16 3x20x2x256 2x1031x1x8 65x70x3x32"
        ),
        timed=[(1024, 2048, 16, 128)],
        tolerance=1e-4,
        row=rows_of("Q"),
        work=lambda M, K: 2 * M * K.numel(),
    ),
    _softmax_attention(
        lambda Q, K, V: (Q, *(x.repeat_interleave(len(Q) // len(x), 0) for x in (K, V)), 0.0),
        name="grouped-query-attention",
        declaration=f"{_QKV}, int num_q_heads, int num_kv_heads, int seq_len, int head_dim",
        statement="Q and output are num_q_heads x seq_len x head_dim, and K and V have "
        "num_kv_heads heads, each of which serves a run of neighbouring query heads. head_dim is a "
        "multiple of 8, up to 256. Write softmax(Q K^T / sqrt(head_dim)) V, with no mask.",
        make=lambda d, h, g, n, s: (d(h, n, s), d(g, n, s), d(g, n, s), d.out(h, n, s), h, g, n, s),
        sizes=sizes.parse(
            "1x1x1x8 2x1x2x8 4x2x3x8 6x2x17x16 3x3x16x24 2x1x9x256 4x2x33x64 2x1x260x8"
        ),
        timed=[(32, 8, 1024, 128)],
        tolerance=1e-4,
        work=lambda Q, seq_len: 2 * Q.numel() * seq_len,
    ),
    _softmax_attention(
        lambda Q, K, V, M, N, alpha: (Q, K, V, alpha * behind(M, N).to(Q.dtype)),
        name="attention-with-linear-biases",
        aliases="attn-w-linear-bias",
        declaration=f"{_QKV}, int M, int N, int d, float alpha",
        statement="Q and output are M x d, and K and V are N x d, with d at most 1024. Write "
        "softmax(Q K^T / sqrt(d) + bias) V, where bias[i, j] = alpha (i - j), with no mask.",
        make=lambda d, *size: (*_one_head(d, *size), *size, (2 * d.between(-8, 7) + 1) / 16),
        sizes=[*sizes.QUERIES[:9], (3, 5, 1024), *sizes.QUERIES[9:]],
        timed=[(2048, 2048, 1024)],
        tolerance=1e-4,
        work=lambda M, N, d: 2 * M * N * d,
    ),
    _softmax_attention(
        lambda Q, K, V, M, window_size: (Q, K, V, only(behind(M, M).abs() <= window_size)),
        name="sliding-window-attention",
        aliases="sliding-window-attn sliding-window-self-attention",
        declaration=f"{_QKV}, int M, int d, int window_size",
        statement=f"All four are M x d, with d at most 128. Write {_FORMULA}, where row i sees the "
        "keys from i - window_size to i + window_size, both included. The window is at most 32.",
        make=_self,
        sizes=sizes.parse(
            "1x1x1 2x1x1 4x3x1 7x4x2 17x8x3 33x32x16 9x128x32 70x33x32 130x16x5 260x4x31"
        ),
        timed=[(5000, 64, 16)],
        limit=100,
        work=lambda M, d, window_size: 2 * M * d * (2 * window_size + 1),
    ),
    _softmax_attention(
        lambda Q, K, V, M, num_sinks, window_size: (
            Q,
            K,
            V,
            _with_sinks(M, num_sinks, window_size),
        ),
        name="attention-with-sinks",
        declaration=f"{_QKV}, int M, int d, int num_sinks, int window_size",
        statement=f"All four are M x d, with d at most 128 and values from -1 to 1. Write "
        f"{_FORMULA}, where row i sees no key after i, and of the others only the first num_sinks "
        "and the last window_size.",
        make=_self,
        sizes=sizes.parse(
            "1x1x1x1 3x2x1x1 5x4x2x2 17x8x1x5 33x32x4x8 9x128x3x9 70x33x16x17 130x8x2x65 260x4x4x40"
        ),
        timed=[(5000, 128, 4, 1024)],
        limit=1,
        work=lambda M, d, window_size: M * d * window_size,
    ),
    _softmax_attention(
        lambda Q, K_int8, V_int8, k_scale, v_scale: (
            *(Q[:, None], K_int8 * k_scale[..., None], V_int8 * v_scale[..., None], 0.0),
        ),
        name="int8-kv-cache-attention",
        declaration="const float* Q, const int8_t* K_int8, const int8_t* V_int8, "
        "const float* k_scale, const float* v_scale, float* output, int num_heads, int seq_len, "
        "int head_dim",
        statement="Each head has one query: Q and output are num_heads x head_dim. The caches are "
        "num_heads x seq_len x head_dim, and each of their rows is multiplied by its own scale. "
        "head_dim is a multiple of 8, up to 256. Write softmax(Q K^T / sqrt(head_dim)) V.",
        make=_cache,
        sizes=sizes.parse("1x1x8 1x2x8 2x3x8 3x17x16 2x33x24 2x9x256 4x130x64 2x1031x8 3x515x128"),
        timed=[(32, 8192, 128)],
        tolerance=1e-3,
    ),
    Problem(
        name="softmax-attention-backward",
        declaration="const float* Q, const float* K, const float* V, const float* dO, float* dQ, "
        "float* dK, float* dV, int M, int N, int d",
        outputs="dQ dK dV",
        statement="Q, dO and dQ are M x d, and the others N x d, with d at most 128. dO is the "
        f"gradient of O = {_FORMULA}. Write the gradients of Q, K and V.",
        make=_backward_case,
        sizes=sizes.QUERIES,
        timed=[(8192, 4096, 128)],
        limit=10,
        reference=_gradients,
        terms=_gradient_terms,
        tolerance=1e-4,
        work=lambda M, N, d: 5 * M * N * d,
    ),
    Problem(
        name="linear-attention",
        aliases="linear-self-attention",
        declaration=f"{_QKV}, int M, int d",
        statement="All four are M x d, with d at most 128. f(x) is x + 1 for a positive x, and "
        "else exp(x). Write f(Q) (f(K)^T V), with row i divided by the sum over j of f(Q[i]) . "
        "f(K[j]).",
        make=_self,
        sizes=[*sizes.CAUSAL, (1031, 8)],
        timed=[(10_000, 128)],
        data=("normal", "small"),
        reference=_linear,
        terms=lambda Q, K, V, M, d: (4 * _linear(Q, K, V.abs()), M + d),
        tolerance=1e-4,
        work=lambda M, d: 2 * M * d * d,
    ),
    Problem(
        name="decaying-causal-attention",
        declaration=f"{_QKV}, int seq_len, int d_model, float gamma",
        statement="All four are seq_len x d_model, with d_model at most 256. Row n of the output "
        "is the sum over m <= n of gamma^(n - m) (Q[n] . K[m]) / sqrt(d_model) V[m]. There is no "
        "softmax, and gamma is above 0 and at most 1.",
        make=lambda d, m, size: (*_self(d, m, size), (0.875, 0.5, 0.96875, 1.0)[m % 7 % 4]),
        sizes=[*sizes.CAUSAL[:8], (5, 256), *sizes.CAUSAL[8:]],
        timed=[(4096, 64)],
        limit=10,
        reference=_decaying,
        length=lambda seq_len, d_model: seq_len + d_model,
        tolerance=1e-3,
        work=lambda seq_len, d_model: 2 * seq_len * d_model * min(seq_len // 2, d_model),
    ),
)
