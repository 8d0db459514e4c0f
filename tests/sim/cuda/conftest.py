from pathlib import Path

import pytest

from opkiln.sim.staging import Program
from opkiln.workbench.run.program import Settings, run_simulated


@pytest.fixture
def simulate():
    """Run a program of simulator_only/. Those of programs/ run on a GPU as well."""
    folder = Path(__file__).with_name("simulator_only")
    return lambda name, **settings: run_simulated(Program(folder / name), Settings(**settings))
