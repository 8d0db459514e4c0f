"""Build and run a whole program, on the hardware or in its simulator."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from opkiln.core.errors import CompileError
from opkiln.sim.bang import build as bang_build
from opkiln.sim.cuda import build as cuda_build
from opkiln.sim.cuda import nvcc
from opkiln.sim.cuda.cards import DEFAULT_ARCH
from opkiln.sim.cuda.cost import CostModel, KernelEstimate
from opkiln.sim.cuda.journal import Event, read_journal
from opkiln.sim.report import Counting, Report, read_report
from opkiln.sim.staging import Program, stage, staged_text
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.process import supervisor
from opkiln.workbench.run.progress import showing_progress
from opkiln.workbench.support.toolchains import gpu_arch


@dataclass(frozen=True)
class Settings:
    arguments: Sequence[str] = ()
    seconds: float = 60
    echo: bool = False
    # The other fields apply only to a simulator.
    check: bool = True
    count: int = Counting.NONE  # True counts every block.
    seed: int = 0
    journal: bool = False


@dataclass(frozen=True)
class Outcome:
    status: int | None  # This is the exit status, or None if the program did not compile.
    problem: str | None  # This says why the run failed, apart from any findings.
    stdout: str = ""
    stderr: str = ""
    report: Report = Report()  # noqa: RUF009 (it is frozen)
    events: Sequence[Event] = ()
    notes: Sequence[str] = ()  # These say what was not checked.
    estimates: Sequence[KernelEstimate] = ()  # A CUDA program has these if it was counted.

    @property
    def ok(self) -> bool:
        return self.problem is None and not self.report.errors

    def record(self) -> dict[str, Any]:
        report = self.report
        return {
            "ok": self.ok,
            "status": self.status,
            "problem": self.problem,
            "stdout": self.stdout,
            "stderr": self.stderr,
            "findings": list(map(asdict, report.findings)),
            "counters": [*map(asdict, report.traffic), *map(asdict, report.lines)],
            "kernels": [
                *({**asdict(k), "task_type": k.task_type} for k in report.kernels),
                *map(asdict, self.estimates),
            ],
            "samples": list(map(asdict, report.samples)),
            "notes": self.notes,
        }


def run_simulated(program: Program, settings: Settings) -> Outcome:
    check = settings.check or bool(settings.count)
    builder = bang_build if program.is_bang else cuda_build
    count, rates = Counting(settings.count), {}
    if check and not program.is_bang and _reads_events(program):
        count = count or Counting.FOR_EVENTS
        numbers_of_card = CostModel(program.arch or DEFAULT_ARCH).rates
        rates["OPKILN_SIM_RATES"] = " ".join(map(str, numbers_of_card))
    program = replace(program, is_counted=bool(count))
    try:
        image = builder.build_program(program, check)
    except CompileError as error:
        return Outcome(None, str(error))
    with scratch_folder() as folder:
        executable, report = folder / "program", folder / "report"
        (folder / builder.RUNTIME.name).write_bytes(builder.RUNTIME.image())
        _write_executable(executable, image)
        journal = folder / "journal"
        report.touch()
        journal.touch()
        numbers = (int(check), int(count), settings.seed % 2**64, supervisor.most_memory())
        environment = {
            "OPKILN_SIM_SETTINGS": " ".join(map(str, numbers)),
            "OPKILN_SIM_REPORT": str(report),
            **rates,
            **({"OPKILN_SIM_JOURNAL": str(journal)} if settings.journal else {}),
        }
        if settings.echo and not program.is_bang:
            environment["OPKILN_SIM_PROGRESS"] = str(folder / "progress")
        with (
            showing_progress(folder / "progress")
            if "OPKILN_SIM_PROGRESS" in environment
            else nullcontext()
        ):
            ending = supervisor.run_child(
                [executable, *settings.arguments], environment, settings.seconds, settings.echo
            )
        found = read_report(report.read_text("utf-8", "replace"), image)
        events = read_journal(journal.read_text("utf-8", "replace"), image)
    if ending.status:  # A program that gives up need not free its memory.
        found = replace(found, findings=tuple(f for f in found.findings if f.kind != "leak"))
    estimates = [CostModel(program.arch or DEFAULT_ARCH).estimate(each) for each in found.series]
    outcome = outcome_of(ending, settings, found)
    return replace(outcome, events=events, notes=_notes(program, found), estimates=estimates)


def _write_executable(path: Path, image: bytes) -> None:
    """Linux runs no file that is open for writing, so another process writes this one.

    A child that another thread starts holds our open files for a moment, even once we close them.
    """
    script = "import sys; f = open(sys.argv[1], 'wb'); f.write(sys.stdin.buffer.read()); f.close()"
    command = [sys.executable, "-I", "-S", "-c", script, str(path)]
    writer = subprocess.run(command, input=image, capture_output=True, check=False)
    if writer.returncode:
        raise OSError(os.fsdecode(writer.stderr).strip().rpartition("\n")[2])
    path.chmod(0o700)


def _reads_events(program: Program) -> bool:
    return any("cudaEventElapsedTime" in staged_text(unit) for unit in program.units())


def _notes(program: Program, report: Report) -> list[str]:
    notes = list(map(str, report.samples))
    if notes:
        notes.append(
            "those are the first blocks, the last, and a sample that --seed picks; reads of "
            "unwritten memory were not looked for from there on. --counters checks every block"
        )
    if report.reads_events and program.is_counted:
        notes.append(
            f"the times between events are estimates for sm_{program.arch or DEFAULT_ARCH} from a "
            "cost model, and leave out the host's own work; the host's clocks time the simulation"
        )
    elif report.reads_events:
        notes.append("events timed the simulation; without --no-check they estimate a GPU's times")
    if not program.is_bang and (reason := nvcc.why_not_asked(program)):
        notes.append(f"whether nvcc accepts this program was not checked: {reason}")
    return notes


def run_on_hardware(program: Program, settings: Settings) -> Outcome:
    with scratch_folder() as folder:
        try:
            if program.is_bang:
                executable = _build_with_cncc(program, folder)
            else:
                executable = nvcc.build_program(program, gpu_arch() or DEFAULT_ARCH, folder)
        except CompileError as error:
            return Outcome(None, str(error))
        ending = supervisor.run_child(
            [executable, *settings.arguments], {}, settings.seconds, settings.echo
        )
    return outcome_of(ending, settings, Report())


def _build_with_cncc(program: Program, folder: Path) -> Path:
    from opkiln.backends.bang.cncc import real_compiler  # The backends import PyTorch.

    cncc, executable = real_compiler(), folder / "program"
    assert cncc
    cncc.build(stage(program, folder), executable, program.arch or bang_build.ARCH)
    return executable


def outcome_of(ending: supervisor.Ending, settings: Settings, report: Report) -> Outcome:
    if ending.limit:
        reason = supervisor.limit_in_words(ending.limit, settings.seconds)
        aside = " (--no-check needs less)" if ending.limit == "memory" else ""
        problem = f"the program was stopped: {reason}{aside}"
    elif ending.status < 0:
        problem = f"the program crashed: {signal.strsignal(-ending.status)}"
    else:
        problem = f"the program exited with status {ending.status}" if ending.status else ""
    return Outcome(ending.status, problem or None, ending.stdout, ending.stderr, report)
