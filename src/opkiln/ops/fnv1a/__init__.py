"""fnv1a: a pointwise operator that arithmetic bounds, where the others wait for memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opkiln.core.contract import Batching, Case, Operator, Workload
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import TensorInfo
from opkiln.dispatch import call, declare
from opkiln.ops.common.pointwise import like_input, one_tensor, unary_cases


def fnv1a(
    x: Tensor,
    /,
    rounds: int = 1,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """32-bit FNV-1a of each int32 or uint32's bytes, low byte first, applied `rounds` times."""
    return call(FNV1A, (x,), (), (rounds,), backend, variant, out)


def _infer(x: TensorInfo, rounds: int) -> TensorInfo:
    if not 0 <= rounds < 2**31:
        raise OpkilnError(f"rounds must be from 0 to {2**31 - 1}, got {rounds}")
    return like_input(x)


def _reference(x: Tensor, rounds: int) -> Tensor:
    value = x.view(torch.int32).clone()
    for _ in range(rounds):
        hashed = torch.full_like(value, 2166136261 - 2**32)
        for shift in (0, 8, 16, 24):
            hashed = (hashed ^ (value >> shift & 0xFF)) * 16777619
        value = hashed
    return value.view(x.dtype)


def _cases(samples: Samples) -> Iterator[Case]:
    yield from unary_cases(samples, 1)
    for rounds in (0, 2, 11):
        yield Case(f"{rounds} rounds", (samples.random(1237), rounds))


FNV1A = declare(
    Operator(
        "fnv1a",
        "(Tensor x, int rounds) -> Tensor",
        _infer,
        dtypes=(torch.int32, torch.uint32),
        reference=_reference,
        in_place=True,
        cases=_cases,
        workloads=(
            Workload("cuda", (5_000_000,), torch.int32, one_tensor(10), "10 rounds"),
            Workload("cpu", (2**18,), torch.int32, one_tensor(10), "10 rounds"),
        ),
        batching=Batching(),
    ),
    __name__,
)
