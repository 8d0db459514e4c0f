"""The CPU variants of a reduction, best first."""

from dataclasses import replace

from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Work
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.reduce import REDUCTIONS
from opkiln.ops.reduce.reduction import Reduction

_source = sources_beside(__file__)
_STRIP = 1024
_SHORT_RUN = 4
# Parts depend on the shape alone, so that the number of threads never changes a result.
_ITEMS = 32
_ELEMENTS_PER_PART = 2**16
_TERMS_PER_PART = 256


def _simd(plan: PlanBuilder) -> None:
    reduction = replace(Reduction.of(plan.call), index=INDEX64)
    kept, terms = reduction.kept, reduction.reduced.count
    items = kept.in_steps_of(_STRIP).count if _goes_across(reduction) else kept.count
    most = min(terms // _TERMS_PER_PART, terms * kept.count // (items * _ELEMENTS_PER_PART))
    reduction.add_in_parts(plan, max(1, min(most, ceil_div(_ITEMS, items))), launch)


def _naive(call: Call) -> Work:
    reduction = replace(Reduction.of(call), index=INDEX64)
    kind, argument = reduction.encode(reduction.kept, reduction.reduced)
    return Work((Launch(_source("simd.cpp", "reduce_naive", kind), (argument,)),))


def _goes_across(reduction: Reduction) -> bool:
    breadth, length = reduction.kept.inner.size, reduction.reduced.inner.size
    if reduction.results_lie_side_by_side:
        return breadth >= min(4, length)
    return length < _SHORT_RUN <= breadth


def launch(reduction: Reduction, parts: int = 1) -> Launch:
    kept, reduced = reduction.kept, reduction.reduced
    if _goes_across(reduction):
        kind, argument = reduction.encode(kept.in_steps_of(_STRIP), reduced)
        source, (size, strides) = _source("simd.cpp", "reduce_columns", _STRIP, kind), kept.inner
    else:
        kind, argument = reduction.encode(kept, reduced.without(0))
        source, (size, strides) = _source("simd.cpp", "reduce_rows", kind), reduced.inner
    return Launch(source, (argument, INDEX64(parts, size, *strides)))


register(*REDUCTIONS, cpu=[Variant("simd", PlanBuilder.planner(_simd)), Variant("naive", _naive)])
