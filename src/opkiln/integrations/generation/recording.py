"""Record the ATen calls of a function, and run them again without the Python that made them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from opkiln.core import torch_private
from opkiln.core.errors import OpkilnError

# These composite operators are recorded whole. Others are taken apart, so that one computation has
# few spellings, and so that none hides a read on the host.
_WHOLE = {
    *("linear", "matmul", "scaled_dot_product_attention"),
    *("layer_norm", "rms_norm", "softmax", "dropout"),
}


class Uncovered(Exception):
    """The call must stay with transformers. The message is the reason."""


@contextlib.contextmanager
def as_reason(reason: str) -> Iterator[None]:
    """Turn a failure of the model's or of PyTorch's into a reason."""
    try:
        yield
    except (OpkilnError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Uncovered(f"{reason}: {error}".splitlines()[0]) from error


@dataclass(eq=False)
class Node:
    """A call. Among its arguments are earlier nodes, and tensors from outside, such as weights."""

    name: str
    function: Callable[..., Any] = field(repr=False)
    args: tuple[Any, ...] = field(repr=False)
    kwargs: dict[str, Any] = field(default_factory=dict, repr=False)
    has_effect: bool = False
    # These describe the result, if it is a tensor.
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dtype: torch.dtype | None = None

    def inputs(self, kind: type = object) -> list[Any]:
        return [each for each in _leaves((self.args, self.kwargs)) if isinstance(each, kind)]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(each, kind, change) for key, each in value.items()}
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))([_mapped(each, kind, change) for each in value])
    return change(value) if isinstance(value, kind) else value


class Watching(torch_private.TorchDispatchMode):  # type: ignore[misc, name-defined]
    """An accelerated module runs its plain code under any mode, so this one need do nothing."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **kwargs or {})


class _Recorder(torch_private.TorchDispatchMode):  # type: ignore[misc, name-defined]
    def __init__(self, writable: Iterable[Tensor]) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._writable = {each.data_ptr() for each in writable}
        # A tensor from outside stands for itself until it is written, and then for that write.
        self._outside: dict[int, tuple[Tensor, Tensor | Node]] = {}
        self._read_only: set[int] = set()

    def value_of(self, tensor: Tensor) -> Tensor | Node:
        if node := vars(tensor).get("_opkiln_node"):
            return node
        self._read_only |= {tensor.untyped_storage().data_ptr()} - self._writable
        return self._outside.setdefault(id(tensor), (tensor, tensor))[1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.name().removeprefix("aten::").partition(".")[0]
        if name not in _WHOLE:
            with self:
                if (result := _taken_apart(name, op, args, kwargs)) is not NotImplemented:
                    return result
        node = Node(name, op, *_mapped((args, kwargs), Tensor, self.value_of))
        written = args[0] if name.endswith("_") else kwargs.get("out")
        for tensor in _leaves(written):
            if tensor is not None and tensor.untyped_storage().data_ptr() in self._read_only:
                raise Uncovered(f"the model writes to its own tensors, by {name}")
        result = op(*args, **kwargs)
        if _needs_the_host(name, op, list(_leaves(args)), list(_leaves(result))):
            raise Uncovered(f"the model's forward waits for the device, in {name}")
        node.has_effect = written is not None or result is None or op.namespace != "aten"
        self._add(node, result)
        return result

    def _add(self, node: Node, result: Any) -> None:
        self.nodes.append(node)
        if isinstance(result, (tuple, list)):
            for at, each in enumerate(result):
                self._add(Node("getitem", getitem, (node, at)), each)
        elif result is not None:
            node.shape, node.strides, node.dtype = result.shape, result.stride(), result.dtype
            if id(result) in self._outside:
                self._outside[id(result)] = result, node
            else:
                result._opkiln_node = node


def _taken_apart(name: str, op: Any, args: Any, kwargs: Any) -> Any:
    """Return the result of simpler calls that do the same, or NotImplemented."""
    if name == "lift_fresh":  # This is `torch.tensor(...)`, which gives a new tensor each time.
        return args[0].clone()
    if name in ("split", "split_with_sizes"):
        x, sizes, dim = args[0], args[1], args[2] if len(args) > 2 else 0
        if isinstance(sizes, int):
            sizes = [min(sizes, x.shape[dim] - at) for at in range(0, x.shape[dim], sizes)]
        return list(map(partial(x.narrow, dim), accumulate(sizes, initial=0), sizes))
    return op.decompose(*args, **kwargs)


def _needs_the_host(name: str, op: Any, inputs: list[Any], results: list[Any]) -> bool:
    """Tell whether a call reads values on the host, sizes its result by them, or uploads them."""
    if not all(each is None or isinstance(each, Tensor) for each in results):
        return True
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    if name in ("index", "index_put", "index_put_"):
        is_masked = any(each.dtype == torch.bool for each in tensors[1:])
        return is_masked or len({each.device for each in tensors}) > 1
    if name in ("_to_copy", "copy_"):
        return tensors[-1].device != results[0].device
    return torch.Tag.dynamic_output_shape in op.tags


def record(function: Callable[[], Tensor], writable: Iterable[Tensor]) -> list[Node]:
    """Return the calls that the function makes. The last one gives its result.

    Of the tensors that exist already, it may write only to those that are `writable`. This needs
    inference mode, since otherwise autograd takes every composite operator apart first.
    """
    with _Recorder(writable) as recorder:
        result = function()
    last = Node("result", lambda x: x, (recorder.value_of(result),), has_effect=True)
    return pruned([*recorder.nodes, last])


def pruned(nodes: Sequence[Node]) -> list[Node]:
    """Drop the calls that have no effect, and whose results nothing uses."""
    used: set[Node] = set()
    for node in reversed(nodes):
        if node.has_effect or node in used:
            used.update((node, *node.inputs(Node)))
    return [node for node in nodes if node in used]


def run(nodes: Sequence[Node]) -> Any:
    """Make the calls, and return the last result. Each other is freed after its last use."""
    inputs = [set(node.inputs(Node)) for node in nodes]
    last_use = {each: at for at, some in enumerate(inputs) for each in some}
    results: dict[Node, Any] = {}
    for at, node in enumerate(nodes):
        args, kwargs = _mapped((node.args, node.kwargs), Node, results.__getitem__)
        results[node] = node.function(*args, **kwargs)
        for each in inputs[at]:
            if last_use[each] == at:
                del results[each]
    return results[nodes[-1]]
