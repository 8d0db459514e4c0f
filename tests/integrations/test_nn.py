"""`ok.nn`."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import random
from integrations.small_models import X, assert_alike, kernels_run
from torch import nn

import opkiln as ok


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(
    "name, arguments",
    [("Linear", (12, 5)), ("MaxPool2d", (3, 2, 1)), ("Softmax", (2,)), ("Softmax", ())],
)
def test_modules_stand_in_for_pytorchs(device, name, arguments):
    ours, theirs = (getattr(of, name)(*arguments).to(device) for of in (ok.nn, nn))
    ours.load_state_dict(theirs.state_dict())
    x = random(2, 3, 9, 12, device=device)
    assert_alike(pickle.loads(pickle.dumps(ours)), theirs, x)
    assert isinstance(ours, type(theirs)) and kernels_run(lambda: ours(x))


def test_gated_modules():
    a, b = X.chunk(2, -1)
    for ours, expected in [(ok.nn.SwiGLU(), F.silu(a) * b), (ok.nn.GEGLU(), a * F.gelu(b))]:
        torch.testing.assert_close((ours(X), ours(a, b)), (expected, expected))
