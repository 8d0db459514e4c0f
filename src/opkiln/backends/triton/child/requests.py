"""Read the JSON that `TritonSteps.launch` wrote."""

import functools
import importlib.util
import operator
import sys
from collections import namedtuple
from collections.abc import Callable
from typing import Any

import triton.language as tl

Node = dict[str, Any]
Position = tuple[int, ...]


@functools.cache
def _module(file: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"kernels_{len(sys.modules)}", file)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def kernel_of(request: Node) -> Any:
    file, name = request["kernel"]
    kernel, given = getattr(_module(file), name), request["parameters"]["names"]
    if kernel.arg_names != given:
        raise RuntimeError(f"{name} takes {kernel.arg_names}, and its plan gives {given}")
    return kernel


def is_constant(leaf: Node) -> bool:
    return "type" not in leaf


def constant_of(leaf: Node) -> Any:
    if "function" in leaf:
        file, name = leaf["function"]
        return operator.attrgetter(name)(_module(file))
    return tl.str_to_ty(leaf["dtype"], None) if "dtype" in leaf else leaf["value"]


def rebuilt(node: Node, leaf: Callable[[Node, Position], Any], at: Position = ()) -> Any:
    """Rebuild the tuples and named tuples of `node`, applying `leaf` to their items in order."""
    if "items" not in node:
        return leaf(node, at)
    items = [rebuilt(item, leaf, (*at, i)) for i, item in enumerate(node["items"])]
    return _record(tuple(node["names"]))(*items) if "names" in node else tuple(items)


@functools.cache
def _record(names: tuple[str, ...]) -> Any:
    return namedtuple("Record", names)
