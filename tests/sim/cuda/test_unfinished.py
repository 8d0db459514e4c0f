"""Work that is used before its wait, and what the simulator does not model."""

from pathlib import Path

import pytest
from helpers import marked_findings

from opkiln.sim.staging import Program
from opkiln.workbench.run.program import Settings, run_simulated

SOURCE = Path(__file__).with_name("simulator_only") / "unfinished.cu"
CASES = marked_findings(SOURCE)
pytestmark = pytest.mark.usefixtures("built_once")


@pytest.mark.parametrize("name", CASES)
def test_findings_are_those_marked(name):
    assert bool(CASES[name]) != name.startswith("right_")
    outcome = run_simulated(Program(SOURCE, arch=90), Settings([name]))
    assert [(f.kind, f.severity, f.line) for f in outcome.report.findings] == CASES[name], outcome
    assert {f.file for f in outcome.report.findings} <= {str(SOURCE)}
    assert outcome.ok == name.startswith("right_"), outcome
    assert outcome.status == 0 or name == "unknown_call", outcome


@pytest.mark.full
def test_code_that_needs_a_newer_card_is_told_the_flag():
    assert run_simulated(Program(SOURCE), Settings(["right_streams"])).ok
    (finding,) = run_simulated(Program(SOURCE), Settings(["right_wgmma"])).report.findings
    assert finding.kind == "unsupported" and "--arch sm_90" in finding.hint
