"""Recognise a forward that is `x * rsqrt(mean(x^2) + eps) * weight` and nothing else."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx


class Norm(NamedTuple):
    """The names of a module's weight and eps attributes. eps may instead be a literal number."""

    weight: str
    eps: str | float


_X, _WIDE_X = ("x",), ("wide", ("x",))
_NAMES: dict[Any, str] = {
    getattr: "getattr",
    **{getattr(operator, name): name for name in ("add", "mul", "pow")},
    **{getattr(torch, name): name for name in ("mean", "mul", "pow", "rsqrt", "square")},
}


def norm_in(graph: fx.Graph) -> Norm | None:
    *steps, output = graph.nodes
    if len(steps) > 16 or not all(step.users for step in steps):
        return None
    match _canonical(output.args[0]):
        case ("back", product):
            return _weighted(product, _WIDE_X)
        case ("mul", ("attribute", _) as weight, ("back", normalised)):
            return _weighted(("mul", weight, normalised), _WIDE_X)
        case product:
            return _weighted(product, _X)


def _weighted(product: Any, x: tuple[Any, ...]) -> Norm | None:
    match product:
        case ("mul", ("attribute", weight), ("mul", ("rsqrt", ("add", a, b)), scaled)):
            mean = ("row mean", ("square", x))
            match (b if a == mean else a if b == mean else None, scaled == x):
                case (("attribute", eps) | (float() as eps), True):
                    return Norm(weight, eps)
    return None


def _canonical(node: Any) -> Any:
    """Turn a node into nested tuples, which are equal for the usual ways to write the same step."""
    if not isinstance(node, fx.Node):
        return node
    if node.op != "call_function" and node.op != "call_method":
        return {"placeholder": _X, "get_attr": ("attribute", node.target)}.get(node.op)
    name = node.target if node.op == "call_method" else _NAMES.get(node.target)
    arguments, keywords = list(map(_canonical, node.args)), dict(node.kwargs)
    if name == "mean":
        arguments += [keywords.pop(key) for key in ("dim", "keepdim") if key in keywords]
    match None if keywords else (name, *arguments):
        case ("mean", of, -1, True):
            return "row mean", of
        case ("pow", of, 2) | ("square", of):
            return "square", of
        case ("to", of, torch.float32) | ("float", of):
            return "wide", of
        case ("to", of, ("getattr", ("x",), "dtype")) | ("type_as", of, ("x",)):
            return "back", of
        case ("mul", a, b):
            return ("square", a) if a == b else ("mul", *sorted((a, b), key=repr))
        case other:
            return other
