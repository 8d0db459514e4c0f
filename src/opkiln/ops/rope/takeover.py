"""When `rope` replaces rotary embeddings that a model spells out."""

from opkiln.core.tensors import TensorInfo
from opkiln.ops.common.takeover import LEAST_FOR_MANY_STEPS, Formula, Situation, Takeover, power
from opkiln.ops.rope import ROPE, rope


def _why_not(
    at: Situation, x: TensorInfo, cos: TensorInfo, sin: TensorInfo, interleaved: bool
) -> str | None:
    ROPE.infer(x, cos, sin, interleaved)
    if cos.shape[-1] != x.shape[-1]:
        return "the tables are narrower than the input"
    return "the tables are trained" if any(at.needs_grad[1:]) else at.by_size(x, 0)


assert ROPE.reference is not None
_FORMULA = Formula(ROPE.reference, tensors=3, options=lambda numbers: [(False,), (True,)])
_ROW = ("rotary embeddings, by halves or by pairs", f"from {power(LEAST_FOR_MANY_STEPS)}", "always")
TAKEOVERS = [Takeover("rope", rope, _why_not, _ROW, formula=_FORMULA, saves=(1, 2))]
