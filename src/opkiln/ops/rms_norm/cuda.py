"""The CUDA variants of rms_norm and its gradient, best first."""

from pathlib import Path

from opkiln.backends.indexing import Index
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.plan import Argument, Launch
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.common import cuda_rows
from opkiln.ops.common.cuda_rows import THREADS, RowRule
from opkiln.ops.rms_norm import GRAD, RMS_NORM, ROLES, rows_of

_source = sources_beside(__file__)
_RULES = Path(__file__).with_name("rules.cuh")
_BLOCKS_ON_EACH_SM = 4


def _naive(plan: PlanBuilder) -> None:
    call, rows = plan.call, rows_of(plan.call)
    kind, argument = rows.for_header(Index.covering(rows.tensors))
    eps = call.scalar("eps", call.tensor("x").dtype)

    def add(blocks: int, *more: Argument) -> None:
        source = _source("naive.cu", f"{call.op.name}_naive", THREADS, kind)
        plan.add(Launch(source, (argument, eps, *more), (blocks, 1, 1), (THREADS, 1, 1)))

    if not call.op.is_gradient:
        return add(rows.space.count)
    blocks = min(rows.space.count, _BLOCKS_ON_EACH_SM * call.target.processors)
    partials = cuda_rows.reserve_partials(plan, ("dweight",), blocks)
    if blocks:
        add(blocks, *partials)
    cuda_rows.add_up_columns(plan, ("dweight",), partials, blocks)


for _op, _rule in {RMS_NORM: "RmsNorm", GRAD: "RmsNormGrad"}.items():
    _tuned = cuda_rows.variants(RowRule(_RULES, _rule, ROLES[_op], dim=-1))
    register(_op, cuda=[*_tuned, Variant("naive", PlanBuilder.planner(_naive))])
