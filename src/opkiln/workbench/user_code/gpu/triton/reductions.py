"""`tl.reduce` and `tl.associative_scan`, a whole block at a time.

Triton's interpreter calls a combining function once for each element, and sums the bits of bfloat16
as integers.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import triton.language as tl
from triton.runtime import interpreter

Arrays = Sequence[numpy.ndarray[Any, Any]]


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False, **_: Any) -> Any:
    blocks, axis = _blocks(input), tl.core._unwrap_if_constexpr(axis)
    arrays = [x.handle.data.ravel() if axis is None else x.handle.data for x in blocks]
    arrays = [numpy.moveaxis(x, axis or 0, 0) for x in arrays]
    combine = _on_arrays(combine_fn, blocks)
    while len(arrays[0]) > 1:  # A block's sizes are powers of two.
        arrays = combine([x[0::2] for x in arrays], [x[1::2] for x in arrays])
    shape = [1 if axis is None else size for size in blocks[0].handle.data.shape]
    shape[axis or 0] = 1
    if not keep_dims:
        shape = [] if axis is None else list(numpy.delete(shape, axis))
    return _like(input, [x.reshape(shape) for x in arrays])


def scan(input: Any, axis: Any, combine_fn: Any, reverse: bool = False, **_: Any) -> Any:
    blocks, order = _blocks(input), slice(None, None, -1 if reverse else 1)
    arrays = [numpy.moveaxis(x.handle.data, axis, 0)[order] for x in blocks]
    combine, step = _on_arrays(combine_fn, blocks), 1
    while step < len(arrays[0]):
        sums = combine([x[:-step] for x in arrays], [x[step:] for x in arrays])
        arrays = [numpy.concatenate([x[:step], s]) for x, s in zip(arrays, sums, strict=True)]
        step *= 2
    return _like(input, [numpy.moveaxis(x[order], 0, axis) for x in arrays])


def _blocks(given: Any) -> list[Any]:
    return [given] if isinstance(given, tl.tensor) else list(given)


def _tensor(data: Any, dtype: Any) -> Any:
    kind = tl.block_type(dtype, list(data.shape)) if data.shape else dtype
    return tl.tensor(interpreter.TensorHandle(numpy.ascontiguousarray(data), dtype), kind)


def _like(given: Any, arrays: Arrays) -> Any:
    results = [_tensor(data, x.dtype) for data, x in zip(arrays, _blocks(given), strict=True)]
    return results[0] if isinstance(given, tl.tensor) else tuple(results)


def _on_arrays(function: Any, blocks: list[Any]) -> Callable[[Arrays, Arrays], list[Any]]:
    """Return a combining function that takes and gives arrays of any one shape."""
    dtypes, may_branch = [x.dtype for x in blocks], _may_branch(function)

    def call(*arrays: Any) -> list[Any]:
        results = _blocks(function(*map(_tensor, arrays, dtypes * 2)))
        return [x.to(dtype).handle.data for x, dtype in zip(results, dtypes, strict=True)]

    def combine(left: Arrays, right: Arrays) -> list[Any]:
        shape, size = left[0].shape, left[0].size
        if may_branch:
            rows = [call(*(x.flat[i] for x in (*left, *right))) for i in range(size)]
            return [numpy.concatenate(each).reshape(shape) for each in zip(*rows, strict=True)]
        padded = 1 << (size - 1).bit_length()
        results = call(
            *(numpy.resize(x, padded) if padded > size else x.ravel() for x in (*left, *right))
        )
        return [numpy.broadcast_to(x, padded)[:size].reshape(shape) for x in results]

    return combine


def _may_branch(function: Any) -> bool:
    """Tell whether a function of the user's, or one that it calls, has a condition."""
    if function.__module__.startswith("triton."):
        return False
    nodes = _nodes_of(function.src)
    named = (function.__globals__.get(node.id) for node in nodes if isinstance(node, ast.Name))
    return any(isinstance(node, (ast.If, ast.IfExp, ast.While)) for node in nodes) or any(
        _may_branch(each) for each in named if isinstance(each, type(function))
    )


@functools.cache
def _nodes_of(source: str) -> list[ast.AST]:
    return list(ast.walk(ast.parse(source)))
