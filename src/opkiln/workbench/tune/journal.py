"""Keep the trials of an unfinished search, one JSON object a line, so that it can resume."""

import contextlib
import hashlib
import json
from dataclasses import asdict

import opkiln
from opkiln.core import tuning
from opkiln.workbench.tune.trials import Trial, Tunable

_FORMAT = 1


class Journal:
    def __init__(self, tunable: Tunable) -> None:
        identity = repr((opkiln.__version__, _FORMAT, *tunable))
        name = hashlib.sha256(identity.encode()).hexdigest()[:24]
        self._file = tuning.tuning_dir() / "searches" / f"{name}.jsonl"

    def read(self) -> list[Trial]:
        """Return the saved trials. A line that a kill cut short is skipped, and so is run again."""
        trials = []
        with contextlib.suppress(OSError):
            for line in self._file.read_bytes().splitlines():
                with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
                    trial = Trial(**json.loads(line)["trial"])
                    is_timed = isinstance(trial.microseconds, float)
                    values = trial.parameters.values()
                    if is_timed == (trial.status == "ok") and all(type(v) is int for v in values):
                        trials.append(trial)
        return trials

    def add(self, trial: Trial) -> None:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a") as file:
                file.write("\n" + json.dumps({"format": _FORMAT, "trial": asdict(trial)}))
        except OSError as error:
            raise tuning.unwritable(error) from error

    def finish(self) -> None:
        self._file.unlink(missing_ok=True)
