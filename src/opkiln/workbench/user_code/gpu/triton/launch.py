"""Interpret one launch of a kernel that Triton has compiled."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from triton.runtime import _allocation, interpreter

from opkiln.core.errors import OpkilnError
from opkiln.workbench.user_code.gpu import torch_device
from opkiln.workbench.user_code.gpu.state import SimulatedGpu
from opkiln.workbench.user_code.gpu.triton import language
from opkiln.workbench.user_code.gpu.triton.accesses import Accesses, Stop
from opkiln.workbench.user_code.gpu.triton.counts import Counts

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_one_at_a_time = threading.RLock()  # The interpreter's state is global.


def launch(
    gpu: SimulatedGpu, source: Any, metadata: Any, grid: Sequence[int], arguments: Sequence[Any]
) -> None:
    if not isinstance(source, triton.compiler.ASTSource) or source.fn.is_gluon():
        raise OpkilnError(f"{metadata.name}: only kernels in Triton's own language are simulated")
    grid, kernel = tuple(map(int, grid)), source.fn
    if any(not 0 <= size <= most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
        raise RuntimeError(
            f"Triton Error [CUDA]: invalid argument: the grid of {metadata.name} is {grid}, "
            f"and may be at most {_LARGEST_GRID}"
        )
    if scratch := metadata.global_scratch_size * math.prod(grid):
        _allocation._allocator.get()(scratch, metadata.global_scratch_align, 0)
    named = list(zip(kernel.arg_names, arguments, strict=True))
    tensors = {name: each for name, value in named for each in _tensors_in(value)}
    for name, tensor in tensors.items():
        if not tensor.is_cuda and tensor.numel() and not tensor.is_pinned():
            raise ValueError(
                f"Pointer argument `{name}` cannot be accessed from Triton (cpu tensor?)"
            )

    gpu.launches[metadata.name] += 1
    accesses = Accesses(gpu, metadata.name, tensors)
    torch_device.runtime().oksim_open_to_host()
    with _one_at_a_time, language.interpreting(accesses) as builder, numpy.errstate(all="ignore"):
        values = [_value(source.signature[name], value) for name, value in named]
        function = language.rewritten(kernel)
        builder.set_grid_dim(*grid)
        if gpu.on_series and math.prod(grid):
            accesses.counts = Counts(gpu.card, source, metadata, grid)
        tracing = accesses.counts.tracing() if accesses.counts else contextlib.nullcontext()
        with contextlib.suppress(Stop), tracing:
            for x, y, z in gpu.programs(grid):
                builder.set_grid_idx(x, y, z)
                accesses.begin_program((x, y, z))
                function(*values)
    gpu.found(accesses.finish())
    if gpu.on_series and accesses.counts:
        gpu.on_series(accesses.counts.series())


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        yield from itertools.chain.from_iterable(map(_tensors_in, value))
    elif isinstance(getattr(value, "base", None), torch.Tensor):  # a descriptor, or a reinterpret
        yield value.base


def _value(kind: Any, value: Any) -> Any:
    """Give an argument the type that the compiler gave it."""
    if kind == "constexpr":
        return value.value if isinstance(value, tl.constexpr) else value
    if isinstance(kind, tuple):
        items = list(map(_value, kind, value))
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if kind.startswith("tensordesc"):
        return interpreter._implicit_cvt(value)
    dtype = tl.str_to_ty(kind, None)
    if dtype.is_ptr():
        address = value.data_ptr() if hasattr(value, "data_ptr") else value or 0
        return tl.tensor(
            interpreter.TensorHandle(numpy.array([address], numpy.uint64), dtype), dtype
        )
    return tl.full((), value, dtype)
