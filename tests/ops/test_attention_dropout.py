"""Dropout's draws. The contract's cases show that every kernel and its gradient make the same."""

import math

import pytest
import torch
from helpers import qkv
from torch.utils.checkpoint import checkpoint

import opkiln as ok


def kept(device, rate, heads=(2, 3), length=256):
    """Tell which weights survive: all are equal, and v is the identity."""
    q = torch.zeros(*heads, length, 8, device=device)
    v = torch.eye(length, device=device).expand(*heads, length, length)
    weights = ok.attention(q, q, v, dropout_p=rate) * length * (1 - rate)
    torch.testing.assert_close(weights, weights.round(), atol=1e-4, rtol=0)
    return weights.round()


def assert_uncorrelated(a, b):
    correlation = torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1]
    assert correlation.abs() < 4.5 / math.sqrt(a.numel())


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate(device, rate):
    torch.manual_seed(0)
    mask = kept(device, rate)
    for dims in ((0, 1, 2, 3), (0, 1, 2), (0, 1, 3), (2, 3)):
        count = math.prod(mask.shape[dim] for dim in dims)
        error = (mask.mean(dims) - (1 - rate)).abs().max()
        assert error < 4.5 * math.sqrt(rate * (1 - rate) / count)


def test_heads_calls_and_neighbours_are_independent(device):
    torch.manual_seed(0)
    first, second = kept(device, 0.5), kept(device, 0.5)
    assert_uncorrelated(first, second)

    for dim, shifts in ((0, [1]), (1, [1]), (2, [1, 2, 8, 16]), (3, [1, 2, 8, 16])):
        for shift in shifts:
            length = first.shape[dim] - shift
            assert_uncorrelated(first.narrow(dim, 0, length), first.narrow(dim, shift, length))


def test_the_seed_decides(device):
    torch.manual_seed(5)
    first = kept(device, 0.3, length=32)
    torch.manual_seed(5)
    assert torch.equal(first, kept(device, 0.3, length=32))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_draws_the_same(device, use_reentrant):
    def results(function):
        torch.manual_seed(0)
        leaves = [x.to(device).requires_grad_() for x in qkv((2,), 20, 30, 8)]
        function(*leaves).square().sum().backward()
        return [x.grad for x in leaves]

    def attend(*leaves):
        return ok.attention(*leaves, dropout_p=0.4)

    again = results(lambda *leaves: checkpoint(attend, *leaves, use_reentrant=use_reentrant))
    torch.testing.assert_close(again, results(attend))


@pytest.mark.gpu
@pytest.mark.caching
def test_each_replay_of_a_graph_draws_anew():
    q, k, v = (x.cuda() for x in qkv((2,), 200, 200, 64, torch.bfloat16))
    ok.attention(q, k, v, dropout_p=0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ok.attention(q, k, v, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert (first != out).float().mean() > 0.9
