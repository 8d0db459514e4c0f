"""Join a norm's site with the dropout and the residual sum before it, and the cast after it.

The fused backward pass goes from the norm's result straight to its inputs. So what lies between
must be private to the forward: nobody may be able to ask for its gradient.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from opkiln.core import torch_private
from opkiln.integrations import casts, nodes, sites
from opkiln.integrations.ledger import Ledger, Place
from opkiln.ops.common.takeover import GPU_BOUND
from opkiln.ops.residual_norm.takeover import AROUND_NORM


class _Residual:
    def __init__(self, part: list[fx.Node], total: fx.Node, keeps_sum: bool) -> None:
        norm = part[-1]
        self.norm: sites.Call = norm.meta["site"]
        self.place, self.keeps_sum = Place(AROUND_NORM, self.norm.place.child), keeps_sum
        self.is_centered = self.norm.takeover.name == "layer_norm"
        self.plain, self.inputs = nodes.extracted(part, (total, norm))

    def run(
        self, ledger: Ledger, terms: Any, dropout_p: float, of_norm: Any, inputs: Any
    ) -> tuple[Tensor, Tensor]:
        (x, branch), (tensors, options, norm_inputs) = terms, of_norm
        if type(x) is not Tensor or x.numel() < GPU_BOUND or options[0] is None:
            return self.plain(*inputs)
        if not dropout_p and type(branch) is Tensor and branch.dtype is torch.float32:
            x, branch = branch, x
        narrows = x.dtype is torch.float32 and not torch.is_inference_mode_enabled()
        narrow = casts.autocast_dtype(x) if narrows else None
        own, saves_copy = (x, branch, *tensors[1:], None)[:4], False
        settings = (*options[:1], self.is_centered, dropout_p, narrow)
        if ledger.refuses(self.place, own, (*settings, options[1:])):
            return self.plain(*inputs)
        if isinstance(self.norm, sites.SpelledOut):
            stand_ins = [x if each is ... else each for each in norm_inputs]
            traits = self.norm.traits((x, *tensors[1:]), stand_ins)
            if traits.dtype != x.dtype:
                return self.plain(*inputs)
            saves_copy = branch is None and self.norm.needs_copy(0, x, traits)
        if branch is None and not (narrow or saves_copy or self.keeps_sum):
            return self.plain(*inputs)  # The norm is all that there is to do.
        keeps_sum = self.keeps_sum and not saves_copy
        total, y, copy = AROUND_NORM.run(*own, *settings, keeps_sum, saves_copy)
        for op in (AROUND_NORM.name, self.norm.takeover.name):
            ledger.note(op, None, self.place.child)
        if copy is not None:
            casts.remember(y, copy, is_sibling=True)
        return x if total is None else total, y


def fuse_residuals(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        takeover = nodes.takeover_at(node)
        if "site" in node.meta and takeover and takeover.name in ("layer_norm", "rms_norm"):
            _fuse(node)


def _fuse(norm: fx.Node) -> None:
    arguments: Any = norm.args[1:]
    total = arguments[0][0]
    part, terms, dropout_p = [norm], (total, None), 0.0
    is_first = min(total.users) is norm
    if _is_sum(total) and is_first and nodes.is_private(total) and nodes.may_wait(total, norm):
        part, terms = [total, norm], total.args
        for x, branch in (terms, terms[::-1]):
            if (rate := _rate(branch)) is not None and nodes.may_wait(branch, norm):
                part, terms, dropout_p = [branch, *part], (x, branch.args[0]), rate
                break
    later = [user for user in total.users if user > norm]
    if len(part) == 1 and not (all(map(_is_sum, later)) and all(map(nodes.is_pure, total.users))):
        later = []
    site = _Residual(part, total, bool(later))
    of_norm = torch_private.tree_map_only(fx.Node, lambda n: ... if n is total else n, arguments)
    fused = sites.put(site.run, norm, terms, dropout_p, of_norm, tuple(site.inputs))
    with norm.graph.inserting_before(norm):
        new_total, y = (norm.graph.call_function(operator.getitem, (fused, at)) for at in (0, 1))
    total.replace_all_uses_with(new_total, later.__contains__)
    nodes.replace(part, y)


def _is_sum(node: fx.Node) -> bool:
    has_two_terms = len(node.args) == len(node.all_input_nodes) == 2 and not node.kwargs
    return nodes.name_of(node) == "add" and has_two_terms


def _rate(node: fx.Node) -> float | None:
    """Return the share of elements that the node drops, or None if it is no dropout."""
    if nodes.name_of(node) != "dropout" or len(node.users) != 1:
        return None
    given: dict[str, Any] = (
        dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    )
    rate, is_training = given.get("p", 0.5), given.get("training", given.get("train", True))
    is_known = isinstance(rate, (int, float)) and isinstance(is_training, bool) and node.args
    return float(rate * is_training) if is_known else None
