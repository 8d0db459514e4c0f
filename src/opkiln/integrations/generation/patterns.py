"""The formulas that can be fused, and how to find them in a recording.

A pattern is a tuple of an operator's name and its first arguments, a list of alternatives, a
number, or a string, which names whatever stands there. `...` matches anything. Calls that only
reshape or cast a tensor are passed over.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from opkiln.integrations.generation.recording import Node

Found = dict[str, Any]

_MEAN_SQUARE = ("mean", ("pow", "x", 2))
_UNIT = (
    "mul",
    "x",
    [("rsqrt", ("add", _MEAN_SQUARE, "eps")), ("pow", ("add", _MEAN_SQUARE, "eps"), -0.5)],
)
RMS_NORM = [
    ("mul", _UNIT, [("add", "weight", "offset"), "weight"]),
    ("rms_norm", "x", ..., "weight", "eps"),
]
LAYER_NORM = [
    ("layer_norm", "x", ..., "weight", "bias", "eps"),
    ("layer_norm", "x", ..., "weight", "bias"),
]

_CUBIC = ("mul", ("add", "x", ("mul", ("pow", "x", 3), 0.044715)), math.sqrt(2 / math.pi))
ACTIVATIONS = {
    "silu": ("silu", "x"),
    "relu": ("relu", "x"),
    "gelu": ("gelu", "x"),
    "gelu_tanh": [
        ("gelu tanh", "x"),
        ("mul", ("mul", "x", 0.5), ("add", ("tanh", _CUBIC), 1)),
    ],
}
PRODUCT = [
    ("linear", "x", "weight", "bias"),
    ("linear", "x", "weight"),
    ("addmm", "bias", "x", "transposed"),
]
COLUMNS = ("slice", "whole", ..., "start")

_TURNED = ("cat", ("list", ("neg", ("slice", "x", ..., "half")), ("slice", "x", ..., 0, "half")))
_ROPE = ("add", ("mul", "x", "cos"), ("mul", _TURNED, "sin"))
ROPE = [_ROPE, ("cat", ("list", _ROPE, "rest"))]

_SCORES = [("mul", ("matmul", "q", "keys"), "scale"), ("matmul", "q", "keys")]
_CAPPED = ("mul", ("tanh", ("div", _SCORES, "softcap")), "softcap")
ATTENTION = [
    ("scaled_dot_product_attention", "q", "keys", "values", "mask"),
    ("matmul", ("softmax", ("add", [_CAPPED, *_SCORES], ("where", "mask"))), "values"),
]

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "clone"}
_VIEWS = {
    "alias",
    "detach",
    "expand",
    "permute",
    "select",
    "slice",
    "squeeze",
    "t",
    "transpose",
    "unsqueeze",
}
_CASTS = (torch.float32, torch.bfloat16, torch.float16)


def is_move(node: Any) -> bool:
    """Tell whether a call gives the elements of its first argument, in the same order."""
    if not isinstance(node, Node):
        return False
    if node.name in _VIEWS:
        return _layout(node) == _layout(node.args[0])
    if node.name == "_to_copy":
        return node.dtype in _CASTS and node.args[0].dtype in _CASTS
    if node.name == "dropout":
        return not (node.args[1] and node.args[2])
    if node.name in ("mul", "div"):
        return _is_number(node.args[1]) and node.args[1] == 1 and not node.kwargs
    return node.name in _RESHAPES and (node.name == "clone" or node.dtype == node.args[0].dtype)


def _layout(value: Any) -> list[tuple[int, int]]:
    strides = value.strides if isinstance(value, Node) else value.stride()
    return [pair for pair in zip(value.shape, strides, strict=True) if pair[0] != 1]


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float))


def spellings(value: Any) -> Iterator[Any]:
    """Yield a value, and then each earlier one from which it was only reshaped or cast."""
    yield value
    while is_move(value):
        yield (value := value.args[0])


def bare(value: Any) -> Any:
    return list(spellings(value))[-1]


def stored(value: Any) -> Any:
    """Return what a value was only reshaped, transposed or repeated from."""
    while is_move(value) or getattr(value, "name", None) in ("expand", "transpose"):
        value = value.args[0]
    return value


def match(pattern: Any, value: Any) -> Found | None:
    """Return what the pattern's names stand for, or None if the value does not have its form."""
    return next(matches(pattern, value, {}), None)


def matches(pattern: Any, value: Any, found: Found) -> Iterator[Found]:
    if isinstance(pattern, list):
        for alternative in pattern:
            yield from matches(alternative, value, found)
    elif isinstance(pattern, str):
        known = found.get(pattern, value)
        if bare(known) is bare(value) or (
            _is_number(known) and _is_number(value) and known == value
        ):
            yield {pattern: value} | found
    elif isinstance(pattern, tuple):
        name, arguments = _call(bare(value))
        if name == pattern[0] and len(arguments) >= len(pattern) - 1:
            yield from _match_each(pattern[1:], arguments, found)
            if name in ("add", "mul"):
                yield from _match_each(pattern[1:], arguments[::-1], found)
    elif pattern is ... or (_is_number(value) and math.isclose(value, pattern, rel_tol=1e-6)):
        yield found


def _call(value: Any) -> tuple[str | None, Any]:
    if isinstance(value, list):
        return ("list" if len(value) == 2 else None), value
    if not isinstance(value, Node) or value.kwargs.keys() & {"alpha", "beta", "rounding_mode"}:
        return None, ()
    return value.name + " tanh" * (value.kwargs.get("approximate") == "tanh"), value.args


def _match_each(patterns: tuple[Any, ...], values: Any, found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for more in matches(patterns[0], values[0], found):
        yield from _match_each(patterns[1:], values[1:], more)
