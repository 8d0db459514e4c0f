"""The CPU variants of rms_norm and its gradient, best first."""

from functools import partial
from pathlib import Path

from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.plan import Argument, Buffer, Launch, Source, Work, instance
from opkiln.core.registry import Call, Variant
from opkiln.ops.rms_norm.norm import WEIGHT_GRADIENT, eps_of, for_no_rows, is_gradient, rows_of

_MOST_PARTS, _LEAST_ROWS_OF_A_PART = 64, 32


def _plan(name: str, call: Call) -> Work:
    rows = rows_of(call)
    kind, argument = rows.for_header(INDEX64)

    def launch(function: str, *more: Argument) -> tuple[Launch]:
        source = Source((Path(__file__).with_name(f"{name}.cpp"),), instance(function, kind))
        return (Launch(source, (argument, eps_of(call), *more)),)

    if not is_gradient(call):
        return Work(launch(f"rms_norm_{name}"))
    if not rows.space.count:
        return for_no_rows(call)
    sums = Buffer(WEIGHT_GRADIENT), call.scratch()
    if name == "naive":
        return Work(launch("rms_norm_grad_naive", *sums), (8 * rows.length,))
    parts = min(_MOST_PARTS, ceil_div(rows.space.count, _LEAST_ROWS_OF_A_PART))
    return Work(launch("rms_norm_grad_simd", *sums, INDEX64(parts)), (8 * parts * rows.length,))


VARIANTS = tuple(Variant(name, partial(_plan, name)) for name in ("simd", "naive"))
