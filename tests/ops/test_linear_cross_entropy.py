"""What the contract's cases are too small for: many chunks, the products, and the memory."""

import math

import pytest
import torch
from helpers import BY_NAME, assert_right, random
from plans import plans_of

import opkiln as ok
from opkiln.backends.checking import checking
from opkiln.dispatch.direct import forget_plans
from opkiln.dispatch.planning import recording
from opkiln.ops.linear_cross_entropy import variants
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import first_mismatch

OP = BY_NAME["linear_cross_entropy"]
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
FULL = pytest.mark.full


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks have 16 rows, and the weight's gradient is added 16 columns at a time."""
    monkeypatch.setattr(variants, "_rows_of_a_chunk", lambda call: 16)
    monkeypatch.setattr(variants, "_COLUMNS", 16)
    forget_plans()
    yield
    forget_plans()


def layer(rows, width, classes, dtype, device="cpu"):
    shapes = enumerate([(rows, width), (classes, width), (classes,)])
    x, weight, bias = (random(*s, dtype=dtype, device=device, seed=seed) for seed, s in shapes)
    target = torch.arange(rows, device=device) * 7 % classes
    target[3::5] = -100
    return x, weight / math.sqrt(width), target, bias


@pytest.mark.parametrize(
    "backend, dtype, rows, reduction",
    [
        (None, BF16, 56, "mean"),
        pytest.param(None, F32, 56, "none", marks=FULL),
        pytest.param(None, BF16, 32, "sum", marks=FULL),
        pytest.param(None, F16, 56, "mean", marks=FULL),
        pytest.param("cuda", BF16, 56, "mean", marks=FULL),
        pytest.param("cuda", F32, 33, "none", marks=FULL),
        pytest.param("triton", BF16, 56, "mean", marks=FULL),
    ],
)
def test_several_chunks(device, small_chunks, backend, dtype, rows, reduction):
    arguments = (*layer(rows, 40, 97, dtype, device), -100, reduction, 0.1)

    def ours(*values):
        return OP.public(*values, backend=backend)

    expected = oracle.expected_outputs(OP, arguments)
    grads = oracle.incoming_gradients(expected)
    with checking():
        loss, gradients = ours(*arguments), oracle.backward_of(OP, ours, arguments, grads)()
    assert first_mismatch([loss], expected) is None
    assert first_mismatch(gradients, oracle.expected_gradients(OP, arguments, grads)) is None


def test_the_error_does_not_grow_with_the_number_of_chunks(device, small_chunks):
    arguments = (*layer(16 * 128, 16, 97, BF16, device), -100, "sum", 0.0)
    grads = [torch.ones((), device=device)]
    ours = oracle.backward_of(OP, OP.public, arguments, grads)()
    for got, exact in zip(ours, oracle.expected_gradients(OP, arguments, grads), strict=True):
        # A plain sum in bfloat16 would be off by more than 0.01.
        assert (got - exact.value).norm() < 0.005 * exact.value.norm()


@pytest.mark.parametrize(
    "dtype, reduction, trained, products",
    [
        (F32, "mean", (0, 1), 3),
        (F32, "sum", (0,), 2),
        (F32, "none", (0, 1), 4),
        pytest.param(BF16, "mean", (1,), 2, marks=FULL),
        pytest.param(F16, "mean", (0, 1), 4, marks=FULL),
    ],
)
def test_the_number_of_products(small_chunks, dtype, reduction, trained, products):
    tensors = layer(56, 40, 97, dtype)
    leaves = [tensors[at].requires_grad_() for at in trained]
    with recording() as planned:
        torch.autograd.grad(ok.linear_cross_entropy(*tensors, reduction=reduction).sum(), leaves)
    calls = [each.call for each in planned if each.op.base in ("linear", "matmul")]
    terms = sum(call.outputs[0].numel * call.inputs[0].shape[-1] for call in calls)
    assert terms == products * 56 * 40 * 97


@pytest.mark.parametrize("rows, limit", [(8192, 1.4e9), (65536, 1.95e9)])
def test_scratch_is_bounded(rows, limit):
    x, weight = (torch.empty(n, 2048, dtype=BF16, device="meta") for n in (rows, 128_256))
    target = torch.empty(rows, dtype=torch.int64, device="meta")
    arguments = (x, weight, target, None, -100, "mean", 0.0, True, True, False)
    (plan,) = plans_of(BY_NAME["linear_cross_entropy.gradients"], arguments, 90, backward=False)
    assert sum(plan.scratch) < limit


@FULL
def test_a_loss_scale_keeps_float16_gradients_from_underflowing(device):
    x, weight, target, _ = layer(4096, 8, 8192, F16, device)
    grads = [torch.tensor(2.0**16, device=device)]
    arguments = (x, weight.abs(), target, None, -100, "mean", 0.0)
    ours = oracle.backward_of(OP, OP.public, arguments, grads)()
    for got, exact in zip(ours, oracle.expected_gradients(OP, arguments, grads), strict=True):
        assert (got - exact.value).norm() < 0.002 * exact.value.norm()


@FULL
def test_the_bound_allows_for_subnormal_steps_and_for_infinite_logits(device):
    x, weight, target, bias = layer(71, 48, 29_504, F16, device)
    bias[1::2], target = -math.inf, target // 2 * 2
    assert_right(OP, (x, weight, target, bias, -100, "mean", 0.0))


def test_backward_can_run_twice_with_other_gradients(device):
    x, weight, target, bias = layer(56, 40, 97, F32, device)
    loss = ok.linear_cross_entropy(x, weight.requires_grad_(), target, bias)
    first, second = (torch.autograd.grad(n * loss, weight, retain_graph=True)[0] for n in (4, 2))
    assert first.any() and torch.equal(first, 2 * second)


@pytest.mark.parametrize("factor", [1, 4])
@pytest.mark.parametrize("backend", [None, "cuda", pytest.param("triton", marks=FULL)])
def test_the_last_backward_pass_scales_in_place(device, backend, factor):
    x, weight, target, bias = layer(8, 40, 97, F32, device)
    loss = ok.linear_cross_entropy(x, weight.requires_grad_(), target, bias, backend=backend)
    early = loss.grad_fn.saved_tensors[5].detach()
    (plain,) = torch.autograd.grad(loss, weight, retain_graph=True)
    (factor * loss).backward()
    assert plain.any() and torch.equal(weight.grad, factor * plain)
    assert torch.equal(early, weight.grad) and plain.data_ptr() != early.data_ptr()
    # Autograd takes a gradient without a copy only if nothing else refers to it.
    assert weight.grad.data_ptr() == early.data_ptr()


def test_gradients_that_a_caller_can_see_are_not_overwritten():
    x, weight, target, _ = layer(8, 40, 97, F32)
    arguments = (x, weight.requires_grad_(), target, None, -100, "mean", 0.0, False, True, False)
    loss, _, early, _ = torch.ops.opkiln.linear_cross_entropy.gradients(*arguments)
    (4 * loss).backward()
    assert early.any() and torch.equal(weight.grad, 4 * early)


def test_a_target_out_of_range_is_an_error_on_the_cpu():
    x, weight, target, _ = layer(56, 40, 97, F32)
    with pytest.raises(ok.OpkilnError, match="linear_cross_entropy: target 98 is out of range"):
        ok.linear_cross_entropy(x, weight, target.index_fill(0, torch.tensor(55), 98))
