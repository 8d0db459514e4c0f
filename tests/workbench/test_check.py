"""What `opkiln check` reports beside failures."""

import json

import pytest
import torch
from helpers import BY_NAME, opkiln_command


@pytest.fixture
def silu_that_pytorch_refuses():
    """Its reference works only in float64, as the oracle, and not as the peer."""
    op = BY_NAME["silu"]
    reference = op.reference

    def only_in_float64(x):
        if x.dtype != torch.float64:
            raise RuntimeError("no kernel for these strides")
        return reference(x)

    object.__setattr__(op, "reference", only_in_float64)
    yield op
    object.__setattr__(op, "reference", reference)


def test_a_comparison_that_pytorch_refuses_is_reported(silu_that_pytorch_refuses, fewer_cases):
    fewer_cases(silu_that_pytorch_refuses)
    command = "check", "silu", "--backend", "cpu", "--dtype", "f32"
    document = json.loads(opkiln_command(*command, "--json").stdout)
    default, *named = document["results"]
    assert document["ok"] and len(default["not_compared"]) == 2 * default["passed"] > 0
    assert {each["direction"] for each in default["not_compared"]} == {"forward", "backward"}
    assert named and not any(record["not_compared"] for record in named)
    assert "PyTorch raised; for example: no kernel for" in opkiln_command(*command).stdout
