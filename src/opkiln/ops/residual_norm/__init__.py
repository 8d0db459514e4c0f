"""residual_norm: a transformer's dropout, residual sum, norm and autocast's cast, in one kernel.

It is private to `accelerate`, and has CUDA kernels only. With s = x + dropout(branch) and
y = norm(s), the gradients are dx = ds + the norm's gradient of (dy + dy_narrow), and
dbranch = dropout(dx) with the same mask.

A schema cannot have optional results, so a result that a call does not want has no elements.
"""

from typing import Any

import torch
from torch import Tensor

from opkiln.core.contract import Backward, Gradient, Operator
from opkiln.core.dtypes import dtype_name, widened
from opkiln.core.errors import OpkilnError
from opkiln.core.tensors import TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import UNWANTED, check_given, infer_norm, real_number
from opkiln.ops.common.double_backward import by_autograd
from opkiln.ops.common.dropout import check_dropout, draw_seed
from opkiln.ops.common.gradients import is_for_training
from opkiln.ops.layer_norm import grad_formula as layer_norm_grad
from opkiln.ops.layer_norm import infer_stats
from opkiln.ops.rms_norm import grad_formula as rms_norm_grad

_Info = TensorInfo | None
_NARROW = (torch.bfloat16, torch.float16)


def residual_norm(
    x: Tensor,
    branch: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    centered: bool,
    dropout_p: float = 0.0,
    keeps_sum: bool = True,
    narrow: torch.dtype | None = None,
    saves_copy: bool = False,
    backend: str | None = None,
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    """Return s = x + dropout(branch), y = its layer_norm or rms_norm, and y rounded to `narrow`.

    With no branch, s is a view of x, whose gradient the backward kernel adds to that of the norm.
    The backward pass reads s, so nothing may overwrite it. Without `keeps_sum`, s is None, and
    `saves_copy` then lets the caller overwrite x even if there is no branch.
    """
    if type(dropout_p) is not float:
        dropout_p = real_number("residual_norm", "dropout_p", dropout_p)
    if saves_copy and keeps_sum:
        raise OpkilnError("residual_norm: saves_copy needs keeps_sum=False")
    if branch is None:
        dropout_p = 0.0
    seed = draw_seed(x.device) if dropout_p and isinstance(x, Tensor) else None
    tensors = (x, branch, weight, bias, seed)
    if keeps_sum:
        writes_sum = branch is not None
    else:
        writes_sum = (branch is not None or saves_copy) and is_for_training(tensors, None)
    op, options = WITH_SUM if writes_sum else RESIDUAL_NORM, (centered, dropout_p, narrow)
    y, y_narrow, _, *s = call(op, tensors, (eps,), options, backend, None)
    if not writes_sum and not (s and x.requires_grad):
        s = [x]
    return s[0] if keeps_sum else None, y, y_narrow if narrow else None


def _check_beside(name: str, dtype: torch.dtype, x: TensorInfo) -> None:
    if dtype not in _NARROW or x.dtype != torch.float32:
        raise OpkilnError(
            f"{name} is {dtype_name(dtype)} and x is {dtype_name(x.dtype)}; "
            "only a 16-bit type can stand beside x, and only if x is float32"
        )


def _infer(
    x: TensorInfo,
    branch: _Info,
    weight: _Info,
    bias: _Info,
    seed: _Info,
    eps: complex,
    centered: bool,
    dropout_p: float,
    narrow: torch.dtype | None,
) -> list[TensorInfo]:
    y = infer_norm(x, weight, bias, eps)
    check_dropout(dropout_p, seed)
    if branch and branch.shape != x.shape:
        raise OpkilnError(f"x and branch must have one shape, got {x.shape} and {branch.shape}")
    if branch and branch.dtype != x.dtype:
        _check_beside("branch", branch.dtype, x)
    if narrow:
        _check_beside("narrow", narrow, x)
    stats = infer_stats(x) if centered else UNWANTED
    return [y, dense(x.shape, narrow) if narrow else UNWANTED, stats]


def _infer_grad(
    s: TensorInfo,
    weight: _Info,
    stats: _Info,
    seed: _Info,
    dy: _Info,
    dy_narrow: _Info,
    ds: _Info,
    eps: complex,
    dropout_p: float,
    of_branch: torch.dtype | None,
    *of_parameters: torch.dtype | None,
) -> list[TensorInfo]:
    """The last options are the dtypes of the gradients that are wanted."""
    dx = infer_norm(s, weight, None, eps)
    check_dropout(dropout_p, seed)
    if stats:
        check_given("stats", stats, infer_stats(s))
    for name, grad in (("dy", dy), ("dy_narrow", dy_narrow), ("ds", ds)):
        if grad:
            check_given(name, grad, dense(s.shape, grad.dtype if grad is dy_narrow else s.dtype))
    of_columns = [dense(s.shape[-1:], dtype) if dtype else UNWANTED for dtype in of_parameters]
    return [dx, dense(s.shape, of_branch) if of_branch else UNWANTED, *of_columns]


def _gradient(b: Backward) -> list[Tensor | None]:
    (s, weight, stats, seed), (eps, centered, dropout_p, narrow) = b.saved, b.attributes
    dy, dy_narrow, _, ds = b.grads
    tensors = (s, weight, stats if centered else None, seed, dy, dy_narrow if narrow else None, ds)
    _, of_branch, *of_parameters = (
        dtype if needed else None for dtype, needed in zip(b.dtypes[:4], b.needed, strict=False)
    )
    is_dx = of_branch == s.dtype and not dropout_p
    arguments = (*tensors, eps, dropout_p, None if is_dx else of_branch)
    if any(of_parameters) and not (dy is None and dy_narrow is None):
        dx, dbranch, dweight, dbias = b.run(AFFINE_GRAD, *arguments, *of_parameters)
    else:
        (dx, dbranch), dweight, dbias = b.run(GRAD, *arguments), None, None
    grads = (dx, dx if is_dx else dbranch, dweight, dbias, None)
    return [grad if needed else None for grad, needed in zip(grads, b.needed, strict=True)]


def _gradient_from_x(b: Backward) -> list[Tensor | None]:
    if b.shapes[1] is not None:
        raise OpkilnError("residual_norm: a call with a branch needs its sum to have a gradient")
    return _gradient(b)


def _grad_formula(
    s: Tensor,
    weight: Tensor | None,
    stats: Tensor | None,
    seed: Tensor | None,
    dy: Tensor | None,
    dy_narrow: Tensor | None,
    ds: Tensor | None,
    eps: float,
    *_: Any,
) -> tuple[Tensor, ...]:
    """Return dx, dbranch before its dropout, and the gradients of the weight and the bias."""
    grad = sum((each for each in (dy, dy_narrow) if each is not None), torch.zeros_like(s))
    norm_grad = rms_norm_grad if stats is None else layer_norm_grad
    dx, dweight = norm_grad(s, weight, grad, eps)[:2]
    dx = dx if ds is None else dx + ds
    return dx, dx, dweight, grad.sum_to_size(s.shape[-1])


_WITHOUT_DROPOUT = by_autograd(_grad_formula, constants=("stats",))


def _second_order(b: Backward) -> Any:
    (s, _, _, seed, *_), (_, dropout_p, *_) = b.saved, b.attributes
    of_dx, of_dbranch, *of_parameters = b.grads
    if dropout_p and of_dbranch is not None:
        # Given only a ds of ones, the kernel's dbranch holds the factors of dropout.
        ones = torch.ones_like(s, dtype=widened(s.dtype))
        tensors = (ones, None, None, seed, None, None, ones)
        of_dbranch = of_dbranch * b.run(GRAD, *tensors, 1.0, dropout_p, ones.dtype)[1]
    return _WITHOUT_DROPOUT.rule(b._replace(grads=(of_dx, of_dbranch, *of_parameters)))


_INPUTS = (
    "Tensor x, Tensor? branch, Tensor? weight, Tensor? bias, Tensor? seed, Scalar eps, "
    "bool centered, float dropout_p, ScalarType? narrow"
)
_SAVED = (
    "Tensor s, Tensor? weight, Tensor? stats, Tensor? seed, Tensor? dy, Tensor? dy_narrow, "
    "Tensor? ds, Scalar eps, float dropout_p, ScalarType? of_branch"
)
_SEED = {"seed": (torch.int64,)}
RESIDUAL_NORM = declare(
    Operator(
        "_residual_norm",
        f"({_INPUTS}) -> (Tensor, Tensor, Tensor)",
        _infer,
        output_names=("y", "y_narrow", "stats"),
        gradient=Gradient(
            _gradient_from_x, saves=("x", "weight", "stats", "seed"), passes_input_on=True
        ),
        own_dtypes=_SEED,
    ),
    __name__,
)
WITH_SUM = declare(
    Operator(
        "_residual_norm.sum",
        f"({_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)",
        lambda x, *rest: [*_infer(x, *rest), dense(x.shape, x.dtype)],
        output_names=("y", "y_narrow", "stats", "s"),
        gradient=Gradient(_gradient, saves=("s", "weight", "stats", "seed")),
        own_dtypes=_SEED,
    ),
    __name__,
)
GRAD: Operator = declare(
    Operator(
        "_residual_norm_grad",
        f"({_SAVED}) -> (Tensor, Tensor)",
        _infer_grad,
        output_names=("dx", "dbranch"),
        gradient=Gradient(_second_order, saves_inputs=True),
        own_dtypes=_SEED,
    ),
    __name__,
)
AFFINE_GRAD: Operator = declare(
    Operator(
        "_residual_norm_grad.affine",
        f"({_SAVED}, ScalarType? of_weight, ScalarType? of_bias) "
        "-> (Tensor, Tensor, Tensor, Tensor)",
        _infer_grad,
        output_names=("dx", "dbranch", "dweight", "dbias"),
        gradient=Gradient(_second_order, saves_inputs=True),
        own_dtypes=_SEED,
    ),
    __name__,
)
