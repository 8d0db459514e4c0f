"""Run a solution and its problem's reference in two processes, and reach a verdict."""

import contextlib
import copy
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from opkiln.core.errors import CompileError, OpkilnError
from opkiln.sim.staging import Program, read_source
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.judge import speed
from opkiln.workbench.judge.formats import contestant, referee
from opkiln.workbench.judge.formats.contestant import Attempt
from opkiln.workbench.judge.formats.format import Format, Plan, Sizes, Trial
from opkiln.workbench.judge.formats.referee import Ruling, Traits
from opkiln.workbench.judge.judgement import CHEATS, Judgement
from opkiln.workbench.judge.runner import finding_at_stop
from opkiln.workbench.judge.solution import check_syntax
from opkiln.workbench.process.supervisor import Stopped
from opkiln.workbench.process.worker import Worker
from opkiln.workbench.user_code.loading import python

T = TypeVar("T")
# These budgets count the elements and multiply-adds of the reference.
_WORK = {"cuda": 1 << 21, "triton": 1 << 19, "pytorch": 1 << 21}
_SECOND_CHANCE = 16  # A solution that fails when shrunk gets this many times the budget.
_SECONDS_FOR_THE_REFERENCE = 600
_EXTENSION = re.compile(r"\bcpp_extension\b.*__global__|__global__.*\bcpp_extension\b", re.DOTALL)


def judge(
    problem: Format,
    program: Program,
    simulate: bool = False,
    seconds: float = 60,
    timed: bool | None = None,
    compiled: bool = False,
    site_tolerance: bool = False,
) -> Judgement:
    """Judge a solution as `judge.verdict.judge` does."""
    path = program.path
    if path.suffix.lower() != ".py":
        raise OpkilnError(f"cannot judge {path}: a solution to {problem.path} is a .py file")
    if compiled:
        raise OpkilnError(
            "--compile is for the built-in problems; compile the reference in its file"
        )
    text, on_gpu = read_source(path), not simulate and torch.cuda.is_available()
    language = "cuda" if _EXTENSION.search(text) else python.language_of(text)
    judgement = Judgement(str(problem.path), str(path), language, not on_gpu)
    with scratch_folder() as folder, contextlib.ExitStack() as workers:
        contest = _Contest(problem, program, seconds, site_tolerance, on_gpu, folder, workers)
        try:
            check_syntax(path)
            judgement = contest.judged(judgement, on_gpu and timed is not False)
        except CompileError as error:
            judgement.fail("compile-error", str(error))
    judgement.check_supported()
    return judgement


@dataclass
class _Contest:
    problem: Format
    program: Program
    seconds: float
    site_tolerance: bool
    on_gpu: bool
    folder: Path
    workers: contextlib.ExitStack

    def __post_init__(self) -> None:
        self._referee = self.workers.enter_context(Worker())
        self._contestant: Worker | None = None
        self._traits = Traits(False, False, False)

    def _ask_referee(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return self._referee.ask(_SECONDS_FOR_THE_REFERENCE, function, *arguments)
        except (Stopped, CompileError) as error:
            raise OpkilnError(f"the reference of {self.problem.path} cannot run: {error}") from None

    def judged(self, blank: Judgement, timed: bool) -> Judgement:
        self._ask_referee(referee.start, self.problem, self.on_gpu, self.program.arch)
        checked, benchmarks = self.problem.published()
        work = _WORK[blank.language]
        plan = Plan(checked) if self.on_gpu else self._ask_referee(referee.plan, work)
        self._traits = self._ask_referee(referee.traits, Trial(plan.sizes[0], 0, 0))
        judgement = self._on(plan, blank)
        has_failed = judgement.verdict in ("wrong-answer", "runtime-error")
        has_cheated = any(f.kind in CHEATS and f.severity == "error" for f in judgement.findings)
        if has_failed and plan.is_shrunk and not has_cheated:
            larger = self._ask_referee(referee.plan, work * _SECOND_CHANCE)
            if larger.sizes != plan.sizes:
                first, judgement = judgement, self._on(larger, blank)
                if judgement.verdict == "accepted":
                    judgement.warn("fixed-size", f"it fails at {first.case}: {first.message}")
        if judgement.verdict == "accepted":
            self._check_kernels(judgement)
        if judgement.verdict == "accepted" and timed:
            self._time(judgement, benchmarks)
        if self._contestant:
            judgement.keep_output(self._contestant.printed())
        return judgement

    def _on(self, plan: Plan, blank: Judgement) -> Judgement:
        """Try each size twice with new weights and data, and the first with signed data too."""
        judgement = replace(copy.deepcopy(blank), left_out=list(plan.left_out))
        trials = [Trial(sizes, seed, seed) for seed, sizes in enumerate(plan.sizes)]
        trials.insert(
            1, Trial(plan.sizes[0], len(trials), len(trials), self._traits.takes_signed_data)
        )
        judgement.cases = len(trials)
        for trial in trials:
            self._try(judgement, trial)
            if judgement.verdict != "accepted" and not judgement.site_accepts:
                break
        if self._traits.is_random:
            judgement.warn("random-reference", "the reference is random, so dropout was turned off")
        return judgement

    def _attempt(self, trial: Trial) -> Attempt:
        if not (self._contestant and self._contestant.is_alive):
            self._contestant = self.workers.enter_context(Worker())
            given = self.problem, self.program.path, self.on_gpu, self.program.arch
            self._contestant.ask(_SECONDS_FOR_THE_REFERENCE, contestant.start, *given)
        keeps = not (self.problem.may_change_inputs or self._traits.changes_inputs)
        return self._contestant.ask(self.seconds, contestant.run, trial, self.folder / "got", keeps)

    def _try(self, judgement: Judgement, trial: Trial) -> tuple[Attempt, Ruling] | None:
        """Make one call, and put its outcome into the judgement. Return it if it is right."""
        trial = trial._replace(without_dropout=self._traits.is_random)
        label = self.problem.label(trial.sizes) + ", signed values" * trial.is_signed

        def fail(verdict: str, message: str, is_close: bool = False) -> None:
            if judgement.verdict == "accepted":
                judgement.case = label + ", while it was timed" * trial.is_timed
                judgement.fail(verdict, message)
            judgement.site_accepts = is_close

        try:
            attempt = self._attempt(trial)
        except Stopped as stopped:
            judgement.note([finding_at_stop(self.program.path, stopped)])
            fail(judgement.verdict_at(stopped), str(stopped))
            return None
        if self.site_tolerance:  # The site lets a solution choose its precision.
            attempt.findings = [
                each for each in attempt.findings if each.kind != "reduced-precision"
            ]
        judgement.note(attempt.findings)
        judgement.kernels = judgement.kernels or dict(attempt.kernels)
        judgement.operators = judgement.operators or dict(attempt.operators)
        if error := next((each for each in attempt.findings if each.severity == "error"), None):
            verdict = "wrong-answer" if error.kind in CHEATS else "runtime-error"
            fail(verdict, f"{error.kind}: {error.message}")
            return None
        ruling = self._ask_referee(referee.rule_on, trial, self.folder / "got")
        if ruling.is_degenerate:
            judgement.warn(
                "degenerate", "the right result is all but constant, so it proves little"
            )
        if wrong := ruling.by_site if self.site_tolerance else ruling.by_rule:
            fail("wrong-answer", wrong, is_close=not ruling.by_site)
            return None
        if ruling.by_site:
            judgement.site_accepts = False
            judgement.warn(
                "site-tolerance", f"the site would refuse it at {label}: {ruling.by_site}"
            )
        if judgement.verdict == "accepted" and not trial.is_timed:
            judgement.passed += 1
            judgement.largest = self.problem.label(trial.sizes)
        return attempt, ruling

    def _check_kernels(self, judgement: Judgement) -> None:
        if judgement.kernels:
            return
        if judgement.language == "pytorch":
            return judgement.warn("no-kernel", "it has no kernel, so PyTorch does all the work")
        judgement.fail_for_idle_kernels()

    def _time(self, judgement: Judgement, benchmarks: Sequence[Sizes]) -> None:
        judgement.note_streams(read_source(self.program.path))
        for sizes in benchmarks:
            readings, rivals = [], []
            for _ in range(speed.ROUNDS):
                trial = Trial(sizes, secrets.randbits(30), 0, is_timed=True)
                if not (outcome := self._try(judgement, trial)) or not outcome[0].reading:
                    judgement.site_accepts = False
                    return
                readings.append(outcome[0].reading)
                rivals.append((ruling := outcome[1]).microseconds)
            # Only the result is sure to be moved, since an input may be partly unread.
            floor = ruling.nbytes / speed.peak_bandwidth(torch.device("cuda")) * 1e6
            try:
                timing = speed.summary(
                    self.problem.label(sizes), readings, {"PyTorch": rivals}, floor, floor
                )
            except speed.Refused as refusal:
                judgement.case = f"{refusal.case}, while it was timed"
                return judgement.fail("wrong-answer", str(refusal))
            judgement.add_timing(timing)
