"""Find the parts of a recorded step that one of our kernels can do in one launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln.core.tensors import ALIGNMENT, TensorInfo
from opkiln.integrations.generation import patterns
from opkiln.integrations.generation.patterns import bare, match, matches, spellings, stored
from opkiln.integrations.generation.recording import Node
from opkiln.ops import decoding
from opkiln.ops.decoding import Layer, Norm


@dataclass(eq=False)
class Fusion:
    call: Node  # It returns a tensor for each root.
    roots: list[Node]  # These are the calls that it stands for, in their recorded order.
    writes: list[Node] = field(default_factory=list)  # These are the writes that it takes over.


class _Product(NamedTuple):
    """The arguments of `decoding.project`, with nodes in place of the activations."""

    x: Any
    norm: Norm
    layers: tuple[Layer, ...]
    activation: str | None = None
    is_gated: bool = False
    residual: Any = None

    def shares_input(self, other: "_Product") -> bool:
        pairs = zip((self.x, *self.norm), (other.x, *other.norm), strict=True)
        return all(a is b or (isinstance(a, float) and a == b) for a, b in pairs)

    def fusion(self, roots: list[Node]) -> Fusion:
        return Fusion(Node("project", _project, tuple(self)), roots)


def find(nodes: Sequence[Node], dtype: torch.dtype, length: Tensor) -> list[Fusion]:
    """Work back from the result, so that the largest formula that ends in each call is taken."""
    fusions, used = [], set()
    plain: list[tuple[_Product, list[Node]]] = []
    taken_over: set[Node] = set()
    for node in reversed(nodes):
        if node not in used and (not node.has_effect or node in taken_over):
            continue
        fusion = None
        if _can_be_root(node, dtype):
            if product := _product(node):
                fusion = product.fusion([node])
                if product[3:] == (None, False, None):
                    _join(plain, product, node)
                else:
                    fusions.append(fusion)
            elif fusion := _attention(node, length) or _lone_norm(node):
                fusions.append(fusion)
                taken_over.update(fusion.writes)
        used.update((fusion.call if fusion else node).inputs(Node))
    return fusions + [product.fusion(roots) for product, roots in plain]


def _can_be_root(node: Node, dtype: torch.dtype) -> bool:
    """A kernel's result is contiguous and in the model's dtype. It may take in a last cast."""
    is_cast = node.name == "_to_copy" and node.args[0].dtype != node.dtype
    if node.dtype != dtype or (patterns.is_move(node) and not is_cast):
        return False
    return TensorInfo(node.shape, node.strides, dtype).has_layout("contiguous")


def _join(groups: list[tuple[_Product, list[Node]]], product: _Product, root: Node) -> None:
    """Put a product in the last group if they share their input, as Q, K and V do."""
    later, roots = groups[-1] if groups else (product, [])
    if 0 < len(roots) < decoding.MOST_LAYERS and product.shares_input(later):
        groups[-1] = product._replace(layers=product.layers + later.layers), [root, *roots]
    else:
        groups.append((product, [root]))


def _in(dtype: torch.dtype | None, value: Any) -> Any:
    """Return the earliest spelling of a value that has this dtype, or None."""
    fitting = [each for each in spellings(value) if getattr(each, "dtype", None) == dtype]
    return fitting[-1] if fitting else None


def _size(value: Any) -> int:
    return math.prod(value.shape)


def _are_like(node: Node, found: patterns.Found) -> bool:
    """Tell whether an operator's operands need no broadcasting and no promotion."""
    kinds = ((getattr(x, "shape", None), getattr(x, "dtype", None)) for x in found.values())
    return all(kind == (node.shape, node.dtype) for kind in kinds)


def _is_vector(value: Any, size: int, dtype: torch.dtype | None) -> bool:
    """Tell whether a value is a tensor from outside, as a bias or a norm's weight is."""
    if not isinstance(value, Tensor) or value.data_ptr() % ALIGNMENT:
        return False
    return (value.shape, value.stride(), value.dtype) == ((size,), (1,), dtype)


def _normalized(value: Any, size: int, dtype: Any, may_center: bool) -> tuple[Any, Norm]:
    """Return the input and the norm that gave this value, or else the value and no norm."""
    for pattern in (patterns.RMS_NORM, patterns.LAYER_NORM)[: 1 + may_center]:
        for found in matches(pattern, value, {}):
            x, weight, bias = _in(dtype, found["x"]), bare(found["weight"]), found.get("bias")
            numbers = found.get("eps", 1e-5), found.get("offset", 0.0)
            if (
                x is not None
                and _size(x) == _size(value)
                and _is_vector(weight, size, dtype)
                and (bias is None or _is_vector(bias, size, dtype))
                and all(isinstance(each, (int, float)) for each in numbers)
            ):
                eps, offset = map(float, numbers)
                return x, Norm(weight, bias, eps, offset, pattern is patterns.LAYER_NORM)
    return _in(dtype, value), Norm()


def _linear(value: Any, dtype: Any) -> _Product | None:
    """Match a linear layer, or some of its output columns, with any norm before it."""
    part = match(patterns.COLUMNS, value)
    if not (found := match(patterns.PRODUCT, part["whole"] if part else value)):
        return None
    weight, bias = found.get("weight", found.get("transposed")), found.get("bias")
    if not (isinstance(weight, Tensor) and weight.dim() == 2 and weight.dtype == dtype):
        return None
    weight = weight.T if "transposed" in found else weight
    rows = _size(found["x"]) // weight.shape[1]
    if not decoding.can_project(rows, weight):
        return None
    if bias is not None and not _is_vector(bias, len(weight), dtype):
        return None
    if part:
        columns = slice(part["start"], (part["start"] or 0) + _size(value) // rows)
        weight, bias = weight[columns], None if bias is None else bias[columns]
    if rows * len(weight) != _size(value):
        return None
    return _Product(*_normalized(found["x"], weight.shape[1], dtype, True), (Layer(weight, bias),))


def _activated(value: Any, dtype: Any) -> _Product | None:
    for name, pattern in patterns.ACTIVATIONS.items():
        if (found := match(pattern, value)) and (product := _linear(found["x"], dtype)):
            return product._replace(activation=name)
    return None


def _product(node: Node) -> _Product | None:
    """Match a linear layer with what follows it: a gate, a residual or an activation."""
    for found in matches([("mul", "a", "up"), ("add", "residual", "a")], node, {}):
        if not _are_like(node, found):
            continue
        if "up" in found:
            gate, up = _activated(found["a"], node.dtype), _linear(found["up"], node.dtype)
            if gate and up and gate.shares_input(up):
                return gate._replace(layers=gate.layers + up.layers, is_gated=True)
        elif product := _linear(found["a"], node.dtype):
            return product._replace(residual=found["residual"])
    # A slice stays a view of the whole product, so that one launch gives Q, K and V.
    is_slice = match(patterns.COLUMNS, node)
    return _activated(node, node.dtype) or (None if is_slice else _linear(node, node.dtype))


def _project(x: Tensor, norm: Norm, layers: tuple[Layer, ...], *rest: Any) -> list[Tensor]:
    return decoding.project(x.reshape(-1, layers[0].weight.shape[1]), norm, layers, *rest)


def _lone_norm(node: Node) -> Fusion | None:
    """Match a norm that no product takes in, with any residual that is added to it."""
    for found in matches([("add", "residual", "a"), "a"], node, {}):
        if _are_like(node, found):
            x, norm = _normalized(found["a"], (1, *node.shape)[-1], node.dtype, True)
            if norm.weight is not None and decoding.has_whole_vectors(norm.weight):
                return Fusion(
                    Node("normalize", _normalize, (x, norm, found.get("residual"))), [node]
                )
    return None


def _normalize(x: Tensor, norm: Any, residual: Tensor | None) -> list[Tensor]:
    return [decoding.normalize(x.reshape(-1, len(norm.weight)), norm, residual)]


def _turned(value: Any, size: int, dtype: Any) -> tuple[Any, tuple[Any, Any] | None]:
    """Return the input and the tables of the rotary embedding that gave this value, if one did."""
    for found in matches(patterns.ROPE, value, {}):
        x, tables = found["x"], (found["cos"], found["sin"])
        if not all(getattr(each, "dtype", None) == dtype for each in (x, *tables)):
            continue
        width = x.shape[-1]
        if width < size:  # The other columns must pass through.
            first, rest = match(patterns.COLUMNS, x), match(patterns.COLUMNS, found.get("rest"))
            if not (first and rest and bare(first["whole"]) is bare(rest["whole"])):
                continue
            x = first["whole"] if (first["start"], rest["start"]) == (0, width) else None
        is_shared = all(each.shape[1:] == (1, 1, width) for each in tables)
        if x and is_shared and 2 * found["half"] == width and _size(x) == _size(value):
            return x, tuple(_in(dtype, each) for each in tables)
    return value, None


def _attention(node: Node, length: Tensor) -> Fusion | None:
    """Match attention over a cache, from the norms of the new token's heads on."""
    if not (found := match(patterns.ATTENTION, node)):
        return None
    writes, mask = [stored(found[name]) for name in ("keys", "values")], stored(found["mask"])
    appends = [match(("index_copy_", "cache", 2, "at", "new"), each) for each in writes]
    if not all(
        each and each["at"] is length and isinstance(each["cache"], Tensor) for each in appends
    ):
        return None
    cache, (k, v) = (tuple(each[name] for each in appends if each) for name in ("cache", "new"))
    sequences, _, capacity, size = cache[0].shape
    scale, softcap, call = found.get("scale", 1.0), found.get("softcap", 0.0), bare(node)
    if call.name == "scaled_dot_product_attention":
        if any(call.args[4:]):  # These are dropout and the causal flag.
            return None
        scale = call.kwargs.get("scale", size**-0.5)
    if not (
        decoding.can_attend(*cache)
        and cache[0].dtype == node.dtype
        and getattr(mask, "dtype", None) == torch.bool
        and _size(mask) in (capacity, sequences * capacity)
        and all(isinstance(each, (int, float)) for each in (scale, softcap))
    ):
        return None
    (turned_q, tables), (turned_k, of_k) = (_turned(x, size, node.dtype) for x in (found["q"], k))
    is_turned = tables and of_k and all(a is b for a, b in zip(tables, of_k, strict=True))
    q, k = (turned_q, turned_k) if is_turned else (found["q"], k)
    (q, q_norm), (k, k_norm) = (_normalized(x, size, node.dtype, False) for x in (q, k))
    tickets = length.new_zeros(_size(node) // size, dtype=torch.int32)
    tensors = (q, k, _in(node.dtype, v)), (q_norm, k_norm), tables if is_turned else None, cache
    arguments = (*tensors, length, mask, tickets, scale, softcap)
    return Fusion(Node("attend", _attend, arguments), [node], writes)


def _attend(
    new: Any, norms: Any, tables: Any, cache: Any, length: Tensor, mask: Tensor, *rest: Any
) -> list[Tensor]:
    sequences, _, capacity, size = cache[0].shape
    new = tuple(each.reshape(sequences, -1, size) for each in new)
    tables = tables and tuple(each.reshape(-1, each.shape[-1]) for each in tables)
    return [decoding.attend(new, norms, tables, cache, length, mask.reshape(-1, capacity), *rest)]
