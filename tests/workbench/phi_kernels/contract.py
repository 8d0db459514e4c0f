"""Operators that have every kind of argument and result that a PHI kernel may have."""

import torch

from opkiln import authoring as oa


def blend(x, bias, more, scale, sign, skipped):
    terms = [x, *(each * (at not in skipped) for at, each in enumerate(more))]
    total = sum(terms) + (0 if bias is None else bias)
    return total * (scale if sign == "plus" else -scale), (x > 0).long()


def blend_cases(samples):
    x, y, z = (samples.random(3, 5).round() for _ in range(3))
    yield oa.Case("no bias", (x, None, [y, z], 0.5, "plus", (0,)))
    yield oa.Case("a bias", (x, z, [y], 2, "minus", ()))


oa.declare(
    oa.Operator(
        "blend",
        "(Tensor x, Tensor? bias, Tensor[] more, Scalar scale, str sign, int[] skipped)"
        " -> (Tensor, Tensor)",
        lambda x, *rest: [oa.dense(x.shape, x.dtype), oa.dense(x.shape, torch.int64)],
        output_names=("total", "is_positive"),
        dtypes=(torch.float32,),
        reference=blend,
        gradient=oa.Gradient(lambda b: [None]),
        cases=blend_cases,
        workloads=(),
    )
)
oa.declare(
    oa.Operator(
        "rows",
        "(Tensor x) -> Tensor[]",
        lambda x: [oa.dense(x.shape[1:], x.dtype)] * x.shape[0],
        dtypes=(torch.float32,),
        reference=lambda x: list(x.unbind()),
        cases=lambda samples: [oa.Case("three", (samples.random(3, 4),))],
        workloads=(),
    )
)
