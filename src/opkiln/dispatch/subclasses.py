"""Tell a tensor whose memory holds its values from one that only PyTorch can interpret."""

import functools
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from opkiln.core import torch_private
from opkiln.core.contract import Operator
from opkiln.core.errors import OpkilnError
from opkiln.core.signature import Arguments

# A tensor with one of these dispatch keys has the type Tensor, and no memory of its own.
_STAND_INS = ("ZeroTensor", "Batched", "FuncTorchBatched", "FuncTorchGradWrapper", "Functionalize")


@functools.cache
def _stand_in_bits() -> int:
    keys = map(torch_private.parse_dispatch_key, _STAND_INS)
    return sum(torch_private.DispatchKeySet(key).raw_repr() for key in keys)


def is_plain(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) is Tensor or type(tensor) is Parameter
    return is_ordinary and not torch_private.dispatch_keys(tensor).raw_repr() & _stand_in_bits()


def has_own_meaning(value: Any) -> bool:
    """Tell whether this is a subclass that redefines PyTorch's functions.

    Its memory may hold anything: packed weights, or nothing at all.
    """
    kind = type(value)
    if kind is Tensor or kind is Parameter or not isinstance(value, Tensor):
        return False
    for each in kind.__mro__:
        if "__torch_function__" in each.__dict__:
            own = each.__dict__["__torch_function__"]
            return each is not Tensor and own is not torch_private.disabled_torch_function
    return False


def refuse_to_read(op: Operator, tensors: Arguments) -> None:
    for position, tensor in enumerate(tensors):
        if has_own_meaning(tensor):
            raise OpkilnError(
                f"{op.base}: {op.signature.tensor_name(position)} is a {type(tensor).__name__}, "
                "which redefines PyTorch's functions, so no kernel may read its memory. If that "
                "does hold its values, pass x.as_subclass(torch.Tensor)"
            )
