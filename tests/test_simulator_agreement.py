"""What can be checked without a GPU of the scripts that compare the simulator with one."""

import dataclasses
import importlib

import pytest
from helpers import ROOT

from opkiln.backends.cuda.simulated import SimulatedCuda


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_an_h100_launches_the_kernels_that_the_simulator_does(script):
    """Otherwise their counters could not be compared, and the time on the GPU would be wasted."""
    simulated = SimulatedCuda.target
    rungs = list(script("observe_gpu").rungs("cpu"))
    assert {rung.op.name for rung in rungs} == {"transpose", "softmax"}
    for rung in rungs:
        assert rung.launches(dataclasses.replace(simulated, arch=90)) == rung.launches(simulated)


def test_a_run_that_was_cut_short_is_refused_with_what_it_lacks(script):
    left_out, *others = sorted(script("observe_gpu").sanitizer_cases())
    findings = {name: {} for name in others}
    with pytest.raises(SystemExit, match=f"lacks {left_out}, programs$"):
        script("simulator_agreement").compare({"ladders": {}, "example": {}, "findings": findings})
