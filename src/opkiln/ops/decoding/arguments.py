"""Turn tensors into a kernel's arguments, and launch it once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln.backends import runtime_for
from opkiln.backends.runtime import Simulator
from opkiln.core.bound import BoundPlan
from opkiln.core.plan import NULL, Argument, Buffer, Launch, Plan, Struct, constant, struct
from opkiln.core.symbolic import Trace
from opkiln.core.tensors import ALIGNMENT, TensorInfo
from opkiln.dispatch import executor

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
OLDEST_ARCH = 80


class Norm(NamedTuple):
    """RMSNorm, or LayerNorm if `is_centered`, that multiplies by `weight + offset`.

    Its tensors are contiguous, and start on a whole vector.
    """

    weight: Tensor | None = None  # None means that there is no norm.
    bias: Tensor | None = None
    eps: float = 0.0
    offset: float = 0.0
    is_centered: bool = False


def has_whole_vectors(x: Tensor) -> bool:
    """Tell whether the kernels can take rows like those of x."""
    return x.dtype in DTYPES and x.shape[-1] * x.itemsize % ALIGNMENT == 0


def in_vectors(x: Tensor) -> Tensor:
    """Return x, or a copy if it is not contiguous or does not start on a whole vector."""
    is_whole = x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0
    return x if is_whole else x.clone(memory_format=torch.contiguous_format)


class Arguments:
    """Collects the tensors of one launch."""

    def __init__(self, device: torch.device) -> None:
        self._runtime: Any = runtime_for("cuda", device)
        self._tensors: list[Tensor] = []
        self.target = self._runtime.target

    def pointer(self, tensor: Tensor | None) -> Argument:
        if tensor is None:
            return NULL
        self._tensors.append(tensor)
        return Buffer(len(self._tensors) - 1)

    def norm(self, norm: Norm) -> Struct:
        """Return the `Norm` of values.cuh."""
        numbers = constant("f", norm.eps, norm.offset), constant("i", norm.is_centered)
        return struct(self.pointer(norm.weight), self.pointer(norm.bias), *numbers)

    def launch(self, step: Launch) -> None:
        runtime, addresses = self._runtime, [each.data_ptr() for each in self._tensors]
        if isinstance(runtime, Simulator):
            plan = Plan("", (), (), (step,))
            runtime.prepare_plan(plan, list(map(TensorInfo.of, self._tensors)))(addresses, ())
            return
        runtime, sizes = runtime.for_current_stream(), Trace((), ()).close()
        bound = BoundPlan(*sizes.encoded(), (), (runtime.bind(step),), 0, sizes)
        with runtime.current_stream() as stream:
            executor.run(bound, (), addresses, (), stream)
