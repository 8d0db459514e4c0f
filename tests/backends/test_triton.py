"""Every Triton kernel in the interpreter, and compiled for sm_90."""

import pytest
import torch
from helpers import BY_NAME, OPERATORS, assert_right, random, script
from plans import launches, plans_of

import opkiln as ok
from opkiln.backends.triton.compiler import compile_kernel, for_the_driver
from opkiln.core.dtypes import dtype_name
from opkiln.core.packing import lay_out
from opkiln.core.samples import Samples
from opkiln.workbench import check
from opkiln.workbench.support.workloads import shapes_of, workloads

pytest.importorskip("triton", reason="needs Triton")
CPU = torch.device("cpu")
# The interpreter takes minutes over these operators' longest cases.
SLOW = ("correlate",)


def matrix():
    narrow = {"add": torch.bfloat16, "softmax": torch.bfloat16, "attention": torch.bfloat16}
    for op in OPERATORS:
        for dtype in (each for each in op.dtypes if check.takes(op, "triton", each)):
            name = f"{op.name}-{dtype_name(dtype)}"
            yield pytest.param(op, dtype, "cuda", id=f"{name}-gpu", marks=pytest.mark.gpu)
            is_first = dtype == op.dtypes[0]
            is_quick = op.name not in SLOW and (is_first or dtype == narrow.get(op.name))
            if is_first or op.name not in SLOW:
                yield pytest.param(
                    op, dtype, "cpu", id=name, marks=[pytest.mark.full] * (not is_quick)
                )


@pytest.mark.parametrize("op, dtype, device", list(matrix()))
def test_every_variant_meets_the_rule(op, dtype, device, fewer_cases):
    if device == "cpu":
        fewer_cases(op)
    subjects = check.subjects([op], "triton", torch.empty(0, device=device).device, [dtype])
    # Interpreting is slow, so by name only where there is a choice; the default runs twice.
    for verdict in check.check(subjects if device == "cuda" else subjects[1:], workers=1):
        assert not verdict.failures, verdict.subject.variant
        assert verdict.passed or "one of" in verdict.skip_reason


def test_correlate_on_its_shorter_cases():
    op = BY_NAME["correlate"]
    for case in op.cases(Samples.seeded(torch.float32)):
        if case.arguments[0].numel() * case.arguments[1].numel() < 10**5:
            assert_right(op, case.arguments, backend="triton")


@pytest.mark.parametrize(
    "a, b",
    [(torch.int32, torch.float16), (torch.float32, torch.complex64), (torch.bool, torch.int8)],
)
def test_mixed_dtypes_are_promoted(a, b):
    x, y = random(3, 50, dtype=a), random(50, dtype=b)
    torch.testing.assert_close(ok.add(x, y, backend="triton"), x + y, equal_nan=True)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.full)]
)
def test_a_product_of_odd_sizes_is_packed_first(device, dtype):
    a, b = (random(*s, dtype=dtype, device=device) for s in ((257, 259), (2, 259, 261)))
    assert_right(BY_NAME["matmul"], (a, b), backend="triton")
    assert len(launches(plans_of(BY_NAME["matmul"], (a, b), 90, None, False, "triton"))) == 3


def compile_all(op, chosen, arch, most_shared):
    found = [
        step
        for workload in chosen
        for step in launches(plans_of(op, shapes_of(workload), arch, backend="triton"))
    ]
    for step in found:
        binary = compile_kernel(step.source, arch)
        assert binary.shared_bytes <= most_shared
        # What the plan packs must be what the compiled kernel declares.
        declared = binary.ptx.partition(".entry")[2].partition(")")[0].count(".param")
        arguments = for_the_driver(step, binary).arguments
        assert declared == len(arguments) and lay_out(arguments).size <= 4096
    return len(found)


WITH_WORKLOADS = [op for op in OPERATORS if workloads(op, "triton")]


@pytest.mark.parametrize("op", WITH_WORKLOADS, ids=lambda op: op.name)
def test_it_compiles_for_sm_90(op):
    assert compile_all(op, workloads(op, "triton")[:1], 90, 227 << 10)


@pytest.mark.full
@pytest.mark.parametrize("arch, most_shared", [(90, 227 << 10), (89, 99 << 10)])
@pytest.mark.parametrize("op", WITH_WORKLOADS, ids=lambda op: op.name)
def test_every_workload_compiles(op, arch, most_shared):
    assert compile_all(op, workloads(op, "triton"), arch, most_shared)


@pytest.mark.full
@pytest.mark.parametrize("arch, most_shared", [(90, 227 << 10), (89, 99 << 10)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("size", [64, 256])
def test_masked_attention_fits_shared_memory(size, dtype, arch, most_shared):
    q, mask = random(2, 512, size, dtype=dtype), random(512, 512, dtype=dtype)
    arguments = (q, q, q, mask, False, None, False)
    steps = launches(plans_of(BY_NAME["attention"], arguments, arch, backend="triton"))
    assert max(compile_kernel(step.source, arch).shared_bytes for step in steps) <= most_shared


@pytest.mark.full
def test_a_long_row_is_not_unrolled_in_every_thread():
    arguments = (random(2, 40001), None, None, 1e-5)
    (step,) = launches(plans_of(BY_NAME["layer_norm"], arguments, 90, None, False, "triton"))
    assert len(compile_kernel(step.source, 90).cubin) < 500_000


def test_a_constant_in_a_nested_tuple_survives_a_loop():
    arguments = (random(3, 40, 64), 1)
    (step,) = launches(plans_of(BY_NAME["softmax"], arguments, 90, "online", False, "triton"))
    assert compile_kernel(step.source, 90).cubin


@pytest.mark.full
def test_this_process_never_imports_triton_and_works_without_it():
    script(
        """
        import sys
        x = torch.randn(9)
        assert torch.equal(ok.relu(x, backend="triton"), x.relu()) and "triton" not in sys.modules
        """
    )
    script(
        """
        import sys
        sys.modules["triton"] = None
        assert ok.relu(torch.ones(1)) == 1 and ok.kernels("relu")
        try:
            ok.relu(torch.ones(1), backend="triton")
        except ok.OpkilnError as error:
            assert "needs Triton" in str(error)
        else:
            raise AssertionError
        """
    )
