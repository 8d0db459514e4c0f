"""Translate calls of PyTorch's functions into calls of ours.

Each translation has the parameters of PyTorch's function, under the same names.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.integrations import wins
from opkiln.ops.activation import sigmoid, silu
from opkiln.ops.attention import attention
from opkiln.ops.cumsum import cumsum
from opkiln.ops.matmul import linear, matmul
from opkiln.ops.max_pool2d import max_pool2d
from opkiln.ops.rms_norm import rms_norm
from opkiln.ops.softmax import softmax


class Translated(NamedTuple):
    function: Callable[..., Any]  # the public function of one of our operators
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] = {}
    obstacle: str | None = None  # what the call asks for that our function lacks

    @property
    def op(self) -> str:
        return self.function.__name__


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Translated:
    return Translated(linear, (input, weight, bias))


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Translated:
    return Translated(linear, (mat1, mat2.mT, input), {}, "no matrix" if mat1.dim() != 2 else None)


def _matmul(input: Tensor, other: Tensor) -> Translated:
    return Translated(matmul, (input, other))


def _mm(input: Tensor, mat2: Tensor) -> Translated:
    return Translated(matmul, (input, mat2), {}, "no matrix" if input.dim() != 2 else None)


def _along(function: Callable[..., Tensor]) -> Callable[..., Translated]:
    def translate(
        input: Tensor, dim: int, dtype: torch.dtype | None = None, *, _stacklevel: int = 0
    ) -> Translated:
        casts = dtype not in (None, input.dtype)
        return Translated(
            function, (input, dim), {}, "it casts to another dtype" if casts else None
        )

    return translate


def _silu(input: Tensor, inplace: bool = False) -> Translated:
    return Translated(silu, (input,), {}, "it is in place" if inplace else None)


def _sigmoid(input: Tensor) -> Translated:
    return Translated(sigmoid, (input,))


def _rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Translated:
    obstacle: str | None
    if weight is None or tuple(normalized_shape) != weight.shape or weight.dim() != 1:
        obstacle = "it needs a weight, along the last dimension alone"
    elif eps is None and input.dtype != torch.float32:
        obstacle = "the default eps is known only for float32"
    else:
        obstacle = wins.against_pytorchs_rms_norm(input, weight)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return Translated(rms_norm, (input, weight, eps), {}, obstacle)


def _max_pool2d(input: Tensor, kernel_size: Any, *rest: Any, **named: Any) -> Translated:
    return Translated(max_pool2d, (input, kernel_size, *rest), named)


def _max_pool2d_with_indices(*arguments: Any, **named: Any) -> Translated:
    return _max_pool2d(*arguments, **{**named, "return_indices": True})


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **named: Any,
) -> Translated:
    obstacle = "it has dropout" if dropout_p else None
    tensors = (query, key, value, attn_mask)
    return Translated(attention, tensors, {"is_causal": is_causal, **named}, obstacle)


_METHODS_TOO: dict[str, Callable[..., Translated]] = {
    "addmm": _addmm,
    "cumsum": _along(cumsum),
    "matmul": _matmul,
    "mm": _mm,
    "sigmoid": _sigmoid,
    "softmax": _along(softmax),
}
# A call with arguments that its translation lacks, such as out=, stays with PyTorch.
TRANSLATIONS: dict[Any, Callable[..., Translated]] = {
    F.linear: _linear,
    F.max_pool2d: _max_pool2d,
    torch.max_pool2d: _max_pool2d,
    F.max_pool2d_with_indices: _max_pool2d_with_indices,
    F.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    F.scaled_dot_product_attention: _attention,
    F.silu: _silu,
    F.softmax: _along(softmax),
    Tensor.__matmul__: _matmul,
    **{getattr(of, name): each for of in (torch, Tensor) for name, each in _METHODS_TOO.items()},
}
