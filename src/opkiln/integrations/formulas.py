"""Find the operators that a graph spells out, by the values that its parts compute.

GELU alone has half a dozen spellings, so no list of patterns is kept. A part of the graph is run
on random float64 tensors instead, and compared with each operator's `Formula`. Only analytic
functions and rearrangements may be in a part, and two of those that agree at random points agree
everywhere. Casts are skipped here; the site that replaces the part learns its dtypes later.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from opkiln.core import torch_private
from opkiln.integrations import nodes, rules
from opkiln.ops.common.takeover import Formula, Request, Takeover

_MOST_NODES = 32
# The two differ in rank and width, so a part that holds only for one size or one axis fails.
_SHAPES = ((3, 10), (2, 3, 4, 12))
_TOLERANCE = 1e-7  # Constants such as sqrt(2 / pi) are written with ten digits.


class Match(NamedTuple):
    takeover: Takeover
    request: Request  # Its tensors are nodes.
    part: list[fx.Node]  # in the graph's order, ending with the result


def match_ending_at(result: fx.Node) -> Match | None:
    """Return the largest part that ends with this node and is one of our operators."""
    found = None
    for part in _growing_parts(result):
        if sum(map(nodes.is_arithmetic, part)) > 1:
            found = _identified(part) or found
    return found


def _growing_parts(result: fx.Node) -> Iterator[list[fx.Node]]:
    """Go back from the result, adding each node that only the part so far uses."""
    part: list[fx.Node] = []
    node = result
    while node.op != "root" and len(part) < _MOST_NODES:
        is_used = node is result or (node.users and all(user in part for user in node.users))
        if is_used and _may_join(node):
            yield (part := [node, *part])
        node = node.prev


def _may_join(node: fx.Node) -> bool:
    """What is computed from weights alone, such as `1 + weight`, counts as a weight."""
    kinds = (nodes.is_arithmetic, nodes.is_cast, nodes.is_move, nodes.is_question)
    return any(kind(node) for kind in kinds) and not nodes.is_of_weights(node)


def _identified(part: list[fx.Node]) -> Match | None:
    def without_casts(graph: fx.Graph, node: fx.Node, twin: Any) -> fx.Node:
        return twin(nodes.first(node)) if nodes.is_cast(node) else graph.node_copy(node, twin)

    read = {
        each
        for node in part
        for each in (node.all_input_nodes[:1] if nodes.is_cast(node) else node.all_input_nodes)
    }
    tensors = sorted(read - {*part})
    takeovers = [each for each in rules.TAKEOVERS if each.formula]
    takeovers = [
        each for each in takeovers if each.formula and each.formula.tensors == len(tensors)
    ]
    if not takeovers or any(map(nodes.is_question, tensors)):
        return None
    function, inputs = nodes.extracted(part, part[-1], without_casts)
    constants = torch_private.tree_leaves([(node.args, node.kwargs) for node in part])
    numbers = [each for each in constants if type(each) is float]
    for takeover, order in itertools.product(takeovers, itertools.permutations(tensors)):
        assert takeover.formula
        probes = [_probes(takeover.formula, shape) for shape in _SHAPES]
        try:
            results = [
                function(*map(dict(zip(order, each, strict=True)).get, inputs)) for each in probes
            ]
        except (RuntimeError, TypeError, IndexError, ValueError):  # It needs other shapes.
            continue
        for options in takeover.formula.options(numbers):
            expected = (takeover.formula.compute(*each, *options) for each in probes)
            if all(map(_agree, results, expected)):
                return Match(takeover, Request(order, options), part)
    return None


def _probes(formula: Formula, shape: tuple[int, ...]) -> list[Tensor]:
    """The rows differ in scale, so that a small eps matters in some and a tail in others."""
    random: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    shapes = [shape] * (formula.tensors - formula.vectors) + [shape[-1:]] * formula.vectors
    first, *others = (torch.randn(each, dtype=torch.float64, **random) for each in shapes)
    scales = torch.logspace(-5, 0.5, first[..., 0].numel(), dtype=torch.float64, device="cpu")
    return [first * scales.view(*shape[:-1], 1), *others]


def _agree(result: Any, expected: Tensor) -> bool:
    if not isinstance(result, Tensor) or result.shape != expected.shape:
        return False
    allowed = _TOLERANCE * expected.abs().amax(-1, keepdim=True)
    return bool(((result - expected).abs() <= allowed).all())
