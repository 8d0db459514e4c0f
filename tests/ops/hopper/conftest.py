"""Hopper's kernels in the simulator, with every access checked."""

import pytest
import torch

from opkiln.backends import runtime_for
from opkiln.backends.checking import checking
from opkiln.core.packing import lay_out
from opkiln.dispatch.direct import forget_plans
from opkiln.workbench.support.cards import simulating


@pytest.fixture
def hopper(request, monkeypatch):
    """The simulated runtime, as an sm_90 card. A warning fails the test, as an error does.

    It has 4 SMs, so that a block meets several tiles; `@pytest.mark.processors(n)` gives it n.
    `launched` lists the kernels that use TMA or three-part products.
    """
    mark = request.node.get_closest_marker("processors")
    runtime = runtime_for("cuda", torch.device("cpu"))
    launched, operands = [], runtime.operands

    def record(step, addresses):
        if lay_out(step.arguments).maps or "Bf16x3" in step.source.entry:
            launched.append(step.source.entry.partition("<")[0])
        return operands(step, addresses)

    monkeypatch.setattr(runtime, "operands", record)
    monkeypatch.setattr(runtime, "launched", launched, raising=False)
    with simulating(90, mark.args[0] if mark else 4), checking() as reports:
        yield runtime
    assert not [str(finding) for report in reports for finding in report.findings]


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request):
    """The simulated runtime, or None for a real card."""
    if request.param == "simulated":
        return request.getfixturevalue("hopper")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    forget_plans()
    request.addfinalizer(forget_plans)
    return None
