"""Draw products, attention and transposes on shapes that nobody has tuned for."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import opkiln

# The widths of layers in well-known models.
WIDTHS = (320, 384, 512, 640, 768, 1024, 1280, 1536, 1600, 2048, 2304, 2560, 3072, 3584, 4096)
WIDTHS += (4864, 5120, 5632, 6400, 8192, 11008, 13824, 14336)
VOCABULARY = 50257
HEAD_SIZES = (32, 40, 64, 72, 80, 96, 128, 256)
_MOST_ELEMENTS = 2**28  # in one tensor
_MOST_SCORES = 2**30


class Case(NamedTuple):
    title: str
    dtype: torch.dtype
    inputs: Callable[[Callable[..., torch.Tensor]], tuple[Any, ...]]  # given a source of tensors
    ours: Callable[..., torch.Tensor]
    eager: Callable[..., torch.Tensor]
    backward: bool = False


def _log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _narrow(rng: random.Random) -> torch.dtype:
    return rng.choice([torch.bfloat16, torch.bfloat16, torch.float16])


def _linear(rng: random.Random, dtype: torch.dtype, most_rows: int, backward: bool) -> Case:
    k, n = rng.choice(WIDTHS), rng.choice((*WIDTHS, VOCABULARY))
    m = _log_uniform(rng, 1, min(most_rows, _MOST_ELEMENTS // n))

    def inputs(normal: Callable[..., torch.Tensor]) -> tuple[Any, ...]:
        return normal(m, k), normal(n, k) * k**-0.5, normal(n)

    return Case(f"{m}x{k}x{n}", dtype, inputs, opkiln.linear, F.linear, backward)


def _batched(rng: random.Random) -> Case:
    multiple = rng.choice([1, 8, 8, 16, 64])
    bounds = ((16, 1024), (32, 512), (16, 1024))
    m, k, n = (max(1, round(_log_uniform(rng, *b) / multiple)) * multiple for b in bounds)
    count = _log_uniform(rng, 4, min(512, _MOST_ELEMENTS // (m * n)))
    is_transposed = rng.random() < 0.5

    def inputs(normal: Callable[..., torch.Tensor]) -> tuple[Any, ...]:
        return normal(count, m, k), normal(count, n, k).mT if is_transposed else normal(count, k, n)

    title = f"{count} of {m}x{k}x{n}" + ", b transposed" * is_transposed
    return Case(title, _narrow(rng), inputs, opkiln.matmul, torch.matmul)


def _attention(rng: random.Random, kind: str) -> Case:
    keys, size = _log_uniform(rng, 64, 6000), rng.choice(HEAD_SIZES)
    queries = 1 if kind == "one token" else keys
    heads, group = rng.choice(
        [(8, 1), (12, 1), (16, 1), (32, 1), (16, 4), (32, 4), (32, 8), (14, 7)]
    )
    batch = _log_uniform(rng, 1, max(1, min(32, _MOST_SCORES // (heads * keys * keys))))
    lengths = [keys] + [rng.randint(keys // 4, keys) for _ in range(batch - 1)]
    options = {"is_causal": kind == "causal", "enable_gqa": group > 1}

    def inputs(normal: Callable[..., torch.Tensor]) -> tuple[Any, ...]:
        shapes = ((queries, heads), (keys, heads // group), (keys, heads // group))
        q, k, v = (normal(batch, length, n, size).transpose(1, 2) for length, n in shapes)
        if kind == "bias":
            return q, k, v, normal(batch, 1, queries, keys)
        if "padding" not in kind:
            return q, k, v
        places = torch.arange(keys, device=q.device)
        seen = places < torch.tensor(lengths, device=q.device).view(-1, 1, 1, 1)
        seen = seen.expand(batch, 1, queries, keys).contiguous()
        return q, k, v, seen.tril() if "causal" in kind else seen

    return Case(
        f"{batch}x{heads}x{keys}x{size} {kind}" + f", groups of {group}" * (group > 1),
        _narrow(rng),
        inputs,
        lambda *tensors: opkiln.attention(*tensors, **options),
        lambda *tensors: F.scaled_dot_product_attention(*tensors, **options),
        backward=kind != "one token" and rng.random() < 0.4,
    )


def _transpose(rng: random.Random) -> Case:
    shape = [_log_uniform(rng, 2, 20000) for _ in range(2)]
    if rng.random() < 0.5:
        shape.insert(0, _log_uniform(rng, 1, max(1, min(4096, 2**26 // math.prod(shape)))))
    dtype = rng.choice([torch.float32, torch.bfloat16])
    title, eager = "x".join(map(str, shape)), lambda x: x.mT.contiguous()
    return Case(title, dtype, lambda normal: (normal(*shape),), opkiln.transpose, eager)


GROUPS: dict[str, Callable[[random.Random], Case]] = {
    "16-bit linear": lambda rng: _linear(rng, _narrow(rng), 16384, rng.random() < 0.4),
    "float32 linear": lambda rng: _linear(rng, torch.float32, 8192, False),
    "batched matmul": _batched,
    "attention": lambda rng: _attention(rng, rng.choice(["plain", "causal"])),
    "one-token attention": lambda rng: _attention(rng, "one token"),
    "masked attention": lambda rng: _attention(
        rng, rng.choice(["padding", "causal with padding", "bias"])
    ),
    "transpose": _transpose,
}


def draw(group: str, seed: int, number: int) -> Case:
    return GROUPS[group](random.Random(f"{group} {seed} {number}"))
