"""Choose the variant of ours that shows the fix for each piece of advice."""

from dataclasses import replace

import torch

from opkiln.backends import runtime_for
from opkiln.core.contract import Operator
from opkiln.workbench.explain.advice import Advice
from opkiln.workbench.support.plans import plans_of
from opkiln.workbench.support.workloads import shapes_of, workloads

# These examples serve where the operator is unknown, or its own kernels do not show the fix.
_EXAMPLES = {
    "uncoalesced": "transpose --variant swizzled",
    "bank-conflict": "transpose --variant swizzled",
    "narrow-access": "add --variant vectorized",
    "redundant-traffic": "softmax --variant block",
    "double-math": "geglu --variant vectorized",
    "divergence": "sum --variant naive",
    "atomic-contention": "sum --variant shuffle",
    "spill": "matmul --variant registers",
}
_ALWAYS_THE_EXAMPLE = ("uncoalesced", "bank-conflict", "spill", "divergence", "atomic-contention")
_BANG_EXAMPLES = {"redundant-traffic": "softmax --backend bang --variant tuned"}


def with_examples(advice: list[Advice], op: Operator | None, is_bang: bool) -> list[Advice]:
    """Rank the advice, and give each piece a variant of ours that shows its fix."""
    backend = "bang" if is_bang else "cuda"
    own = op and _best(op, backend)

    def example(kind: str) -> str:
        if op and own and (is_bang or kind not in _ALWAYS_THE_EXAMPLE):
            return f"{op.base}{' --backend bang' if is_bang else ''} --variant {own}"
        if is_bang:
            return _BANG_EXAMPLES.get(kind, "add --backend bang --variant pipelined")
        return _EXAMPLES.get(kind, _EXAMPLES["narrow-access"])

    ranked = sorted(advice, key=lambda each: -each.likely_cost)
    return [replace(each, example=example(each.kind)) for each in ranked]


def _best(op: Operator, backend: str) -> str | None:
    """Return the default variant for the operator's first workload, on the simulated device."""
    target = runtime_for(backend, torch.device("cpu")).target
    plans = (
        plans_of(op, shapes_of(each), target, None, backward=False)[0]
        for each in workloads(op, backend)
    )
    return next((plan.variant for plan in plans), None)
