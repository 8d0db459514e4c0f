"""The library's BANG C kernels, in the simulator."""

import contextlib
from functools import partial

import pytest
import torch
from helpers import BY_NAME, OPERATORS, assert_right, random
from hypothesis import given
from hypothesis import strategies as st

import opkiln as ok
from opkiln.backends.checking import checking
from opkiln.core import registry
from opkiln.core.call import Target
from opkiln.core.samples import Samples
from opkiln.core.tuning import Key
from opkiln.dispatch.direct import forget_plans
from opkiln.dispatch.planning import recording, trying
from opkiln.dispatch.routes import run
from opkiln.workbench import check
from opkiln.workbench.warm import plans_of

CPU = torch.device("cpu")
COVERED = [op for op in OPERATORS if registry.variants(op, "bang")]


def test_only_what_the_manual_names_is_left_out():
    assert {op.name for op in OPERATORS if op not in COVERED} == {
        "attention.extended",
        "fnv1a",
        "rope",
        "linear_cross_entropy",
    }


@pytest.mark.parametrize("op", COVERED, ids=lambda op: op.name)
def test_every_variant_meets_the_rule_with_no_findings(op, pytestconfig, fewer_cases):
    fewer_cases(op)
    dtypes = () if pytestconfig.getoption("--full") else op.dtypes[:1]
    for verdict in check.check(check.subjects([op], "bang", CPU, dtypes), workers=1):
        assert not verdict.failures and verdict.passed, verdict.subject
        assert verdict.subject.variant or not verdict.skipped
    with checking() as reports:
        for case in op.cases(Samples.seeded(op.dtypes[0])):
            if not case.exact:
                assert_right(op, case.arguments, backend="bang")
    assert reports and not [finding for report in reports for finding in report.findings]


def moved(function, *inputs):
    """GDRAM bytes over the least possible."""
    with checking() as reports:
        results = function(*inputs, backend="bang")
    least = sum(x.nbytes for x in (*inputs, *(results if type(results) is tuple else [results])))
    return sum(kernel.gdram_bytes for report in reports for kernel in report.kernels) / least


def pool(*settings, **more):
    return lambda x, backend: ok.max_pool2d(x, *settings, **more, backend=backend)


@pytest.mark.parametrize(
    "function, shapes, most",
    [
        (ok.add, [(700, 3001), (3001,)], 1.05),
        (ok.add, [(40, 50000), (40, 1)], 1.05),
        (ok.transpose, [(700, 901)], 1.0),
        (ok.softmax, [(3000, 77)], 1.0),
        (ok.softmax, [(5, 98000)], 1.05),
        (ok.softmax, [(1, 1_500_000)], 1.55),
        (pool(3, 2, 1), [(2, 24, 112, 112)], 1.05),
        (pool(7, 1, 3, return_indices=True), [(1, 1, 700, 500)], 1.05),
        (pool(3, 2, 1), [(1, 1, 40, 30000)], 1.05),
    ],
)
def test_default_kernels_move_little_more_than_the_minimum(function, shapes, most):
    assert 1 <= moved(function, *(random(*shape) for shape in shapes)) <= most


def test_the_softmax_ladder_moves_less_at_each_rung():
    def ratio(variant):
        return moved(lambda x, **k: ok.softmax(x, variant=variant, **k), random(4, 5000))

    assert list(map(ratio, ["three_pass", "online", "tuned"])) == [2, 1.5, 1]


@pytest.mark.full
@pytest.mark.parametrize(
    "function, shapes, better",
    [
        (ok.matmul, [(512, 256), (256, 384)], "pipelined"),
        (partial(ok.sum, dim=0), [(2048, 512)], "streamed"),
        (ok.amax, [(2**21,)], "streamed"),
    ],
)
def test_a_tuned_rung_has_a_lower_estimate_than_the_one_before(function, shapes, better):
    def estimate(variant):
        with checking() as reports:
            function(*(random(*shape) for shape in shapes), backend="bang", variant=variant)
        return sum(kernel.estimated_us for report in reports for kernel in report.kernels)

    assert estimate(better) < 0.9 * estimate("tiled")


def assert_right_in_small_tiles(op, arguments, **parameters):
    """Then small tensors reach the code for bands, spans, sections and long rows."""
    forget_plans()
    with recording() as planned:
        assert_right(op, arguments, backend="bang")
    keys = [Key.of(each.op, each.variant, each.call) for each in planned]
    forget_plans()
    with contextlib.ExitStack() as stack, checking() as reports:
        for key in {keys[0], keys[-1]}:
            stack.enter_context(trying(key, parameters))
        assert_right(op, arguments, backend="bang")
    forget_plans()
    assert not [finding for report in reports for finding in report.findings]


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@given(
    st.sampled_from([(1, 1, 30, 400), (2, 5, 200, 21), (1, 20, 33, 40)]),
    pairs(1, 4),
    pairs(1, 5),
    pairs(0, 2),
    pairs(1, 3),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["max_pool2d.taps", "max_pool2d.indices"]),
)
@pytest.mark.full
def test_pools_in_bands_and_spans(shape, size, stride, padding, dilation, ceil, last, name):
    x = (
        random(*shape)
        .round()
        .to(memory_format=torch.channels_last if last else torch.contiguous_format)
    )
    padding = tuple(min(pad, each // 2) for pad, each in zip(padding, size, strict=True))
    arguments = (x, size, stride, padding, dilation, ceil)
    if (run(BY_NAME["max_pool2d.indices"], arguments, None, None)[1] >= 0).all():
        assert_right_in_small_tiles(BY_NAME[name], arguments, tile=1024)


@pytest.mark.parametrize("shape, dim", [((7, 1025), 1), ((2, 40000), 1), ((9000, 2, 3), 0)])
@pytest.mark.parametrize("union", [1, 8])
def test_long_rows_over_a_union(shape, dim, union):
    assert_right_in_small_tiles(BY_NAME["softmax"], (random(*shape), dim), tile=1024, union=union)


@pytest.mark.full
@pytest.mark.parametrize("name", ["sum", "amax"])
@pytest.mark.parametrize("dims, union", [((0, 2), 8), ((1,), 1), ((2,), 0), ((), 2)])
def test_reductions_of_many_tiles(name, dims, union):
    x = random(30, 9, 260).round()
    assert_right_in_small_tiles(BY_NAME[name], (x, dims, False), tile=1024, union=union)


@pytest.mark.full
def test_wide_tiles_of_a_product():
    arguments = (random(150, 170), random(170, 200))
    assert_right_in_small_tiles(BY_NAME["matmul"], arguments, columns=128, rows=128, tasks=1)


@pytest.mark.full
@pytest.mark.parametrize("mask", [(70, 65), (2, 70, 1)])
def test_attention_with_the_widest_heads(mask):
    q, k, v = random(2, 70, 256), random(1, 65, 256), random(1, 65, 256)
    arguments = (q, k, v, random(*mask), False, None, True)
    assert_right_in_small_tiles(BY_NAME["attention"], arguments, tasks=1)


@pytest.mark.parametrize("clusters, widest", [(12, 8), (8, 8), (6, 4), (2, 2), (1, 1)])
def test_a_union_is_no_wider_than_the_device(clusters, widest):
    x, device = torch.empty(1, 1_000_000, device="meta"), Target("bang", 592, 4 * clusters)
    (plan,) = plans_of(BY_NAME["softmax"], (x, -1), device, None, False)
    assert plan.steps[0].cluster == 4 * widest


def test_a_window_that_misses_the_input():
    x = random(1, 1, 2, 2).requires_grad_()
    for variant in ("tiled", "simple"):
        y, indices = ok.max_pool2d(
            x, 2, 1, 1, 3, return_indices=True, backend="bang", variant=variant
        )
        assert (y.item(), indices.item()) == (-torch.inf, -1)
        assert not torch.autograd.grad(y.sum(), x)[0].any()


def test_other_dtypes_are_refused_and_mixed_ones_work():
    with pytest.raises(ok.OpkilnError, match="one of float32, float16"):
        ok.relu(random(4, dtype=torch.float64), backend="bang")
    with pytest.raises(ok.OpkilnError, match="every tensor in float32, float16 or bfloat16"):
        ok.add(random(4), random(4, dtype=torch.int32), backend="bang")
    a, b = random(300), random(300, dtype=torch.float16)
    assert torch.equal(ok.add(b, a, backend="bang"), a + b)
