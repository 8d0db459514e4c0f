"""Fuse `silu(gate) * up` or an RMSNorm in a module's forward, whatever its parts are called."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from opkiln.integrations.norms import Norm, norm_in
from opkiln.integrations.takeover import Ledger, attempt
from opkiln.integrations.tracing import traced
from opkiln.integrations.translations import Translated
from opkiln.ops.glu import swiglu
from opkiln.ops.rms_norm import rms_norm

_PRODUCTS = (operator.mul, torch.mul, "mul")


class Fused(NamedTuple):
    """A replacement for a module's forward, in which a pattern runs as one of our operators."""

    forward: Callable[[nn.Module, Ledger, Tensor], Any]
    skipped: dict[str, type]  # the activation modules that it never calls

    def holds_for(self, module: nn.Module) -> bool:
        """Tell whether the fusion is still valid.

        It is not if a skipped activation has been replaced, or has a hook that would never fire.
        """
        hooked: Any = nn.modules.module
        for name, kind in self.skipped.items():
            child = module._modules.get(name)
            if not isinstance(child, kind) or "forward" in vars(child) or _has_hooks(child):
                return False
        return not hooked._has_any_global_hook()


def _has_hooks(m: Any) -> bool:
    return bool(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
    )


def fused(module: nn.Module, forward: Any) -> Fused | None:
    """Return a fused forward for the module, or None if it has no pattern to fuse."""
    if not (graph := traced(module, forward)):
        return None
    if norm := norm_in(graph):
        return Fused(functools.partial(_rms_norm, norm, forward), {})
    with graph.inserting_before():
        ledger = graph.placeholder("ledger")
    skipped, found = {}, False
    for node in list(graph.nodes):
        if node.op == "call_module" or node.target not in _PRODUCTS or node.kwargs:
            continue
        for activated, up in (node.args, node.args[::-1]):
            if isinstance(up, fx.Node) and up is not activated and _is_silu(activated, module):
                if activated.op == "call_module":
                    skipped[activated.target] = type(module._modules[activated.target])
                node.op, node.target = "call_function", _swiglu
                node.args, found = (ledger, activated.args[0], up), True
                graph.erase_node(activated)
                break
    if not found:
        return None
    code = graph.python_code("self")
    exec(code.src, code.globals)
    return Fused(code.globals["forward"], skipped)


def _rms_norm(norm: Norm, forward: Any, module: nn.Module, ledger: Ledger, x: Tensor) -> Tensor:
    eps = getattr(module, norm.eps) if isinstance(norm.eps, str) else norm.eps
    result = attempt(Translated(rms_norm, (x, getattr(module, norm.weight), eps)), ledger)
    return forward(module, x) if result is None else result  # type: ignore[no-any-return]


def _swiglu(ledger: Ledger, gate: Tensor, up: Tensor) -> Tensor:
    result = attempt(Translated(swiglu, (gate, up)), ledger)
    return F.silu(gate) * up if result is None else result


def _is_silu(node: Any, module: nn.Module) -> bool:
    """Tell whether the node is an out-of-place SiLU whose result has no other user."""
    if not isinstance(node, fx.Node) or len(node.users) != 1 or len(node.args) != 1:
        return False
    if node.op != "call_module":
        return node.target is F.silu and not node.kwargs.get("inplace")
    child: Any = module._modules[str(node.target)]
    if type(child).forward is nn.SiLU.forward:
        return not child.inplace
    graph = traced(child, type(child).forward)
    nodes = list(graph.nodes) if graph else []
    return len(nodes) == 3 and nodes[2].args[0] is nodes[1] and _is_silu(nodes[1], child)
