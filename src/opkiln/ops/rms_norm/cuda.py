"""The CUDA variants of rms_norm and its gradient, best first."""

from pathlib import Path

from opkiln.backends.indexing import INDEX64, Index, ceil_div, power_of_two_from
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import Buffer, Launch, Source, Work, instance
from opkiln.core.registry import Call, Variant
from opkiln.ops.rms_norm.norm import WEIGHT_GRADIENT, eps_of, for_no_rows, is_gradient, rows_of

_WARP, _SMALLEST_BLOCK, _LARGEST_BLOCK = 32, 128, 512
_MOST_HELD = 4  # vectors of each tensor, in one thread
_HELD, _HELD_IN_GRADIENT = 4, 1
_RESIDENT = 1024  # the gradient's threads on each processor


def _source(name: str, kernel: str, *parameters: object) -> Source:
    return Source((Path(__file__).with_name(f"{name}.cu"),), instance(kernel, *parameters))


def _work(call: Call, name: str, threads: int, rows_in_block: int, *parameters: int) -> Work:
    rows = rows_of(call)
    kind, argument = rows.for_header(Index.covering(rows.tensors))
    blocks, block = ceil_div(rows.space.count, rows_in_block), (threads, 1, 1)
    if not is_gradient(call):
        source = _source(name, f"rms_norm_{name}", threads, *parameters, kind)
        return Work((Launch(source, (argument, eps_of(call)), (blocks, 1, 1), block),))
    if not blocks:
        return for_no_rows(call)
    resident = call.tuned.get("resident", _RESIDENT) * call.target.processors
    blocks = min(blocks, ceil_div(resident, threads))
    parts, dtype = blocks * rows_in_block, rows.tensors[0].dtype
    source = _source(name, f"rms_norm_grad_{name}", threads, *parameters, kind)
    by_rows = Launch(source, (argument, eps_of(call), call.scratch()), (blocks, 1, 1), block)
    by_columns = Launch(
        _source("naive", "rms_norm_add_parts", cpp_type(dtype)),
        (Buffer(WEIGHT_GRADIENT), call.scratch(), INDEX64(parts), INDEX64(rows.length)),
        grid=(ceil_div(rows.length, _WARP), 1, 1),
        block=(_WARP, _WARP, 1),
    )
    return Work((by_rows, by_columns), (parts * rows.length * widened(dtype).itemsize,))


def _width(call: Call) -> int:
    return rows_of(call).vectors_along(may_be_ragged=False)[0]


def _held(call: Call) -> Work:
    width = _width(call)
    vectors = call.inputs[0].shape[-1] // width
    wanted = call.tuned.get("held", _HELD_IN_GRADIENT if is_gradient(call) else _HELD)
    lanes = min(_LARGEST_BLOCK, power_of_two_from(ceil_div(vectors, wanted)))
    threads = max(lanes, _SMALLEST_BLOCK)
    return _work(call, "held", threads, threads // lanes, lanes, width, ceil_div(vectors, lanes))


def _needs_room(call: Call) -> str | None:
    most = _LARGEST_BLOCK * _MOST_HELD * _width(call)
    return None if call.inputs[0].shape[-1] <= most else f"rows of at most {most} elements"


VARIANTS = (
    Variant("held", _held, _needs_room, space={"held": (1, 2, 4), "resident": (512, 768, 1024)}),
    Variant("naive", lambda call: _work(call, "naive", 256, 1)),
)
