"""Whole transformer blocks.

A worst-case bound through so many steps would let anything pass, so each bound follows the size of
the result's own row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from opkiln.workbench.judge import sizes
from opkiln.workbench.judge.deferred import Arguments, F, Shape, Tensor, torch
from opkiln.workbench.judge.draw import Draw
from opkiln.workbench.judge.problem import Problem
from opkiln.workbench.judge.problems import attention
from opkiln.workbench.judge.problems.attention import behind, heads, only
from opkiln.workbench.judge.problems.norms import rms_normalized

# These are the parts of `weights`, in order. A scale is drawn near 1, and the others near 0.
_GPT2 = {
    **{"scale 1": (768,), "shift 1": (768,), "QKV": (768, 2304), "QKV bias": (2304,)},
    **{"O": (768, 768), "O bias": (768,), "scale 2": (768,), "shift 2": (768,)},
    **{"up": (768, 3072), "up bias": (3072,), "down": (3072, 768), "down bias": (768,)},
}
_LLAMA = {
    **{"scale 1": (512,), "Q": (512, 512), "K": (128, 512), "V": (128, 512), "O": (512, 512)},
    **{"scale 2": (512,), "gate": (1408, 512), "up": (1408, 512), "down": (512, 1408)},
}
_TURN = 2 * math.pi / 19
_ADDER = (
    *(1000, 0.001, math.cos(10.3 * _TURN), -math.sin(10.3 * _TURN), -22000 / 2**0.5),
    *(-12032, 128000, 100 / 256, 100 / 2**0.5, -20 / 2**0.5),
)


def _listed(parts: dict[str, Shape]) -> str:
    return ", ".join(f"{name} ({' x '.join(map(str, shape))})" for name, shape in parts.items())


def _drawn(d: Draw, parts: dict[str, Shape]) -> Tensor:
    counts = {name: math.prod(shape) for name, shape in parts.items()}
    return torch.cat(
        [
            d.uniform(0.8, 1.2, count) if "scale" in name else d.normal(count, scale=0.03)
            for name, count in counts.items()
        ]
    )


def _split(weights: Tensor, parts: dict[str, Shape]) -> Sequence[Tensor]:
    pieces = weights.split([math.prod(shape) for shape in parts.values()])
    return [piece.view(shape) for piece, shape in zip(pieces, parts.values(), strict=True)]


def _attended(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | float = 0.0) -> Tensor:
    return (attention.weights(q, k, bias) @ v).transpose(0, 1).flatten(1)


def _gpt2(x: Tensor, weights: Tensor) -> Tensor:
    g1, b1, qkv, qkv_bias, o, o_bias, g2, b2, up, up_bias, down, down_bias = _split(weights, _GPT2)
    q, k, v = heads(F.layer_norm(x, (768,), g1, b1) @ qkv + qkv_bias, 36).chunk(3)
    h = x + _attended(q, k, v) @ o + o_bias
    hidden = F.gelu(F.layer_norm(h, (768,), g2, b2) @ up + up_bias, approximate="tanh")
    return h + hidden @ down + down_bias


def _llama_case(d: Draw, n: int) -> Arguments:
    angles = torch.arange(n)[:, None] * 10000 ** (-torch.arange(32) / 32)
    return d(n, 512), d.out(n, 512), _drawn(d, _LLAMA), angles.cos(), angles.sin(), n


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def _llama(x: Tensor, weights: Tensor, cos: Tensor, sin: Tensor, seq_len: int) -> Tensor:
    g1, wq, wk, wv, wo, g2, gate, up, down = _split(weights, _LLAMA)
    z = rms_normalized(x, 1e-5) * g1
    k, v = (heads(z @ w.T, 2).repeat_interleave(4, 0) for w in (wk, wv))
    q, k = _rope(heads(z @ wq.T, 8), cos, sin), _rope(k, cos, sin)
    h = x + _attended(q, k, v, only(behind(seq_len, seq_len) >= 0)) @ wo.T
    z = rms_normalized(h, 1e-5) * g2
    return h + (F.silu(z @ gate.T) * (z @ up.T)) @ down.T


def _by_row(output: Tensor) -> Arguments:
    return output.abs() + output.square().mean(-1, keepdim=True).sqrt(), 1024


def _sums(d: Draw, n: int) -> Arguments:
    prompts = d.integers(0, 9, n, 31)
    prompts[:, 0] = prompts[:, 11:20] = prompts[:, 30] = 0
    return prompts, d.out(n, 11, 10), torch.tensor(_ADDER), n


def _adder(prompts: Tensor, weights: Tensor) -> Tensor:
    w0, w1, q0, q1, v, a, c, k, n0, n1 = weights
    digits, angles = (torch.arange(n, dtype=weights.dtype) for n in (10, 41))
    table = torch.stack([w0 - w1 * digits**2, -digits], 1)
    cos, sin = (angles[:, None] * _TURN).cos(), (angles[:, None] * _TURN).sin()
    sharpness = math.log(10) / (2 * (math.cos(0.3 * _TURN) - math.cos(0.7 * _TURN)))
    tokens, steps = prompts.long(), []
    for last in range(30, 41):
        u = rms_normalized(table[tokens], 1e-6)
        query = rms_normalized(u[:, -1, :1] * torch.stack([q0, q1]), 1e-6)
        keys = rms_normalized(F.pad(u[..., :1], (0, 1)), 1e-6)
        query = _rope(query, cos[last], sin[last])
        keys = _rope(keys, cos[: last + 1], sin[: last + 1])
        shares = ((keys * query[:, None]).sum(2) * sharpness).softmax(1)
        h = table[tokens[:, -1]]
        h[:, 1] += (shares * u[..., 1]).sum(1) * v
        u0, u1 = rms_normalized(h, 1e-6).T
        h[:, 1] += k * u0 * (F.silu(u0 * (a - c / 1000) + u1 * c) - F.silu(u0 * a + u1 * c))
        steps.append((rms_normalized(h, 1e-6) * torch.stack([n0, n1])) @ table.T)
        tokens = torch.cat([tokens, steps[-1].argmax(1, keepdim=True)], 1)
    return torch.stack(steps, 1)


PROBLEMS = (
    Problem(
        name="gpt2-block",
        aliases="gpt-2-transformer-block",
        declaration="const float* x, float* output, const float* weights, int seq_len",
        statement="x and output are seq_len x 768. Write h + MLP(norm 2(h)), where h = x + "
        "attention(norm 1(x)). The norms are layer norms with an eps of 1e-5. Attention has 12 "
        "heads of 64 columns and no mask, and ends with the product O. The MLP is up, GELU in its "
        f"tanh form, and down. Each product is z W + bias. weights holds {_listed(_GPT2)}.",
        make=lambda d, n: (d(n, 768), d.out(n, 768), _drawn(d, _GPT2), n),
        sizes=sizes.parse("1 2 5 33"),
        timed=[(1024,)],
        data=("normal",),
        reference=_gpt2,
        terms=_by_row,
        tolerance=1e-3,
        work=lambda weights, seq_len: seq_len * (len(weights) + 2 * 768 * seq_len),
    ),
    Problem(
        name="llama-transformer-block",
        declaration="const float* x, float* output, const float* weights, const float* cos, "
        "const float* sin, int seq_len",
        statement="x and output are seq_len x 512. Write h + MLP(norm 2(h)), where h = x + "
        "attention(norm 1(x)). The norms are RMS norms with an eps of 1e-5. Attention is causal, "
        "with 8 query heads of 64 columns and one key and value head for each run of 4, and ends "
        "with the product O. A head of Q or K with halves a and b first becomes (a cos - b sin, "
        "a sin + b cos); the tables are seq_len x 32. The MLP is down(silu(gate(z)) * up(z)). Each "
        f"product is z W^T. weights holds {_listed(_LLAMA)}.",
        make=_llama_case,
        sizes=sizes.parse("1 2 5 33"),
        timed=[(2048,)],
        data=("normal",),
        reference=_llama,
        terms=_by_row,
        tolerance=1e-3,
        work=lambda weights, seq_len: seq_len * (len(weights) + 512 * seq_len),
    ),
    Problem(
        name="adder-transformer",
        aliases="adder-transformer-inference",
        declaration="const int* prompts, float* output, const float* weights, int batch_size",
        statement="A prompt is 31 digits. Eleven times, write the last position's ten logits to "
        "output (batch_size x 11 x 10), and append the likeliest digit. The weights are w0, w1, "
        "q0, q1, v, a, c, k, n0 and n1. Let n(z) = z / sqrt(mean(z^2) + 1e-6) and w = 2 pi / 19. "
        "Digit d is e(d) = (w0 - w1 d^2, -d); call it h, and u = n(h). The query n(u0 q0, u0 q1) "
        "and the key n(u0, 0) turn anticlockwise by w for each position, and the value is u1 v. "
        "Attention is causal, with scores times ln(10) / (2 cos(0.3 w) - 2 cos(0.7 w)), and is "
        "added to h1. With u = n(h) again and g = u0 a + u1 c, add k u0 (silu(g - u0 c / 1000) - "
        "silu(g)) to h1. The logit of d is e(d) . (n(h) * (n0, n1)).",
        make=_sums,
        sizes=sizes.parse("1 2 5 33 257"),
        timed=[(100_000,)],
        data=("normal",),
        reference=_adder,
        terms=lambda output: (4 * output.abs().amax(-1, keepdim=True), 1),
        tolerance=1e-2,
        work=lambda batch_size: 4000 * batch_size,
    ),
)
