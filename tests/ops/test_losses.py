"""What the contracts' cases cannot say of the losses: bad targets, and inputs left alone."""

import pytest
import torch
import torch.nn.functional as F
from helpers import random

import opkiln as ok
from opkiln.backends.checking import checking

FULL = pytest.mark.full


@pytest.mark.parametrize("bad", [7, -1, 2**32 + 1])
def test_a_target_out_of_range_is_an_error_on_the_cpu(bad):
    out = torch.ones(3)
    with pytest.raises(ok.OpkilnError, match=f"target {bad} is out of range for 7 classes"):
        ok.cross_entropy(random(3, 7), torch.tensor([0, -100, bad]), reduction="none", out=out)
    assert out.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "backend", ["cuda", *(pytest.param(name, marks=FULL) for name in ("triton", "bang"))]
)
def test_a_target_out_of_range_spoils_only_its_own_row_on_a_gpu(device, backend):
    device = torch.device("cpu") if backend == "bang" else device
    logits = random(5, 96, device=device).requires_grad_()
    target = torch.tensor([96, 3, -1, 2**32 + 1, -100], device=device)
    with checking():
        loss = ok.cross_entropy(logits, target, reduction="none", backend=backend)
        loss.sum().backward()
    spoiled = [True, False, True, True, False]
    assert loss.isnan().tolist() == logits.grad.isnan().any(1).tolist() == spoiled


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_all_targets_ignored_gives_what_pytorch_gives(device, reduction):
    logits = random(5, 96, device=device).requires_grad_()
    target = torch.full((5,), -100, device=device)
    losses = [f(logits, target, reduction=reduction) for f in (ok.cross_entropy, F.cross_entropy)]
    torch.testing.assert_close(*losses, equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in losses))


def test_the_logits_are_left_alone_so_backward_can_run_twice(device):
    logits = random(5, 96, device=device).requires_grad_()
    before = logits.detach().clone()
    loss = ok.cross_entropy(logits, torch.arange(5, device=device))
    first, second = (torch.autograd.grad(loss, logits, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(logits, before) and torch.equal(first, second)
