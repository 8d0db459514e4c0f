"""What every backend makes of a call of rms_norm or of its gradient."""

from dataclasses import replace

import torch

from opkiln.core.plan import Fill, Scalar, Work
from opkiln.core.registry import Call
from opkiln.ops.rows import Rows

WEIGHT_GRADIENT = 4  # its slot


def rows_of(call: Call) -> Rows:
    """The tensors are the result, x, the weight repeated for every row, and any gradient."""
    x, weight, *grad = call.inputs
    repeated = replace(weight, shape=x.shape, strides=(0,) * (x.rank - 1) + weight.strides)
    return Rows.of(
        replace(call, inputs=(x, repeated, *grad), outputs=call.outputs[:1], options=(-1,))
    )


def is_gradient(call: Call) -> bool:
    return len(call.outputs) > 1


def eps_of(call: Call) -> Scalar:
    return Scalar(0, "d" if call.inputs[0].dtype == torch.float64 else "f")


def for_no_rows(call: Call) -> Work:
    return Work((Fill(WEIGHT_GRADIENT, call.outputs[1].nbytes),))
