"""What is known of a graph's nodes: which only compute, and which may overwrite a tensor."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from opkiln.integrations import rules
from opkiln.ops.common.takeover import Takeover

# Each of these is an analytic function of its tensors. formulas.py relies on that.
_ARITHMETIC = {
    *("add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "sqrt", "rsqrt"),
    *("erf", "exp", "sigmoid", "tanh", "gelu", "silu", "mean", "sum", "var"),
}
_MOVES = {"cat", "stack", "flatten", "getitem", "chunk"}
_CASTS = {"float", "to", "type_as"}
# These may give a view of their first argument.
_VIEWS = {"getitem", "chunk", "split", "view", "reshape", "unsqueeze", "transpose", "flatten"}
_VIEWS |= {"contiguous", "dropout", *_CASTS}
_OWNERS = (operator, torch, F)


def function_of(node: fx.Node) -> Any:
    """Return what a node calls. A method is taken to be a tensor's."""
    if node.op == "call_method":
        return getattr(torch.Tensor, str(node.target), None)
    if node.op == "call_function":
        return torch.matmul if node.target is operator.matmul else node.target
    return None


def takeover_at(node: fx.Node) -> Takeover | None:
    """Return the takeover of a node's site, or else that of the function that it calls."""
    site = node.meta.get("site")
    return getattr(site, "takeover", None) if site else rules.BY_FUNCTION.get(function_of(node))


def child_of(node: fx.Node) -> str:
    """Return the path of the module whose forward made the node."""
    return node.meta.get("child", "")


def name_of(node: fx.Node) -> str | None:
    """Name the function or method of PyTorch's that a node calls, unless it writes in place."""
    if node.kwargs.get("inplace") or "out" in node.kwargs:
        return None
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    is_known = node.target is getattr or any(getattr(of, name, 0) is node.target for of in _OWNERS)
    in_place_at = {"silu": 1, "dropout": 3}.get(name, len(node.args))
    writes = any(node.args[in_place_at : in_place_at + 1])
    return name if node.op == "call_function" and is_known and not writes else None


def is_arithmetic(node: fx.Node) -> bool:
    return name_of(node) in _ARITHMETIC and not {"dtype", "rounding_mode"} & {*node.kwargs}


def is_cast(node: fx.Node) -> bool:
    """Tell whether the node is `x.float()`, or a cast to a float's or another tensor's dtype."""
    given: list[Any] = [*node.args[1:], *node.kwargs.values()]
    if name_of(node) != "to":
        return name_of(node) in _CASTS
    if len(given) == 1 and isinstance(given[0], fx.Node):
        return name_of(given[0]) == "getattr" and "dtype" in given[0].args
    return given in ([torch.float32], [torch.bfloat16], [torch.float16])


def is_copy(node: fx.Node) -> bool:
    return name_of(node) in ("cat", "stack")


def is_move(node: fx.Node) -> bool:
    """Tell whether the node only rearranges a row, in a way that holds for rows of any length."""
    if name_of(node) != "getitem":
        return name_of(node) in _MOVES
    index: Any = node.args[1]
    if type(index) is int:
        return name_of(first(node)) == "chunk" or is_question(first(node))
    if not (type(index) is tuple and len(index) == 2 and index[0] is ...):
        return False
    part = index[1]
    if not isinstance(part, slice):
        return False
    bounds = (part.stop, None if part.step == 2 and part.start in (0, 1) else part.start)
    return all(each is None or _asked_about(each) is first(node) for each in bounds)


def _asked_about(size: Any) -> Any:
    while isinstance(size, fx.Node) and is_question(size):
        size = first(size)
    return size


def is_question(node: fx.Node) -> bool:
    """Tell whether the node gives a size or a dtype."""
    name = name_of(node)
    if name == "getattr":
        return node.args[1] in ("shape", "dtype")
    return name == "size" or (name in ("getitem", "floordiv") and is_question(first(node)))


def is_of_weights(node: fx.Node) -> bool:
    sources = [each for each in node.all_input_nodes if not is_question(each)]
    return node.op == "get_attr" or (bool(sources) and all(map(is_of_weights, sources)))


def first(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def is_pure(node: fx.Node) -> bool:
    """Tell whether the node is sure to write to no tensor, and to keep none."""
    name = name_of(node)
    if node.op in ("placeholder", "get_attr") or "site" in node.meta or is_question(node):
        return True
    is_ours = name is not None and function_of(node) in rules.BY_FUNCTION
    return is_ours or name in _ARITHMETIC or name in _MOVES or name in _VIEWS


def origin(node: fx.Node) -> fx.Node:
    """Return the node that made the memory that this one may be a view of."""
    return origin(first(node)) if name_of(node) in _VIEWS else node


def is_private(node: fx.Node) -> bool:
    """Tell whether the node's memory is made in this graph, and only pure nodes are given it."""

    def stays(node: fx.Node) -> bool:
        views = (user for user in node.users if name_of(user) in _VIEWS)
        return all(map(is_pure, node.users)) and all(map(stays, views))

    made = origin(node)
    return made.op not in ("placeholder", "get_attr") and stays(made)


def feeds_layers(node: fx.Node) -> bool:
    """Tell whether only products and children read the node, or views of it."""

    def is_layer(user: fx.Node) -> bool:
        takeover = takeover_at(user)
        return user.op == "call_module" or bool(takeover and takeover.casts_input)

    return all(
        is_layer(user) or is_question(user) or (name_of(user) == "view" and feeds_layers(user))
        for user in node.users
    )


def may_wait(node: fx.Node, until: fx.Node) -> bool:
    """Tell whether nothing can overwrite the node's inputs before a later node runs."""
    while (node := node.next) is not until.next:
        if not is_pure(node):
            return False
    return True


def replace(part: Sequence[fx.Node], result: fx.Node) -> None:
    """Erase some nodes, and give the users of the last one another value."""
    part[-1].replace_all_uses_with(result)
    for node in reversed(part):
        node.graph.erase_node(node)


def as_function(graph: fx.Graph) -> Callable[..., Any]:
    """Return a function of (the module, *the placeholders) that runs the graph."""
    code = graph.python_code("self")
    exec(code.src, code.globals)
    return code.globals["forward"]


def extracted(
    nodes: Sequence[fx.Node], results: Any, copy: Callable[..., Any] = fx.Graph.node_copy
) -> tuple[Callable[..., Any], list[fx.Node]]:
    """Return a function that runs these nodes alone, and the nodes whose values it takes."""
    graph = fx.Graph()
    read = (each for node in nodes for each in node.all_input_nodes)
    inputs = list(dict.fromkeys(each for each in read if each not in nodes))
    twins = {each: graph.placeholder(f"input_{at}") for at, each in enumerate(inputs)}
    for node in nodes:
        twins[node] = copy(graph, node, twins.__getitem__)
    graph.output(fx.map_arg(results, twins.__getitem__))
    return as_function(graph).__get__(graph), inputs
