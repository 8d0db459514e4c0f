"""Let the products that read one float32 tensor under autocast share one 16-bit copy of it.

Autocast casts a layer's input anew for each of Q, K and V, and casts each gradient back.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln.core import torch_private
from opkiln.ops.common.takeover import GPU_BOUND


class _Copy(NamedTuple):
    narrow: Tensor
    version: int  # of the original
    is_sibling: bool  # It came from the same kernel as the original, and is not derived from it.
    original: Callable[[], Tensor | None]


# This maps a tensor's id to its copy, for as long as the tensor lives.
_copies: dict[int, _Copy] = {}


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype that autocast lowers to on the device of x, or None if it is off."""
    device = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    return (
        torch.get_autocast_dtype(device) if device and torch.is_autocast_enabled(device) else None
    )


def remember(x: Tensor, narrow: Tensor, is_sibling: bool) -> None:
    key = id(x)
    original = weakref.ref(x, lambda _: _copies.pop(key, None))
    _copies[key] = _Copy(narrow, torch_private.version(x), is_sibling, original)


def lowered(x: Any) -> Any:
    """Return what a product should be given in place of x: its shared copy, or x itself."""
    if type(x) is not Tensor or x.dtype is not torch.float32 or x.numel() < GPU_BOUND:
        return x
    if (dtype := autocast_dtype(x)) is None:
        return x
    records = x.requires_grad and torch.is_grad_enabled()
    whole = x if id(x) in _copies else torch_private.base(x)
    known = _copies.get(id(whole))
    is_known = (
        known is not None
        and known.version == torch_private.version(x)
        and (known.narrow.dtype, known.narrow.requires_grad) == (dtype, records)
        and (whole is x or (known.is_sibling and _is_reshaped(x, whole)))
    )
    if known and is_known:
        narrow = known.narrow if whole is x else known.narrow.view(x.shape)
        if not (known.is_sibling and records):
            return narrow
        narrow = _shortcut(x, narrow, (x,) if whole is x else (x, whole))
    elif x.is_leaf or not records:
        return x  # A leaf may outlive the step, and be refilled without a change of version.
    else:
        narrow = x.to(dtype=dtype)
    remember(x, narrow, is_sibling=False)
    return narrow


def _is_reshaped(x: Tensor, whole: Tensor) -> bool:
    return x.numel() == whole.numel() and x.is_contiguous() and whole.is_contiguous()


class _Shortcut(torch.autograd.Function):
    """Gives a norm's 16-bit result in place of a cast of its float32 one.

    The gradient goes back in 16 bits too, past the float32 result. But if somebody still holds that
    result, or has put a hook on it, they may want its gradient, and it then takes the usual way.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, narrow: Tensor, passed: tuple[Tensor, ...]) -> Tensor:
        ctx.passed = [(weakref.ref(each), _hooks_of(each)) for each in passed]
        return narrow.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        is_watched = any(alive() is not None or hooks for alive, hooks in ctx.passed)
        return (grad, None, None) if is_watched else (None, grad, None)


# This skips what `Function.apply` does for torch.func, under which `accelerate` takes nothing.
_shortcut = super(torch.autograd.Function, _Shortcut).apply


def _hooks_of(x: Tensor) -> dict[int, Any]:
    """Return the dictionary that will hold the tensor's hooks. It is made with the first one."""
    x.register_hook(lambda grad: None).remove()
    return torch_private.tensor_hooks(x)
