"""Put sites into a traced function, and keep the result for every module that it holds for."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, fx, nn

from opkiln.core import torch_private
from opkiln.integrations import formulas, nodes, rules, sites, tracing
from opkiln.integrations.gated import fuse_gated_layers
from opkiln.integrations.residuals import fuse_residuals

# Past this many traces of one function, as with a setting that changes at each step, it runs plain.
_MOST_TRACES = 32


class Rewritten(NamedTuple):
    """One trace serves every module that passes its guard, such as all of a model's layers."""

    guard: Callable[[Any], bool]
    run: Callable[..., Any] | None  # (module, ledger, *arguments), or None if it has no site
    children: set[str]
    is_hindered: bool


# This maps a function and a signature to the traces that have been made of it.
_traces: WeakKeyDictionary[Any, dict[Any, list[Rewritten]]] = WeakKeyDictionary()


def signature_of(args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return tracing.signature(args), tuple(kwargs), tracing.signature(kwargs.values())


def rewritten(module: nn.Module | None, function: Any, signature: Any) -> Rewritten | None:
    """Return the function with sites, for calls of this signature, or None if it is not traced."""
    known = _traces.setdefault(function, {}).setdefault(signature, [])
    for each in known:
        if each.guard(module):
            return each
    args, names, values = signature
    if len(known) == _MOST_TRACES:
        return None
    if not (trace := tracing.traced(module, function, args, dict(zip(names, values, strict=True)))):
        return None
    with trace.graph.inserting_before(next(iter(trace.graph.nodes))):
        trace.graph.placeholder("ledger")
    _place_formulas(trace.graph)
    _place_calls(trace.graph)
    fuse_residuals(trace.graph)
    fuse_gated_layers(trace.graph)
    has_sites = any("site" in node.meta for node in trace.graph.nodes)
    run = nodes.as_function(trace.graph) if has_sites else None
    known.append(Rewritten(trace.guard(), run, trace.children, trace.is_hindered))
    return known[-1]


def _place_formulas(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        match = formulas.match_ending_at(node)
        if match is None:
            continue
        # The part runs at its end. If a child is called meanwhile, it must not reach the inputs.
        for each in match.request.tensors:
            reader = min(user for user in each.users if user in match.part)
            is_safe = nodes.is_private(each) or nodes.is_of_weights(each)
            if not (is_safe or nodes.may_wait(reader, node)):
                break
        else:
            _replace(sites.SpelledOut(*match), match.request, match.part)


def _place_calls(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        function = nodes.function_of(node)
        if function in rules.BY_FUNCTION and (
            request := rules.translated(function, node.args, node.kwargs)
        ):
            _replace(sites.Call(rules.BY_FUNCTION[function], request, [node]), request, [node])


def _replace(site: sites.Call, request: Any, part: list[fx.Node]) -> None:
    nodes.replace(part, sites.put(site.run, part[-1], *request, tuple(site.inputs)))
    if isinstance(site, sites.SpelledOut):
        for made in {nodes.origin(each) for each in request.tensors if nodes.is_private(each)}:
            if not nodes.is_pure(made):
                _unshare(made)


def _unshare(made: fx.Node) -> None:
    """A child may return its own input, which is then not private after all."""
    with made.graph.inserting_after(made):
        own = made.graph.call_function(_unshared, (made, *made.all_input_nodes))
    own.meta["site"] = None
    made.replace_all_uses_with(own, lambda user: user is not own)


def _unshared(result: Any, *inputs: Any) -> Any:
    for each in inputs if type(result) is Tensor else ():
        if type(each) is Tensor and torch_private.is_alias_of(result, each):
            return result.clone()
    return result
