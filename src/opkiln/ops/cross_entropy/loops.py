"""cross_entropy's row loops, over any tensors of a plan, so that other operators can use them."""

from dataclasses import dataclass, replace
from pathlib import Path

from opkiln.backends.indexing import INDEX64, Space
from opkiln.backends.rows import Rows, View
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.dtypes import widened
from opkiln.core.plan import Argument, Buffer, Launch, Source, constant, instance
from opkiln.core.tensors import dense
from opkiln.ops.common.rows import RowLoop, Rule

_FOLDER = Path(__file__).parent
LOSSES = Rule(_FOLDER, "CrossEntropy", maps=False)
GRADIENT = Rule(_FOLDER, "CrossEntropyGrad", summarizes=False)
_LOSSES_AND_GRADIENT = Rule(_FOLDER, "CrossEntropy")
_TOTAL = Rule(_FOLDER, "TotalLoss", maps=False)
_NAME_BYTES = 32  # in check_targets.cpp


@dataclass(frozen=True)
class Labels:
    """The targets, and how to read them."""

    target: View
    ignore_index: int
    smoothing: float

    @staticmethod
    def of(call: Call) -> "Labels":
        options = call.option("ignore_index"), call.option("label_smoothing")
        return Labels(View.of(call, "target"), *options)

    def narrow(self, first: int, count: int) -> "Labels":
        return replace(self, target=self.target.narrow(first, count))

    def members(self, logits: View) -> dict[str, Argument]:
        real = "d" if widened(logits.info.dtype).itemsize == 8 else "f"
        return {
            "ignore_index": INDEX64(self.ignore_index),
            "smoothing": constant(real, self.smoothing),
        }


def losses(logits: View, labels: Labels, loss: View, counted: View, stats: View) -> RowLoop:
    """Read the logits once. For each row, give its loss, 1 unless it is ignored, and its stats."""
    rows = Rows.over([], [logits], [labels.target], [loss, counted, stats])
    flags = {"smooths": labels.smoothing > 0, "overwrites": False}
    return RowLoop(LOSSES, rows, labels.members(logits), flags)


def gradient(
    out: View, logits: View, labels: Labels, grad: View, count: View, stats: View
) -> RowLoop:
    """Give (softmax - smoothed one-hot) * grad / count."""
    rows = Rows.over([out], [logits], [labels.target, grad, count, stats])
    return RowLoop(GRADIENT, rows, labels.members(logits))


def losses_and_gradient(
    logits: View, labels: Labels, grad: View, count: View, loss: View, counted: View
) -> RowLoop:
    """Do as `losses` and `gradient` in one kernel. The gradient overwrites the logits."""
    outputs = [loss, counted, View.absent(logits.info.dtype)]
    rows = Rows.over([logits], [logits], [labels.target, grad, count], outputs)
    flags = {"smooths": labels.smoothing > 0, "overwrites": True}
    return RowLoop(_LOSSES_AND_GRADIENT, rows, labels.members(logits), flags)


def total(loss: View, counted: View, out: View, count: View, reduction: str) -> RowLoop:
    """Add up the dense `loss` and `counted`, in a fixed order, into `out` and `count`."""
    flat = [
        each._replace(info=dense((each.info.numel,), each.info.dtype)) for each in (loss, counted)
    ]
    rows = Rows.over([], flat, row_outputs=[out, count])
    return RowLoop(_TOTAL, rows, flags={"averages": reduction == "mean"})


def check_targets(plan: PlanBuilder, labels: Labels, classes: int) -> None:
    """Add a step to a CPU plan, which raises an error if a target is out of range."""
    target = labels.target
    kind, space = Space.of(target.info.shape, target.info.strides).encode(INDEX64)
    source = Source((_FOLDER / "check_targets.cpp",), instance("check_targets", kind))
    name = constant("B", *plan.call.op.base.encode().ljust(_NAME_BYTES, b"\0"))
    numbers = map(INDEX64, (target.start, classes, labels.ignore_index))
    plan.add(Launch(source, (Buffer(target.slot), space, *numbers, name)))
