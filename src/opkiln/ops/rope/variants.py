"""The variants of rope and its gradients. All but CUDA's `rows` are pointwise loops over pairs."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from opkiln.backends.cpu import pointwise as cpu
from opkiln.backends.cuda import pointwise as cuda
from opkiln.backends.indexing import Index, Space, ceil_div, common_power_of_two
from opkiln.backends.pointwise import Loop, Operand, operands
from opkiln.backends.triton import pointwise as triton
from opkiln.backends.triton.steps import TritonSteps, functions_beside
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import Argument, Buffer, Launch, Work, instance
from opkiln.core.registry import Variant
from opkiln.core.tensors import ALIGNMENT, broadcast_strides
from opkiln.dispatch import register
from opkiln.ops.rope import FIXED_TABLES, GRAD, ROPE, TABLES_GRAD

_HEADER = Path(__file__).with_name("rope.h")
_FORMULAS = {ROPE: "rope", FIXED_TABLES: "rope", GRAD: "rope_grad", TABLES_GRAD: "rope_grad_tables"}
_THREADS = 128


def _views(call: Call) -> list[Operand]:
    """List the outputs and the inputs, each broadcast to x in all but its last dimension."""
    leading = call.inputs[0].shape[:-1]
    return [
        replace(view, strides=broadcast_strides(view.info, (*leading, view.info.shape[-1])))
        for view in operands(call)
    ]


def _functor(call: Call) -> str:
    dtype = functools.reduce(torch.promote_types, (info.dtype for info in call.inputs))
    return instance(_FORMULAS[call.op].title().replace("_", ""), cpp_type(widened(dtype)))


def _widths(call: Call) -> tuple[int, int]:
    """Return the columns that are turned, and those that must be copied."""
    turned = call.inputs[1].shape[-1]
    return turned, 0 if call.in_place else call.inputs[0].shape[-1] - turned


def _loops(call: Call, has_channels: bool = True) -> tuple[Loop, Loop]:
    """Return the loop over the pairs, and that over the rest.

    Each tensor is two operands, or where the pairs are interleaved, one with two channels.
    """
    views, leading, (turned, rest) = _views(call), call.inputs[0].shape[:-1], _widths(call)
    functor = _functor(call)
    if not call.option("interleaved"):
        pairs = [view.from_index(-1, side * turned // 2) for view in views for side in (0, 1)]
    elif has_channels:
        pairs = [
            replace(v.stepping(-1, 2), channels=2, channel_stride=v.strides[-1]) for v in views
        ]
        functor = instance("OnPairs", functor)
    else:
        pairs = [view.from_index(-1, side).stepping(-1, 2) for view in views for side in (0, 1)]
    others = [view.from_index(-1, turned) for view in views[:2]]
    return (
        Loop(_HEADER, functor, (*leading, turned // 2), pairs),
        Loop(_HEADER, "PassThrough", (*leading, rest), others),
    )


def _pointwise(name: str, launch: Callable[[Loop], Launch]) -> Variant:
    def plan(call: Call) -> Work:
        return Work(tuple(launch(loop) for loop in _loops(call) if loop.shape[-1]))

    return Variant(name, plan)


def _in_triton(steps: TritonSteps) -> None:
    formulas = functions_beside(__file__)(_FORMULAS[steps.call.op]), triton.IDENTITY
    for formula, loop in zip(formulas, _loops(steps.call, has_channels=False), strict=True):
        if loop.shape[-1]:
            triton.launch(steps, formula, loop.shape, loop.operands)


def _rows(call: Call) -> Space:
    return Space.of(call.inputs[0].shape[:-1], *(view.strides[:-1] for view in _views(call)))


def _vector_width(call: Call) -> int:
    """Return the widest vector that is aligned in every half of every row, or 0 if none can be."""
    turned, rest = _widths(call)
    if rest % 2 or not turned or any(info.strides[-1] != 1 for info in call.tensors):
        return 0
    starts = (info.misalignment // info.dtype.itemsize for info in call.tensors)
    strides = (stride for axis in _rows(call).axes if axis.size > 1 for stride in axis.strides)
    widest = ALIGNMENT // max(info.dtype.itemsize for info in call.tensors)
    return common_power_of_two(widest, turned // 2, rest // 2, *starts, *strides)


def _in_rows(call: Call) -> Work:
    width, (turned, rest), views = _vector_width(call), _widths(call), _views(call)
    rows, index = _rows(call), Index.covering(call.tensors)
    space_type, space = rows.encode(index)
    threads, threads_of_row = call.tuned.get("threads", _THREADS), (turned + rest) // (2 * width)
    parameters = threads, width, call.option("interleaved"), _functor(call), space_type
    source = sources_beside(__file__)("rows.cu", "rope_rows", *parameters, *(v.cpp for v in views))
    numbers = index.divisor(threads_of_row), index(turned // 2, rest // 2)
    grid = (ceil_div(rows.count * threads_of_row, threads), 1, 1)
    arguments: tuple[Argument, ...] = (*(Buffer(view.slot) for view in views), space, *numbers)
    return Work((Launch(source, arguments, grid, (threads, 1, 1)),))


_ROWS = Variant(
    "rows",
    _in_rows,
    needs=lambda call: None if _vector_width(call) > 1 else "rows whose halves are whole vectors",
    space={"threads": (64, 128, 256, 512)},
)
_CUDA = [_pointwise("vectorized", cuda.vectorized), _pointwise("naive", cuda.naive)]
_CPU = [_pointwise("simd", cpu.simd), _pointwise("naive", cpu.naive)]
register(*_FORMULAS, cpu=_CPU, triton=triton.variants(_in_triton))
register(ROPE, FIXED_TABLES, GRAD, cuda=[_ROWS, *_CUDA])
register(TABLES_GRAD, cuda=_CUDA)
