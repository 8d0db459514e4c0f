"""attention's test cases and workloads."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opkiln.core.contract import Case, Workload
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape


def cases(samples: Samples) -> Iterator[Case]:
    def qkv(queries: int, keys: int, *heads: int, size: int = 24) -> list[Tensor]:
        return [samples.random(*heads, length, size) for length in (queries, keys, keys)]

    def case(
        label: str,
        tensors: list[Tensor],
        mask: Tensor | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Case:
        return Case(label, (*tensors, mask, is_causal, scale, enable_gqa))

    yield case("no queries", qkv(0, 5, 2))
    yield case("no keys", qkv(3, 0, 2))
    yield case("ragged tiles", qkv(70, 135, 1))
    yield case("causal, more queries than keys", qkv(150, 140), is_causal=True)
    yield case("causal, more keys than queries", qkv(20, 150), is_causal=True)
    yield case("causal, scale 0", qkv(35, 9), is_causal=True, scale=0.0)
    yield case("a negative scale", qkv(30, 35, 2), is_causal=True, scale=-0.3)
    q, k, v = (samples.random(2, 17, heads, 24).transpose(1, 2) for heads in (4, 2, 2))
    yield case("grouped heads, read in place", [q, k, v], is_causal=True, enable_gqa=True)
    yield case("a broadcast batch", [q[:, :2], k[:1], v[:, :1]])
    q, k, v = samples.random(3, 1, 24), samples.random(1, 600, 24), samples.random(1, 600, 16)
    yield case("one query and long keys", [q, k, v])
    q, k = samples.shifted(11, 5), samples.gapped(19, 5)
    yield case("odd sizes and layouts", [q, k, samples.random(3, 19).mT])

    keep = samples.of(torch.float32).random(21, 70) > -0.5
    keep[0], keep[3], keep[5, :66] = False, False, False
    yield case("a boolean mask with dead rows", qkv(21, 70, 2), keep)
    lengths = torch.tensor([0, 133], device=samples.device).view(2, 1, 1, 1)
    padding = torch.arange(140, device=samples.device) < lengths
    yield case("key padding", qkv(9, 140, 2, 1), padding)
    bias = samples.random(2, 35, 37)
    bias[0, 2], bias[1, :, 30:] = -math.inf, -math.inf
    yield case("an additive mask", qkv(35, 37, 2, 2, size=8), bias)
    yield case("a bias for each key", qkv(70, 9, 2, size=8), samples.random(1, 9))


def extended_cases(samples: Samples) -> Iterator[Case]:
    def qkv(queries: int, keys: int, *heads: int) -> list[Tensor]:
        return [samples.random(*heads, length, 24) for length in (queries, keys, keys)]

    def case(
        label: str,
        tensors: list[Tensor],
        mask: Tensor | None = None,
        lengths: list[int] | None = None,
        is_causal: bool = False,
        rate: float = 0.0,
        window: tuple[int, int] = (-1, -1),
    ) -> Case:
        q, k, v = tensors
        key_lengths = seed = None
        if lengths is not None:
            dtype = torch.int32 if len(lengths) % 2 else torch.int64
            key_lengths, v = torch.tensor(lengths, dtype=dtype, device=q.device), v.clone()
            for at, length in enumerate(lengths):
                k[at, ..., max(length, 0) :, :] = v[at, ..., max(length, 0) :, :] = math.nan
        if rate:
            seed = torch.tensor(2**62 + 2**32 - 2, device=q.device)
        options = (is_causal, None, q.shape[:-2] != k.shape[:-2], rate, window)
        return Case(label, (q, k, v, mask, key_lengths, seed, *options))

    yield case("no queries", qkv(0, 5, 2), window=(1, 1))
    yield case("one query and a window", qkv(1, 70, 2), window=(0, 40))
    yield case("dropout", qkv(70, 135, 2), rate=0.3)
    yield case("a window", qkv(200, 210), window=(37, 5))
    yield case(
        "a causal window with dropout", qkv(150, 140), is_causal=True, rate=0.1, window=(70, 9)
    )
    yield case("a window that leaves queries nothing", qkv(150, 20), window=(3, -1))
    yield case("key lengths", qkv(40, 200, 4, 1), lengths=[0, 131, 2**32 + 1, -(2**32) + 7])
    q, k, v = (samples.random(3, 37, heads, 24).transpose(1, 2) for heads in (4, 2, 2))
    yield case("grouped heads with everything", [q, k, v], None, [37, 1, 20], True, 0.5, (9, 0))
    q, (_, k, v) = samples.random(3, 2, 1, 24), qkv(1, 600, 3, 1)
    yield case("one query and key lengths", [q, k, v], lengths=[600, 77, 300])
    bias = samples.random(35, 37)
    yield case("a bias too", qkv(35, 37, 2), bias, [30, 37], rate=0.2, window=(20, 4))
    yield case("everything dropped", qkv(20, 9), rate=1.0)


def _sizes(shape: Shape) -> Shape:
    if len(shape) < 2:
        raise OpkilnError("attention's shape is BATCH x HEADS x LENGTH x HEAD SIZE, got one size")
    return shape


def _self_attention(samples: Samples, shape: Shape, is_causal: bool = False) -> tuple[Any, ...]:
    return *(samples.random(*_sizes(shape)) for _ in "qkv"), None, is_causal, None, False


def _one_token(samples: Samples, shape: Shape) -> tuple[Any, ...]:
    *batch, heads, _, size = shape
    q = samples.random(*batch, 4 * heads, 1, size)
    return q, samples.random(*shape), samples.random(*shape), None, False, None, True


def _sliding(samples: Samples, shape: Shape) -> tuple[Any, ...]:
    return *_self_attention(samples, shape)[:4], None, None, True, None, False, 0.0, (1023, 0)


_causal = partial(_self_attention, is_causal=True)
_LONG = (2, 16, 8192, 128)
WORKLOADS = (
    Workload("cuda", _LONG, torch.bfloat16, _self_attention),
    Workload("cuda", _LONG, torch.bfloat16, _causal, "causal"),
    Workload("cuda", _LONG, torch.bfloat16, _self_attention, backward=True),
    Workload("cuda", _LONG, torch.bfloat16, _causal, "causal", backward=True),
    Workload("cuda", (4, 8, 32768, 128), torch.bfloat16, _one_token, "one token, groups of 4"),
    Workload("cuda", (8, 12, 1024, 64), torch.float32, _causal, "causal"),
    Workload("cpu", (1, 8, 1024, 64), torch.float32, _self_attention),
    Workload("bang", (1, 6, 512, 64), torch.float16, _causal, "causal"),
)
EXTENDED_WORKLOADS = (
    Workload("cuda", _LONG, torch.bfloat16, _sliding, "a window of 1024"),
    Workload("cuda", _LONG, torch.bfloat16, _sliding, "a window of 1024", backward=True),
)
