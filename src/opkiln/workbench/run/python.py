"""Run a Python script, module or notebook in a child process, with a real or a simulated GPU."""

import json
import pickle
import sys
from dataclasses import replace
from pathlib import Path

from opkiln.core.errors import OpkilnError
from opkiln.sim.report import Finding, Report
from opkiln.sim.staging import read_source
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.process import supervisor
from opkiln.workbench.run import notebook
from opkiln.workbench.run.program import Outcome, Settings, outcome_of

SUFFIXES = (".py", ".ipynb")
SECONDS = 3600  # A test suite, with its builds, needs far longer than a CUDA program.


def run_python(
    target: Path | str, arch: int | None, simulated: bool, settings: Settings
) -> Outcome:
    """`target` is a file, or the name of a module."""
    if isinstance(target, Path):
        notebook.cells_of(target) if notebook.is_notebook(target) else read_source(target)
    elif not all(part.isidentifier() for part in target.split(".")):
        raise OpkilnError(f"-m takes the name of a module, such as pytest, got {target!r}")
    with scratch_folder() as folder:
        (news := folder / "news").touch()
        request = {
            "target": str(target),
            "is_module": isinstance(target, str),
            "arguments": list(settings.arguments),
            "device": [arch, settings.check, settings.seed % 2**64] if simulated else None,
            "news": str(news),
            "series": str(folder / "series") if settings.count else None,
        }
        # With -P, a file of the user's cannot shadow a module that the child needs to start.
        command = [
            sys.executable,
            "-P",
            "-u",
            "-m",
            f"{__package__}.python_child",
            json.dumps(request),
        ]
        environment = {"PYTHONIOENCODING": "utf-8"}  # Its output is read as such.
        ending = supervisor.run_child(command, environment, settings.seconds, settings.echo)
        rows = [json.loads(row) for row in news.read_text("utf-8").split("\n")[:-1]]
        counted = folder / "series"
        series = pickle.loads(counted.read_bytes()) if counted.exists() else ()
    report = Report(tuple(Finding(**row) for row in rows if isinstance(row, dict)), series=series)
    notes = [row for row in rows if isinstance(row, str)]
    return replace(outcome_of(ending, settings, report), notes=notes)
