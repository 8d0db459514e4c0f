"""Judge every line of a sheet whose last result no longer holds, or that has none."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, NamedTuple

from opkiln.core.errors import OpkilnError
from opkiln.sim.staging import Program
from opkiln.workbench import judge
from opkiln.workbench.batch.pools import LocalPool, RayPool
from opkiln.workbench.batch.results import NOT_JUDGED, Result, ResultsFile
from opkiln.workbench.batch.sheet import Sheet, Submission
from opkiln.workbench.batch.task import Task, not_judged
from opkiln.workbench.judge import dispatch
from opkiln.workbench.verify import accuracy


class Done(NamedTuple):
    line: Submission
    result: Result
    resumed: bool = False


def judge_all(
    sheet: Sheet,
    results: ResultsFile,
    pool: LocalPool | RayPool,
    like: Program,
    settings: Mapping[str, Any],
) -> Iterator[Done]:
    """Yield each submission's outcome as it finishes.

    Every program takes its macros, include folders and architecture from `like`.
    """
    running: dict[Future[dict[str, Any]], tuple[Submission, str, str]] = {}
    repeats: Counter[str] = Counter()
    rules = [like.defines, like.arch, _edition()]
    rules += [settings[name] for name in ("simulate", "site_tolerance", "timed")]

    def record(line: Submission, row: str, key: str, outcome: dict[str, Any]) -> Done:
        own = {"key": key, "row": row, "line": line.number, "problem": line.problem}
        whole = own | {"columns": line.columns, "timeout": settings["seconds"]} | outcome
        result = Result.of(whole)
        is_repeat = results.latest.get(row) == result  # It is not judged, for the same reason.
        if not is_repeat:
            results.add(whole | {"file": line.file})
        return Done(line, result, is_repeat)

    def finished() -> Iterator[Done]:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            error = future.exception()
            yield record(*running.pop(future), not_judged(error) if error else future.result())

    for line in sheet:
        task, refusal = None, {}
        try:
            problem = dispatch.problem_named(line.problem, sheet.path_of(line.problem, "problem"))
            task = Task.of(problem, like.at(sheet.path_of(line.file, "file")), settings)
        except OpkilnError as error:
            refusal = not_judged(error)
        # A row is known by its cells and not by its position, so rows may be reordered freely.
        cells = _digest(line.problem, line.file, line.columns)
        repeats[cells] += 1
        row = _digest(cells, repeats[cells])
        key = _digest(row, task and list(task.sources.values()), rules)
        if (last := results.latest.get(row)) and _still_holds(last, key, settings["seconds"]):
            yield Done(line, last, resumed=True)
        elif task is None:
            yield record(line, row, key, refusal)
        else:
            running[pool.submit(task)] = line, row, key
        if len(running) >= pool.size:
            yield from finished()
    while running:
        yield from finished()


def _still_holds(last: Result, key: str, seconds: float) -> bool:
    had_less_time = last.verdict == "timeout" and last.timeout < seconds
    return last.key == key and last.verdict != NOT_JUDGED and not had_less_time


def _edition() -> str:
    """Return a digest of the code that makes the cases and decides the verdicts."""
    files = [*sorted(Path(judge.__file__).parent.rglob("*.py")), Path(accuracy.__file__)]
    return _digest(*(path.read_text("utf-8") for path in files))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
