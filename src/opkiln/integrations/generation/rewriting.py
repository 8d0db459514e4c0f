"""Confirm fusions against the calls that they stand for, and put them in a recording."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opkiln.integrations.generation.fusions import Fusion
from opkiln.integrations.generation.recording import Node, pruned, run

# A formula that was misread, as with heads in another order, is wrong by about its own size. This
# is far below that, and far above rounding.
TOLERANCE = 1 / 16


def relative_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """Compare in the 2-norm. Equal values agree even if they are zero or infinite."""
    ours, theirs = ours.float().reshape(theirs.shape), theirs.float()
    difference = (ours - theirs).masked_fill(ours == theirs, 0)
    return difference.norm() / theirs.nan_to_num(0, 0, 0).norm().clamp(min=1e-30)


def confirmed(nodes: Sequence[Node], fusions: Sequence[Fusion]) -> tuple[Tensor, list[Fusion]]:
    """Run the recording with each fusion beside it, on the same inputs.

    Return the recording's own result, and the fusions that agreed with it.
    """
    errors: dict[Node, Tensor] = {}

    def compare(root: Node, at: int) -> Node:
        def note(results: list[Tensor], theirs: Tensor) -> None:
            errors[root] = relative_error(results[at], theirs)

        return Node("compare", note, (places[root][0].call, root))

    places, both = _places(fusions), []
    for node in nodes:
        both.append(node)
        if node in places:
            fusion, at = places[node]
            both += [fusion.call] * (at == 0) + [compare(node, at)]
    result = run(both)
    found = dict(
        zip(errors, torch.stack([*errors.values()]).tolist() if errors else (), strict=True)
    )
    return result, [each for each in fusions if all(found[root] < TOLERANCE for root in each.roots)]


def fused(nodes: Sequence[Node], fusions: Sequence[Fusion]) -> list[Node]:
    """Return the recording with the fusions in it. Its nodes are changed."""
    places, rewritten = _places(fusions), []
    for node in nodes:
        if node in places:
            fusion, at = places[node]
            rewritten += [fusion.call] * (at == 0)
            node.name, node.function, node.kwargs = "getitem", _shaped, {}
            node.args = (fusion.call, at, node.shape)
            for write in fusion.writes:
                write.has_effect = False
        rewritten.append(node)
    return pruned(rewritten)


def _places(fusions: Sequence[Fusion]) -> dict[Node, tuple[Fusion, int]]:
    return {root: (fusion, at) for fusion in fusions for at, root in enumerate(fusion.roots)}


def _shaped(results: list[Tensor], at: int, shape: tuple[int, ...]) -> Tensor:
    return results[at].view(shape)
