"""Run a search: choose the next candidate, decide when to stop, and pick the winner."""

import importlib.util
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from opkiln.core import tuning
from opkiln.core.errors import OpkilnError
from opkiln.core.tuning import Hardware
from opkiln.workbench.process.supervisor import Stopped
from opkiln.workbench.process.worker import Worker
from opkiln.workbench.tune import trials
from opkiln.workbench.tune.journal import Journal
from opkiln.workbench.tune.trials import Job, Trial, Tunable

T = TypeVar("T")
MOST_FOR_EXHAUSTIVE = 200
_FINALISTS = 3
_WORTHWHILE = 0.98  # A winner must take less than this share of the rule's time.
_SECONDS_TO_PREPARE = 600
Space = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class SearchResult:
    tunable: Tunable
    strategy: str
    trials: list[Trial]  # The trial of the variant's own rule comes first.
    resumed: int  # An earlier search ran this many of the trials.
    winner: Trial

    @property
    def size(self) -> int:
        return math.prod(map(len, self.tunable.space.values()))

    @property
    def is_estimate(self) -> bool:
        return not isinstance(self.tunable.target, Hardware)


class Tuner:
    """Runs candidates in one child process, and starts another when one of them has killed it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._worker = Worker()

    def close(self) -> None:
        self._worker.close()

    def tunables(self, job: Job) -> list[Tunable]:
        if not self._worker.is_alive:
            self._worker = Worker()
        return self._worker.ask(_SECONDS_TO_PREPARE, trials.tunables, job)

    def search(
        self,
        job: Job,
        tunable: Tunable,
        budget: float,
        progress: Callable[[list[Trial]], None],
    ) -> SearchResult:
        tuning.read(tuning.file_of(tunable.target))  # A damaged file must raise now.
        journal, deadline = Journal(tunable), time.monotonic() + budget
        done = {_identity(trial.parameters): trial for trial in journal.read()}
        resumed = len(done)
        strategy, candidates = _candidates(tunable.space, done)
        for parameters in itertools.chain([{}], candidates):
            if _identity(parameters) not in done:
                if parameters and time.monotonic() > deadline:
                    break
                done[_identity(parameters)] = trial = self._attempt(job, tunable, parameters)
                journal.add(trial)
                progress(list(done.values()))
            if done[()].status != "ok":
                journal.finish()
                raise OpkilnError(f"{tunable.workload} fails untuned: {done[()].message}")
        else:
            journal.finish()
        rule, *others = sorted(done.values(), key=lambda trial: bool(trial.parameters))
        rule, winner = self._final(job, tunable, rule, others)
        kind = "us" if isinstance(tunable.target, Hardware) else "estimated_us"
        evidence = {kind: winner.microseconds, f"untuned_{kind}": rule.microseconds}
        tuning.save(tunable.key, tunable.target, winner.parameters, **evidence, on=tunable.workload)
        return SearchResult(tunable, strategy, [rule, *others], resumed, winner)

    def _ask(self, job: Job, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        self.tunables(job)  # A new child makes its data here, outside the candidate's time limit.
        return self._worker.ask(seconds, function, job, *arguments)

    def _attempt(self, job: Job, tunable: Tunable, parameters: dict[str, int]) -> Trial:
        try:
            trial = self._ask(job, self._timeout, trials.attempt, tunable.key, parameters)
        except OpkilnError as error:
            late = isinstance(error, Stopped) and error.ending.limit == "time"
            trial = Trial(parameters, "timeout" if late else "failed", message=str(error))
        if trial.status == "failed" and tunable.target.backend in ("cuda", "triton"):
            self._worker.close()  # A fault spoils the GPU's context for good.
        return trial

    def _final(
        self, job: Job, tunable: Tunable, rule: Trial, others: list[Trial]
    ) -> tuple[Trial, Trial]:
        """Time the best few and the variant's own rule again. Return the rule and the winner."""
        finalists = [rule, *ranked(others)[:_FINALISTS]]
        if tunable.target.backend != "bang":
            chosen = [trial.parameters for trial in finalists]
            times = self._ask(job, _SECONDS_TO_PREPARE, trials.rematch, tunable.key, chosen)
            finalists = [replace(f, microseconds=t) for f, t in zip(finalists, times, strict=True)]
        rule, best = finalists[0], ranked(finalists)[0]
        return rule, best if _cost(best) < _WORTHWHILE * _cost(rule) else rule


def ranked(all_trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that succeeded, fastest first."""
    return sorted((trial for trial in all_trials if trial.status == "ok"), key=_cost)


def _cost(trial: Trial) -> float:
    return math.inf if trial.microseconds is None else trial.microseconds


def _identity(parameters: Mapping[str, int]) -> tuple[Any, ...]:
    return tuple(sorted(parameters.items()))


def _candidates(space: Space, done: Mapping[Any, Trial]) -> tuple[str, Iterator[dict[str, int]]]:
    """Return the strategy's name, and an iterator over its candidates.

    The caller must add each candidate's trial to `done` before it asks for the next.
    """
    everything = [
        dict(zip(space, each, strict=True)) for each in itertools.product(*space.values())
    ]
    # In random order, even a search that is cut short samples the whole space.
    random.Random(0).shuffle(everything)
    if len(everything) <= MOST_FOR_EXHAUSTIVE:
        return "exhaustive", iter(everything)
    if importlib.util.find_spec("optuna") is None:
        return "random (opkiln's `tune` extra brings Optuna)", iter(everything)
    return "Optuna", _guided(space, done, everything)


def _guided(
    space: Space, done: Mapping[Any, Trial], everything: list[dict[str, int]]
) -> Iterator[dict[str, int]]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    choices: Any = {n: optuna.distributions.CategoricalDistribution(v) for n, v in space.items()}

    def tell(trial: Trial) -> None:
        value = min(_cost(trial), 100 * _cost(done[()]))
        past = optuna.trial.create_trial(
            params=trial.parameters, distributions=choices, value=value
        )
        study.add_trial(past)

    for trial in list(done.values()):
        if trial.parameters in everything:
            tell(trial)
    untried = [each for each in everything if _identity(each) not in done]
    while untried:
        asked = study.ask(choices)
        study.tell(asked, state=optuna.trial.TrialState.FAIL)  # `tell` records what really ran.
        # Optuna often proposes a candidate again, so the nearest untried one is run instead.
        chosen = min(untried, key=lambda each: sum(each[n] != asked.params[n] for n in space))
        untried.remove(chosen)
        yield chosen
        tell(done[_identity(chosen)])
