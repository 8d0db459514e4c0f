"""The backend of `torch.compile(model, backend="opkiln")`.

It puts our products, attention and loss into the graph where their rules allow, and hands the graph
to Inductor. Inductor fuses the memory-bound rest itself, which one of our operators would prevent.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from opkiln.core import torch_private
from opkiln.integrations import nodes, rules
from opkiln.ops.common.takeover import Request, Takeover
from opkiln.ops.cross_entropy.takeover import LOSS, widened


def backend(module: fx.GraphModule, inputs: list[Any], **settings: Any) -> Callable[..., Any]:
    for each in module.modules():  # A checkpointed part is a graph of its own.
        if isinstance(each, fx.GraphModule):
            for node in list(each.graph.nodes):
                _take_over(node)
            each.recompile()
    inductor = torch_private.InductorBackend(settings.get("mode"), settings.get("options"), None)
    return inductor(module, inputs)


def _take_over(node: fx.Node) -> None:
    function = nodes.function_of(node)
    takeover = rules.BY_FUNCTION.get(function)
    if takeover is None or not takeover.helps_inductor:
        return
    request = rules.translated(function, node.args, node.kwargs)
    if request is None or not _wins(takeover, request, node):
        return
    if takeover is LOSS:
        # If the logits have another gradient, Inductor adds it in the pass that makes the loss's.
        if (steps := _steps_only_for_loss(request.tensors[0])) is None:
            return
        for each in steps:
            if nodes.name_of(each) == "float":
                each.target, request = "contiguous", widened(request)

    def run(*arguments: Any) -> Any:
        """FX needs a target with a name, and some takeovers run a `partial`, which has none."""
        return takeover.run(*arguments)

    node.op, node.target = "call_function", run
    node.args, node.kwargs = (*request.tensors, *request.options), {}


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _wins(takeover: Takeover, request: Request, node: fx.Node) -> bool:
    """Ask the rule about the sizes of the call that is being compiled, without a guard on them."""
    tensors, result = list(map(_example, request.tensors)), _example(node)
    present = [each for each in tensors if each is not None]
    if not all(type(each) is torch_private.FakeTensor for each in (result, *present)):
        return False
    sizes = [size for each in present for size in (*each.shape, *each.stride())]
    options = rules.frozen(request.options)
    if options is NotImplemented or not all(map(_has_hint, sizes)):
        return False
    if any(each.device != result.device or each.layout != torch.strided for each in present):
        return False
    layouts = tuple(
        None if each is None else (_hints(each.shape), _hints(each.stride()), each.dtype)
        for each in tensors
    )
    needs_grad = tuple(x is not None and x.requires_grad and result.requires_grad for x in tensors)
    # The graph may turn autocast on itself, so the result's dtype is what tells.
    is_lowered = takeover is not LOSS and any(
        each.is_floating_point() and each.dtype != result.dtype for each in present
    )
    autocast = result.dtype if is_lowered else None
    situation = (needs_grad, autocast, *rules.switches(result.device.type)[2:], True)
    return rules.why_not(takeover, result.device, layouts, situation, *options) is None


def _has_hint(size: Any) -> bool:
    return isinstance(size, int) or size.node.hint is not None


def _hints(sizes: Any) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else size.node.hint for size in sizes)


def _steps_only_for_loss(node: fx.Node) -> list[fx.Node] | None:
    """Return the casts and views that lead to the logits, or None if another node reads those."""
    if sum(not nodes.is_question(user) for user in node.users) > 1:
        return None
    if nodes.name_of(node) not in ("view", "reshape", "contiguous", "float"):
        return []
    before = _steps_only_for_loss(nodes.first(node))
    return None if before is None else [*before, node]
