"""The library's own CUDA kernels, on CPU tensors, in the simulator."""

from pathlib import Path

import pytest
import torch
from helpers import OPERATORS, assert_right, random, typical_case, unregister

import opkiln as ok
from opkiln.backends.checking import checking
from opkiln.backends.cuda.simulated import SimulatedCuda
from opkiln.core import registry
from opkiln.core.contract import Case, Operator
from opkiln.core.dtypes import dtype_name
from opkiln.core.plan import Buffer, Fill, Launch, Plan, Source, Work, constant
from opkiln.core.registry import Variant
from opkiln.dispatch import declare
from opkiln.ops.common.pointwise import like_input
from opkiln.sim.cuda.cards import DEFAULT_ARCH
from opkiln.workbench.check import check, subjects

CPU = torch.device("cpu")
TEXTBOOK = ("naive", "tiled", "online", "shuffle")
# These are mostly made of kernels that other operators try, so at most one variant is quick.
ONLY_QUICK = {
    "layer_norm": "block",
    "cross_entropy": "streamed",
    "rope": None,
    "linear_cross_entropy": None,
}
FAULTY = Path(__file__).with_name("programs") / "copies.cuh"


def matrix():
    """Every tuned portable variant in one dtype. The rest are in the full matrix."""
    for op in OPERATORS:
        newer = {v.name for v in registry.variants(op, "cuda") if v.min_arch > DEFAULT_ARCH}
        first = {v.name: (v.dtypes or op.dtypes)[0] for v in registry.variants(op, "cuda")}
        for subject in subjects([op], "cuda", CPU):
            if subject.variant not in newer:
                quick = subject.variant and subject.dtype == first[subject.variant]
                quick = quick and (subject.variant not in TEXTBOOK or op.name == "add")
                quick = quick and ONLY_QUICK.get(op.name, subject.variant) == subject.variant
                name = f"{op.name}-{subject.variant or 'default'}-{dtype_name(subject.dtype)}"
                yield pytest.param(subject, id=name, marks=[] if quick else pytest.mark.full)


@pytest.mark.parametrize("subject", list(matrix()))
def test_every_portable_variant_is_right_and_has_no_errors(subject, fewer_cases):
    every = subject.op.cases
    fewer_cases(subject.op)
    (verdict,) = check([subject], workers=1)
    if not (verdict.passed or verdict.failures):  # The variant refused all of those few.
        object.__setattr__(subject.op, "cases", every)
        (verdict,) = check([subject], workers=1)
    assert not verdict.failures
    assert verdict.passed or "needs one of" in verdict.skip_reason


@pytest.mark.full
@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)
def test_a_plain_call_is_right_in_a_narrow_dtype(op):
    dtype = torch.bfloat16 if torch.bfloat16 in op.dtypes else None
    assert_right(op, typical_case(op, dtype=dtype), backend="cuda")


def test_hopper_variants_are_refused_by_name():
    with pytest.raises(ok.OpkilnError, match=r"'cluster' needs sm_90 or later .*sm_80"):
        ok.softmax(random(2, 8), backend="cuda", variant="cluster")


def test_the_default_transpose_moves_each_byte_once_in_whole_sectors():
    x = random(128, 256)
    with checking(count=True) as reports:
        assert torch.equal(ok.transpose(x, backend="cuda"), x.T)
    ((findings, traffic),) = [(report.findings, report.traffic) for report in reports]
    assert not findings
    assert 32 * sum(row.sectors for row in traffic) == 2 * x.nbytes


def plan_of(*entries, zeroed=False):
    def plan(call):
        count = call.inputs[0].numel
        arguments = (call.output(), Buffer(0), call.scratch(), constant("i", count))
        launches = (Launch(Source((FAULTY,), e), arguments, block=(64, 1, 1)) for e in entries)
        return Work((*[Fill(call.scratch().slot, 4 * count)] * zeroed, *launches), (4 * count,))

    return plan


@pytest.fixture(scope="module")
def copier():
    cases = [Case("ragged", (random(50),))]
    schema, dtypes = "(Tensor x) -> Tensor", (torch.float32,)
    op = Operator("simulated_copy", schema, like_input, dtypes, torch.clone, cases=lambda _: cases)
    plans = {
        "right": plan_of("add_to_scratch", "from_scratch", zeroed=True),
        "unzeroed": plan_of("add_to_scratch", "from_scratch"),
        "overreads": plan_of("read_past_end"),
    }
    declare(op, cuda=[Variant(name, plan) for name, plan in plans.items()])
    yield op
    unregister(op)


def test_check_fails_a_kernel_with_a_finding_and_the_device_recovers(copier):
    everything = subjects([copier], "cuda", CPU)
    verdicts = {v.subject.variant: v for v in check(everything + everything[:1], workers=1)}
    assert verdicts["right"].passed and verdicts[None].passed
    assert "copies.cuh:8: error: uninitialized" in verdicts["unzeroed"].failures[0].message
    assert "copies.cuh:17: error: out-of-bounds" in verdicts["overreads"].failures[0].message
    assert "offset 200 of the 200-byte input 0" in verdicts["overreads"].failures[0].message


def test_a_plan_that_does_not_match_its_kernel_is_refused():
    step = Launch(Source((FAULTY,), "from_scratch"), (Buffer(0),))
    with pytest.raises(ok.OpkilnError, match="takes 28 bytes of arguments, and its plan gives 8"):
        SimulatedCuda().prepare_plan(Plan("", (), (), (step,)), [None])([0], ())
