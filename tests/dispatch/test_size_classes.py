"""One plan serves a class of sizes, and gives each of them just what its own plan would."""

import dataclasses
import operator
import random

import pytest
import torch
from helpers import BY_NAME, OPERATORS
from hypothesis import given
from hypothesis import strategies as st
from plans import RecordingGpu

import opkiln as ok
from opkiln.core import packing, symbolic
from opkiln.core.bound import Blank
from opkiln.core.samples import Samples
from opkiln.core.symbolic import Trace
from opkiln.dispatch import binding, direct, planning
from opkiln.dispatch.binding import Binder
from opkiln.workbench.support import plans
from opkiln.workbench.support.workloads import shapes_of, workloads

FULL = pytest.mark.full
STEPS = [
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, min, max),
    *(symbolic.gcd, lambda a, b: a // (b or 7), lambda a, b: a % (b or 7)),
    *(lambda a, b: 1 << a.bit_length(), lambda a, b: abs(a) >> 2, lambda a, b: a + (a == b)),
    *(lambda a, b: b if a < 2.5 else -b, lambda a, b: len(range(a % 3)) + b),
]


@given(st.integers(0, 2**32))
def test_a_class_computes_what_the_function_does(seed):
    rng = random.Random(seed)
    program = [(rng.choice(STEPS), rng.randrange(n), rng.randrange(n)) for n in range(4, 12)]

    def function(*inputs):
        values = [*inputs, 64]
        for step, a, b in program:
            values.append(step(values[a], values[b]))
        return values

    first = [rng.randrange(40) for _ in range(3)]
    trace = Trace(first, [True] * 3)
    traced = list(map(symbolic.known, function(*trace.inputs)))
    places = [trace.result(x) if isinstance(x, symbolic.Symbol) else None for x in traced]
    sizes = trace.close()
    assert sizes.evaluate(first) is not None
    for _ in range(300):
        others = [rng.choice([size, rng.randrange(40)]) for size in first]
        if (numbers := sizes.evaluate(others)) is not None:
            got = [x if at is None else numbers[at] for x, at in zip(traced, places, strict=True)]
            assert got == function(*others)


def filled_in(plan, numbers):
    """Return all that a plan does for the sizes that gave these numbers."""

    def resolved(sizes):
        return [numbers[~n] if n < 0 else n for n in sizes]

    result = [(resolved(each.shape), resolved(each.strides)) for each in plan.allocations]
    for step in plan.steps:
        record, patches = bytearray(step.record), list(packing.PATCH.iter_unpack(step.patches))
        for patch in (each for each in patches if each[2] == Blank.NUMBER):
            packing.apply(patch, record, (), (), numbers)
        result.append((record, [each for each in patches if each[2] != Blank.NUMBER]))
    return result


class Families:
    """Plans calls as dispatch does, and compares each with a plan made for its sizes alone."""

    def __init__(self, backend, arch):
        self.gpu, self.families = RecordingGpu(backend, arch), {}

    def serve(self, op, arguments, backward):
        with planning.recording() as planned:
            plans.plans_of(op, arguments, self.gpu.target, None, backward)
        for each in planned:
            if op.base == "linear_cross_entropy" and not each.op.base.startswith(op.base):
                continue  # A nested call is a part of the outer one's plan.
            call, inputs = each.call, each.call.inputs
            sizes = tuple(n for x in inputs if x for n in (*x.shape, *x.strides))
            request = (len(inputs), call.scalars, call.options, None, False)
            binder = Binder(each.op, self.gpu, torch.device("cpu"), inputs, *request)
            key = (
                each.op,
                call.options,
                *(x and (x.rank, x.dtype, x.misalignment) for x in inputs),
            )
            family = self.families.setdefault(key, direct.Family(binder, sizes))
            own = binder.bind(sizes, [False] * len(sizes))
            assert filled_in(*direct._find(family, sizes)) == filled_in(own, ())

    @property
    def most_plans(self):
        return max(len(family.plans) for family in self.families.values())


TARGETS = [("cuda", 90), ("cpu", 0), pytest.param("cuda", 80, marks=FULL)]
TARGETS += [pytest.param("triton", 90, marks=FULL)]


@pytest.mark.parametrize("backend, arch", TARGETS)
@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)
def test_neighbouring_sizes_share_plans(op, backend, arch, pytestconfig):
    every = workloads(op, "cpu" if backend == "cpu" else "cuda")
    for workload in every if pytestconfig.getoption("--full") else every[:1]:
        families, (first, *rest) = Families(backend, arch), workload.shape
        for more in range(1, 17):
            resized = dataclasses.replace(workload, shape=(first + 2048 + 2 * more, *rest))
            families.serve(op, shapes_of(resized), backward=True)
        # Triton compiles apart for multiples of 4, 8 and 16, and a family of matmul gets 48 calls.
        assert families.most_plans <= (20 if (op.name, backend) == ("matmul", "triton") else 12)


@pytest.mark.parametrize("backend, arch", TARGETS)
@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)
def test_random_sizes_get_their_own_plans_values(op, backend, arch, pytestconfig):
    rng = random.Random(0)
    for workload in workloads(op, "cuda")[: 9 if pytestconfig.getoption("--full") else 1]:
        families = Families(backend, arch)
        for _ in range(40 if pytestconfig.getoption("--full") else 5):
            steps = (rng.choice([0, 0, 0, 2, 8, 16, 64]) for _ in workload.shape)
            shape = tuple(
                n + rng.randrange(3) * step if n > 4 else n
                for n, step in zip(workload.shape, steps, strict=True)
            )
            families.serve(op, shapes_of(dataclasses.replace(workload, shape=shape)), backward=True)
        assert families.most_plans


@pytest.mark.parametrize("backend, arch", TARGETS)
def test_decoding_rarely_plans(backend, arch):
    families, q = (
        Families(backend, arch),
        torch.empty(1, 32, 1, 64, dtype=torch.bfloat16, device="meta"),
    )
    for keys in range(100, 1100, 9):
        k = q.new_empty(1, 8, keys, 64)
        families.serve(BY_NAME["attention"], (q, k, k, None, False, None, True), backward=False)
    assert families.most_plans <= 12


def test_new_sizes_are_right_and_plan_nothing(device, monkeypatch):
    x = Samples.seeded(torch.float32, device).random(600, 40)

    def check(rows):
        torch.testing.assert_close(ok.softmax(ok.add(x[:rows], x[0])), (x[:rows] + x[0]).softmax(1))

    direct.forget_plans()
    check(300), check(301)
    monkeypatch.setattr(binding, "make_plan", None)
    for rows in range(302, 340):
        check(rows)


def test_the_cache_is_bounded(monkeypatch):
    direct.forget_plans()
    monkeypatch.setattr(direct, "MAX_PLANS", 8)
    x = torch.arange(60.0).view(30, 2).T
    for rounds in range(1, 30):
        assert torch.equal(ok.reshape(x[:, :rounds], (2 * rounds,)), x[:, :rounds].flatten())
        assert sum(len(family.plans) for family in direct._families.values()) <= 8
