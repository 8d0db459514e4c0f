"""When `linear` and `matmul` replace PyTorch's."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.core.tensors import TensorInfo
from opkiln.ops.common.takeover import (
    GPU_BOUND,
    NO_FASTER,
    TOO_SMALL,
    UNMEASURED,
    Request,
    Situation,
    Takeover,
    function_and_method,
    power,
)
from opkiln.ops.matmul import LINEAR, matmul
from opkiln.ops.mixed_linear import mixed_linear

_VECTOR = 8  # cuBLAS reaches the tensor cores' speed only with rows of whole 16-byte vectors.
_FEWEST_ROWS_ON_CPU, _LEAST_WORK_ON_CPU = 16, 2**24
_SHORTEST_SIDE, _LEAST_WORK = 512, 2**31


def _why_not(at: Situation, *given: Any) -> str | None:
    x, weight, bias = map(at.lowered, given)
    LINEAR.infer(x, weight, bias, None)
    if bias is not None and bias.shape != weight.shape[:1]:
        return "its bias is broadcast"
    rows, (columns, depth) = math.prod(x.shape[:-1]), weight.shape
    work = rows * columns * depth
    if at.on_cpu:
        if x.dtype != torch.bfloat16 or not at.multiplies_well:
            return NO_FASTER
        return TOO_SMALL if rows < _FEWEST_ROWS_ON_CPU or work < _LEAST_WORK_ON_CPU else None
    if not at.multiplies_well:
        return UNMEASURED
    if min(rows, columns, depth) < _SHORTEST_SIDE or work < _LEAST_WORK:
        return TOO_SMALL
    if x.dtype == torch.float32:
        return NO_FASTER if at.allows_tf32 else None
    is_ragged = columns % _VECTOR or depth % _VECTOR
    if at.is_compiled:  # Inductor fuses the sum for the bias's gradient, but may not pad the rows.
        return None if is_ragged and not at.needs_grad[2] else NO_FASTER
    if is_ragged:
        return None
    # The products are level. Ours gains on the sum for the bias's gradient, and on the host.
    return None if at.needs_grad[2] and x.numel >= GPU_BOUND else NO_FASTER


def _why_not_matmul(at: Situation, a: TensorInfo, b: TensorInfo, bias: Any = None) -> str | None:
    if b.rank != 2:
        return "only a product with one matrix has been measured"
    weight = replace(b, shape=b.shape[::-1], strides=b.strides[::-1])
    reason = _why_not(at._replace(needs_grad=(*at.needs_grad, False)), a, weight, bias)
    if not reason and bias is None and at.needs_grad[0] != at.needs_grad[1] and not at.is_compiled:
        return "ours would save a factor that PyTorch does not need"
    return reason


def _why_not_of_matrices(at: Situation, a: TensorInfo, *rest: Any) -> str | None:
    return _why_not_matmul(at, a, *rest) if a.rank == 2 else "its first factor is no matrix"


def _linear(input: Any, weight: Any, bias: Any = None) -> Request:
    return Request((input, weight, bias))


def _matmul(input: Any, other: Any) -> Request:
    return Request((input, other))


_ROW = (
    "`linear`, `addmm`, and `matmul` whose second operand is 2-D",
    f"on AVX2 only: bfloat16, from {_FEWEST_ROWS_ON_CPU} rows and {power(_LEAST_WORK_ON_CPU)} "
    "multiplications",
    f"on Hopper only: from {power(_LEAST_WORK)} multiplications, with M, N and K all "
    f"{_SHORTEST_SIDE} or more; float32 with TF32 off; 16 bits if N or K is no multiple of "
    f"{_VECTOR}, or from {power(GPU_BOUND)} if a bias is trained",
)
_PRODUCT: dict[str, Any] = {"casts_input": True, "helps_inductor": True}
_MATMUL = {Tensor.__matmul__: _matmul, **function_and_method("matmul", _matmul)}
_MM = function_and_method("mm", lambda input, mat2: Request((input, mat2)))
_ADDMM = function_and_method("addmm", lambda input, mat1, mat2: Request((mat1, mat2, input)))
TAKEOVERS = [
    Takeover(
        "linear",
        partial(mixed_linear, is_transposed=False),
        _why_not,
        _ROW,
        {F.linear: _linear},
        **_PRODUCT,
    ),
    Takeover(
        "linear",
        partial(mixed_linear, is_transposed=True),
        _why_not_of_matrices,
        calls=_ADDMM,
        **_PRODUCT,
    ),
    Takeover("matmul", matmul, _why_not_matmul, calls=_MATMUL, **_PRODUCT),
    Takeover("matmul", matmul, _why_not_of_matrices, calls=_MM, **_PRODUCT),
]
