"""Join a SwiGLU's site with that of the linear layer after it, so that its result is not saved."""

from typing import Any

import torch.nn.functional as F
from torch import fx

from opkiln.integrations import nodes, rules, sites
from opkiln.integrations.ledger import Ledger, Place
from opkiln.ops.glu.takeover import GATED_SILU, WITH_LINEAR


class _GatedLinear:
    def __init__(self, swiglu: fx.Node, linear: fx.Node) -> None:
        self.swiglu: sites.SpelledOut = swiglu.meta["site"]
        self.place = Place(WITH_LINEAR, self.swiglu.place.child)
        self.plain, self.inputs = nodes.extracted([swiglu, linear], linear)

    def run(self, ledger: Ledger, tensors: Any, of_swiglu: Any, inputs: Any) -> Any:
        if ledger.refuses(self.place, tensors, ()):
            return self.plain(*inputs)
        if self.swiglu.traits(tensors[:2], of_swiglu) != (tensors[0].dtype, (True, True)):
            return self.plain(*inputs)
        for op in (WITH_LINEAR.name, self.swiglu.takeover.name):
            ledger.note(op, None, self.place.child)
        return WITH_LINEAR.run(*tensors)


def fuse_gated_layers(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if nodes.takeover_at(node) is not GATED_SILU or len(node.users) != 1:
            continue
        linear: Any = next(iter(node.users))
        is_layer = nodes.takeover_at(linear) is rules.BY_FUNCTION[F.linear]
        if is_layer and linear.args[1][0] is node and nodes.may_wait(node, linear):
            site, tensors = _GatedLinear(node, linear), (*node.args[1], *linear.args[1][1:])
            fused = sites.put(site.run, linear, tensors, node.args[3], tuple(site.inputs))
            nodes.replace([node, linear], fused)
