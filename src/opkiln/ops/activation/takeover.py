"""When `silu`, `sigmoid` and `gelu` replace PyTorch's. Alone on a GPU, those are at the limit."""

from typing import Any

import torch.nn.functional as F

from opkiln.core.tensors import TensorInfo
from opkiln.ops.activation import gelu, sigmoid, silu
from opkiln.ops.common.takeover import (
    NO_FASTER,
    Formula,
    Request,
    Situation,
    Takeover,
    function_and_method,
    power,
)

_LEAST, _LEAST_IN_TRAINING = 2**17, 2**19
_FORMS = ("none", "tanh")


def _by_size(at: Situation, x: TensorInfo) -> str | None:
    if not at.on_cpu and at.steps == 1:
        return NO_FASTER
    return at.by_size(x, _LEAST_IN_TRAINING if at.trains else _LEAST)


def _silu(input: Any, inplace: bool = False) -> Request:
    return Request((input,), (inplace,))


def _gelu(input: Any, approximate: str = "none") -> Request:
    return Request((input,), (approximate,))


_ON_CPU = f"from {power(_LEAST)}; in training, from {power(_LEAST_IN_TRAINING)}"
TAKEOVERS = [
    Takeover(
        "silu",
        lambda x, inplace: silu(x),
        lambda at, x, inplace: "it is in place" if inplace else _by_size(at, x),
        ("`silu`", _ON_CPU, "only if it is spelled out"),
        {F.silu: _silu},
        Formula(F.silu, options=lambda numbers: [(False,)]),
        saves=(0,),
    ),
    Takeover(
        "sigmoid",
        sigmoid,
        lambda at, x: NO_FASTER if at.trains else _by_size(at, x),
        ("`sigmoid`", f"from {power(_LEAST)}, and not in training", "never"),
        function_and_method("sigmoid", lambda input: Request((input,))),
    ),
    Takeover(
        "gelu",
        gelu,
        lambda at, x, form: _by_size(at, x) if form in _FORMS else "it names no form of GELU",
        ("`gelu`, in both forms", _ON_CPU, "only if it is spelled out"),
        {F.gelu: _gelu},
        Formula(
            lambda x, form: F.gelu(x, approximate=form),
            options=lambda numbers: [(form,) for form in _FORMS],
        ),
        saves=(0,),
    ),
]
