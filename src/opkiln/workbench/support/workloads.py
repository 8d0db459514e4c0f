"""Choose an operator's workloads, name them, and shrink them for a simulator."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from opkiln.backends import HARDWARE
from opkiln.core import registry
from opkiln.core.contract import Operator, Workload
from opkiln.core.dtypes import dtype_name
from opkiln.core.samples import Samples
from opkiln.core.signature import Arguments
from opkiln.core.tensors import Shape

_SIMULATED_ELEMENTS = 2**20
# A workload of this shape measures the cost of a call, and says nothing about its kernel.
_OVERHEAD_SHAPE = (16,)


def takes(op: Operator, backend: str, dtype: torch.dtype) -> bool:
    """Tell whether any of the operator's variants on this backend accepts the dtype."""
    return any(dtype in (each.dtypes or op.dtypes) for each in registry.variants(op, backend))


def workloads(
    op: Operator,
    backend: str,
    shapes: Sequence[Shape] = (),
    dtypes: Sequence[torch.dtype] = (),
    backward: bool = False,
) -> list[Workload]:
    """Return the contract's workloads for a backend, adapted to what the user asked for.

    With `shapes`, the first workload is run at each of them. With `dtypes`, each workload is run in
    each of those that the operator takes.
    """
    device = "bang" if backend == "bang" else HARDWARE[backend]
    chosen = [each for each in op.workloads if each.device == device]
    if backend == "bang":
        chosen = chosen or [replace(w, device="bang") for w in op.workloads if w.device == "cpu"]
    if shapes:
        chosen = [replace(each, shape=shape) for each in chosen[:1] for shape in shapes]
    if dtypes:
        chosen = [replace(each, dtype=d) for each in chosen for d in dtypes if d in op.dtypes]
    if backward:
        chosen = [replace(each, backward=True) for each in chosen if op.gradient]
    return [each for each in dict.fromkeys(chosen) if takes(op, backend, each.dtype)]


def usual_among(chosen: Sequence[Workload]) -> Workload:
    """Return the first workload that gives its kernel real work, or else the first."""
    return next((each for each in chosen if each.shape != _OVERHEAD_SHAPE), chosen[0])


def cut_to_fit(workload: Workload) -> Workload:
    """Halve a workload's sizes, starting with the batch, until a simulator can run it quickly."""
    shape, count = list(workload.shape), workload.elements or math.prod
    most = _SIMULATED_ELEMENTS // (64 if workload.elements else 1)
    while count(tuple(shape)) > most:
        is_batch = not workload.elements and shape[0] >= max(16, max(shape) // 64)
        at = 0 if is_batch else shape.index(max(shape))
        shape[at] = (shape[at] + 1) // 2
    return replace(workload, shape=tuple(shape))


def title(op: str, dtype: str, shape: Shape, note: str, backward: bool) -> str:
    """Name a workload as tables do, such as "softmax float32 64x100 backward"."""
    words = op, dtype, "x".join(map(str, shape)), note, "backward" if backward else ""
    return " ".join(filter(None, words))


def label_of(workload: Workload) -> str:
    """Describe a workload's input, without its operator and its direction."""
    return title("", dtype_name(workload.dtype), workload.shape, workload.note, backward=False)


class _ShapesOnly(Samples):
    @property
    def device(self) -> torch.device:
        return torch.device("meta")

    def random(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device="meta")


def shapes_of(workload: Workload) -> Arguments:
    """Return a workload's arguments with each tensor on the meta device, so with no data."""
    return workload.arguments(_ShapesOnly(workload.dtype, torch.Generator()), workload.shape)
