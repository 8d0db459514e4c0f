"""Schemas are checked, and planners and gradients find their tensors by name."""

import pytest
import torch
from helpers import BY_NAME, OPERATORS, random

import opkiln as ok
from opkiln.core import registry
from opkiln.core.call import Call, Target
from opkiln.core.contract import Gradient, Operator
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import NULL, Buffer, Scalar
from opkiln.core.samples import Samples
from opkiln.core.signature import Signature
from opkiln.core.tensors import dense
from opkiln.ops.common.pointwise import like_input


@pytest.mark.parametrize(
    "schema, message",
    [
        ("(Tensor q, Tensor(a!) cache, int pos) -> Tensor", "cache is written to"),
        ("(Tensor x, int[] shape, Tensor? weight) -> Tensor", "weight is out of order"),
        ("(Tensor x, int dim, Scalar eps) -> Tensor", "eps is out of order"),
        ("(Tensor[] xs, Tensor y) -> Tensor", r"y follows a Tensor\[\]"),
        ("(Tensor?[] xs) -> Tensor", r"xs is a Tensor\?\[\]"),
        ("(Tensor x, *, int dim) -> Tensor", "dim is keyword-only"),
        ("(Tensor x, str backend) -> Tensor", "keyword called backend"),
        ("(int n) -> Tensor", "first argument must be a tensor"),
        ("(Tensor x) -> int", "must return"),
        ("(Tensor x) -> ()", "must return"),
        ("(Tensor x -> Tensor", "cannot read the schema"),
    ],
)
def test_a_schema_that_cannot_be_represented_is_refused(schema, message):
    with pytest.raises(ok.OpkilnError, match=f"^mine: .*{message}"):
        Operator("mine", schema, like_input)


def test_a_schema_is_read_as_pytorch_reads_it():
    schema = "(Tensor x,Tensor? w, Scalar eps, SymInt[2] size=[1, 2], str? mode='a b') -> Tensor"
    signature = Signature.parse(schema)
    assert signature.types == ("Tensor", "Tensor?", "Scalar", "SymInt[]", "str?")
    assert signature.split(("x", None, 0.5)) == (("x", None), (0.5,), ((1, 2), "a b"))


def test_a_call_gives_its_arguments_by_name():
    x, weight, out = (dense(shape, torch.float64) for shape in [(2, 3), (4, 3), (2, 4)])
    call = Call(Target("cpu"), (x, weight, None), (out,), (), ("relu",), op=BY_NAME["linear"])
    assert (call.tensor("weight"), call.tensor("out")) == (weight, out)
    assert (call.pointer("out"), call.pointer("bias")) == (Buffer(3), NULL)
    assert call.option("activation") == "relu" and not call.has("bias")
    with pytest.raises(ok.OpkilnError, match=r"unknown tensor 'wieght' \(did you mean 'weight'"):
        call.tensor("wieght")
    call = Call(Target("cpu"), (x,), (x,), (0.0, 0.0), op=BY_NAME["clip"])
    assert call.scalar("max", torch.bfloat16) == Scalar(1, "f")


def test_a_gradient_saves_only_what_it_names():
    def declared(*saves, **rest):
        schema = "(Tensor x, Tensor cos, Tensor[] tables) -> (Tensor, Tensor)"
        gradient = Gradient(lambda b: b.grads, saves=saves)
        return Operator("mine", schema, like_input, gradient=gradient, **rest)

    op = declared("cos", "second", "tables", output_names=("first", "second"))
    assert op.saved(("x", "cos", "t0", "t1"), ("y0", "y1")) == ("cos", "y1", "t0", "t1")
    with pytest.raises(ok.OpkilnError, match="unknown tensor to save 'sin'"):
        declared("sin")
    with pytest.raises(ok.OpkilnError, match="a name that no input has"):
        declared(output_names=("x", "y"))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_is_sampled_as_numbers_and_computed_in_float32(dtype):
    values = Samples.seeded(dtype).random(4096).float()
    assert values.isfinite().all() and 0.9 < values.std() < 1.1
    assert widened(dtype) == torch.float32
    with pytest.raises(ok.OpkilnError, match=r"float8.* has no element type"):
        cpp_type(dtype)


def test_every_operator_has_cuda_cpu_and_triton_variants():
    lacking = [
        (op.name, backend)
        for op in BY_NAME.values()
        for backend in ("cuda", "cpu", "triton")
        if not registry.variants(op, backend)
    ]
    assert len(BY_NAME) > len(OPERATORS) and lacking == []


def test_a_variant_answers_to_its_released_name():
    x, weight = random(3, 8), random(8)
    by_name = (ok.rms_norm(x, weight, backend="cuda", variant=name) for name in ("held", "block"))
    assert torch.equal(*by_name)
