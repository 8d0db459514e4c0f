"""`check` and `bench` must fail kernels that are wrong on purpose."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from helpers import unregister
from typer.testing import CliRunner

import opkiln
from opkiln.cli import app
from opkiln.core.contract import Case, Gradient, Operator, Terms, Workload
from opkiln.core.plan import Buffer, Fill, Launch, Source, Work, constant
from opkiln.core.registry import Variant
from opkiln.dispatch import call, declare
from opkiln.ops.common.pointwise import like_input, one_tensor
from opkiln.ops.common.pointwise_variants import elementwise

KERNELS = Path(__file__).parents[1] / "kernels" / "faulty.h"
NUMBERS = itertools.count()


def by_hand(entry):
    def plan(call):
        arguments = (call.output(), Buffer(0), constant("q", call.inputs[0].numel))
        return Work((Launch(Source((KERNELS,), entry), arguments),))

    return [Variant("by_hand", plan)]


@pytest.fixture
def square(monkeypatch):
    declared = []

    def make(forward, gradient="RightGrad"):
        name = f"square{next(NUMBERS)}"
        grad = Operator(f"{name}_grad", "(Tensor grad, Tensor x) -> Tensor", like_input)
        op = Operator(
            name,
            "(Tensor x) -> Tensor",
            like_input,
            dtypes=(torch.float32,),
            reference=torch.square,
            terms=lambda x: Terms(),
            gradient=Gradient(lambda b: [b.run(grad, *b.grads, *b.saved)], saves_inputs=True),
            cases=lambda samples: [Case("ragged", (samples.random(103),))],
            workloads=(Workload("cpu", (103,), torch.float32, one_tensor()),),
        )
        if isinstance(forward, str):
            forward = elementwise((KERNELS, forward))["cpu"][1:]
        declared.append(declare(op, cpu=forward))
        declared.append(declare(grad, cpu=elementwise((KERNELS, gradient))["cpu"][1:]))
        monkeypatch.setattr(opkiln, name, lambda x: call(op, (x,), (), (), None, None), False)
        return name

    yield make
    for op in declared:
        unregister(op)


def report(command, name):
    result = CliRunner().invoke(app, [command, name, "--backend", "cpu", "--json"])
    return result.exit_code, json.loads(result.stdout)["results"][0]


def test_a_right_kernel_passes(square):
    status, result = report("check", square("Right"))
    assert (status, result["passed"], result["failures"]) == (0, 1, [])


@pytest.mark.parametrize(
    "forward, gradient, direction, words",
    [
        ("TooLarge", "RightGrad", "forward", "103 of 103 elements are wrong"),
        ("Right", "HalfGrad", "backward", "103 of 103 elements are wrong"),
        (by_hand("square<Fault::kSkipsTail>"), "RightGrad", "forward", "at (100,), is nan"),
        (by_hand("square<Fault::kOverruns>"), "RightGrad", "forward", "outside an output"),
        (by_hand("square<Fault::kWritesInput>"), "RightGrad", "forward", "an input"),
        (by_hand("no_such_function"), "RightGrad", "forward", "no_such_function"),
        ([Variant("zeros", lambda c: Work((Fill(1, 412),)))], "RightGrad", "forward", "is 0.0"),
    ],
)
def test_a_wrong_kernel_fails_check(square, forward, gradient, direction, words):
    status, result = report("check", square(forward, gradient))
    (failure,) = result["failures"]
    assert (status, failure["direction"]) == (1, direction)
    assert words in failure["message"]


def test_a_wrong_kernel_is_not_timed(square):
    status, row = report("bench", square("TooLarge"))
    ours, pytorch = row["entries"]
    assert (status, ours["status"], ours["median_us"]) == (1, "wrong", None)
    assert pytorch["median_us"] > 0


def test_a_contract_may_take_and_return_lists():
    def plan(call):
        source = Source((KERNELS,), "copy_floats")
        return Work(
            tuple(
                Launch(source, (call.output(i), Buffer(i), constant("q", x.numel)))
                for i, x in enumerate(call.inputs)
            )
        )

    gradient = Gradient(lambda b: b.grads)
    op = Operator("copy_each", "(Tensor[] xs) -> Tensor[]", list, gradient=gradient)
    declare(op, cpu=[Variant("plain", plan)])
    try:
        xs = [torch.randn(n, requires_grad=True) for n in (3, 5)]
        for ys in (call(op, tuple(xs), (), (), None, None), torch.ops.opkiln.copy_each(xs)):
            assert all(map(torch.equal, ys, xs))
            (grad,) = torch.autograd.grad(2 * ys[1].sum(), xs[1])
            assert grad.tolist() == [2] * 5
    finally:
        unregister(op)
