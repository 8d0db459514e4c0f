import textwrap

import pytest

from opkiln.sim.staging import Program
from opkiln.workbench.run import Settings, run_simulated


@pytest.fixture
def simulate(tmp_path):
    """Run some text as program.cu. Its first line, after the leading newline, is line 1."""

    def run(text, **settings):
        path = tmp_path / "program.cu"
        path.write_text(textwrap.dedent(text).removeprefix("\n"))
        return run_simulated(Program(path), Settings(**settings))

    return run
