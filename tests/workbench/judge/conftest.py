import math
import textwrap
from pathlib import Path

import pytest

from opkiln.sim.staging import Program
from opkiln.workbench.judge import problems, verdict


@pytest.fixture
def judge_small():
    def judge(problem, program, simulate=True, **settings):
        """Judge on the small cases, unless others are given."""
        small = [case for case in problem.cases()[:-1] if math.prod(case.size) < 10_000]
        return verdict.judge(problem, program, simulate, **{"cases": small, **settings})

    return judge


@pytest.fixture
def textbook():
    def program(name, **defines):
        macros = {name.upper().replace("-", "_"): 1, **defines}
        path = Path(__file__).with_name("solutions") / "textbook.cu"
        return Program(path, {macro: str(value) for macro, value in macros.items()})

    return program


@pytest.fixture
def judge_text(tmp_path, judge_small):
    def judge(name, text, suffix=".py", simulate=True, **settings):
        path = tmp_path / f"solution{suffix}"
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return judge_small(problems.named(name), Program(path), simulate, **settings)

    return judge
