"""The CPU variants of a reduction, best first."""

from dataclasses import replace
from pathlib import Path

from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.plan import Launch, Source, Work, instance
from opkiln.core.registry import Call, Variant
from opkiln.ops.reduce.reduction import Reduction

_KERNELS = (Path(__file__).with_name("simd.cpp"),)
_STRIP = 1024
_SHORT_RUN = 4
# Parts depend on the shape alone, so that the number of threads never changes a result.
_ITEMS = 32
_ELEMENTS_PER_PART = 2**16
_TERMS_PER_PART = 256


def variants(combiner: str) -> list[Variant]:
    def simd(call: Call) -> Work:
        reduction = replace(Reduction.of(call, combiner), index=INDEX64)
        kept, terms = reduction.kept, reduction.reduced.count
        items = kept.in_steps_of(_STRIP).count if _goes_across(reduction) else kept.count
        most = min(terms // _TERMS_PER_PART, terms * kept.count // (items * _ELEMENTS_PER_PART))
        parts = max(1, min(most, ceil_div(_ITEMS, items)))
        return reduction.in_parts(parts, call.scratch(), launch)

    def naive(call: Call) -> Work:
        reduction = replace(Reduction.of(call, combiner), index=INDEX64)
        kind, argument = reduction.encode(reduction.kept, reduction.reduced)
        return Work((Launch(Source(_KERNELS, instance("reduce_naive", kind)), (argument,)),))

    return [Variant("simd", simd), Variant("naive", naive)]


def _goes_across(reduction: Reduction) -> bool:
    breadth, length = reduction.kept.inner.size, reduction.reduced.inner.size
    if reduction.results_lie_side_by_side:
        return breadth >= min(4, length)
    return length < _SHORT_RUN <= breadth


def launch(reduction: Reduction, parts: int = 1) -> Launch:
    kept, reduced = reduction.kept, reduction.reduced
    if _goes_across(reduction):
        kind, argument = reduction.encode(kept.in_steps_of(_STRIP), reduced)
        entry, (size, strides) = instance("reduce_columns", _STRIP, kind), kept.inner
    else:
        kind, argument = reduction.encode(kept, reduced.without(0))
        entry, (size, strides) = instance("reduce_rows", kind), reduced.inner
    return Launch(Source(_KERNELS, entry), (argument, INDEX64(parts, size, *strides)))
