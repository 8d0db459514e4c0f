"""Turn a pass of the model into a CUDA graph: record it, fuse it, check it and capture it."""

import functools
from collections.abc import Iterable
from typing import Any, Protocol

from torch import Tensor

from opkiln.backends import runtime_for
from opkiln.integrations.generation import fusions, recording, rewriting
from opkiln.integrations.generation.capture import captured, capturing
from opkiln.integrations.generation.recording import Node, Uncovered, as_reason
from opkiln.ops import decoding


class Pass(Protocol):
    """A call of the model whose inputs lie at fixed addresses."""

    def pose(self, length: int) -> None:
        """Make up inputs, for a sequence of a few tokens."""

    def forward(self, model: Any) -> Tensor:
        """Return the logits of each sequence's next token."""

    def reference(self, model: Any) -> Tensor:
        """Return what `forward` should. This is called first."""

    def written(self) -> Iterable[Tensor]:
        """List the tensors that `forward` writes."""


class Graph:
    """It holds no reference to the model, whose weights it reads where they lie.

    On the CPU nothing is captured: `replay` runs the recording, with our kernels in the simulator.
    """

    def __init__(self, model: Any, one_pass: Pass, length: Tensor, pool: Any) -> None:
        """`length` is that of the cache."""
        with capturing:
            nodes = self._recorded(model, one_pass, length)
            self.replay = captured(functools.partial(recording.run, nodes), pool)
        # The graph needs its constants kept alive, but a weight that is replaced should be freed.
        weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
        tensors = (each for node in nodes for each in node.inputs(Tensor))
        self._kept = [x for x in tensors if x.untyped_storage().data_ptr() not in weights]

    def _recorded(self, model: Any, one_pass: Pass, length: Tensor) -> list[Node]:
        """Record on one input and check on another, which shows up whatever a recording misses."""
        one_pass.pose(3)
        with as_reason("the model fails on a static cache"), recording.Watching():
            expected = one_pass.reference(model)
        one_pass.pose(4)
        nodes = recording.record(lambda: one_pass.forward(model), one_pass.written())

        one_pass.pose(3)
        is_new = runtime_for("cuda", length.device).target.arch >= decoding.OLDEST_ARCH
        found = fusions.find(nodes, model.dtype, length) if is_new else []
        logits, agreed = rewriting.confirmed(nodes, found)
        if not rewriting.relative_error(logits, expected) < rewriting.TOLERANCE:
            raise Uncovered("the model's forward does not repeat as it was recorded")
        nodes = rewriting.fused(nodes, agreed)
        self.unfused = _why_unfused(nodes, is_new, len(found) - len(agreed))
        return nodes


def _why_unfused(nodes: list[Node], is_new: bool, disagreed: int) -> str | None:
    if not is_new:
        return f"the fused kernels need sm_{decoding.OLDEST_ARCH}"
    if disagreed:
        return f"{disagreed} fusions did not agree with the model's own layers"
    names = {node.name for node in nodes}
    if "index_copy_" in names:
        return "the attention has a form that the kernel lacks"
    if names & {"linear", "addmm"}:
        return f"some products have over {decoding.MOST_ROWS} rows, or a form that the kernel lacks"
    return None
