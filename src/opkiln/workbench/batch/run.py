"""Judge every line of a sheet that has no result yet."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from opkiln.core.errors import OpkilnError
from opkiln.sim.staging import Program
from opkiln.workbench.batch.pools import LocalPool, RayPool
from opkiln.workbench.batch.results import ResultsFile
from opkiln.workbench.batch.sheet import Sheet, Submission
from opkiln.workbench.batch.task import NOT_JUDGED, Task, not_judged


class Done(NamedTuple):
    line: Submission
    verdict: str
    message: str = ""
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
    running: dict[Future[dict[str, Any]], tuple[Submission, str]] = {}
    repeats: Counter[str] = Counter()

    def record(line: Submission, key: str, result: dict[str, Any]) -> Done:
        own = {"key": key, "line": line.number, "problem": line.problem, "columns": line.columns}
        results.add(own | result | {"file": line.file})
        return Done(line, result["verdict"], result["message"])

    def finished() -> Iterator[Done]:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            line, key = running.pop(future)
            error = future.exception()
            result = not_judged(error) if error else future.result()
            if result["verdict"] == NOT_JUDGED:  # The cause may pass, so a later run retries.
                key = _digest(key, result["message"])
            if key in results.verdicts:
                yield Done(line, NOT_JUDGED, result["message"], resumed=True)
            else:
                yield record(line, key, result)

    for line in sheet:
        task, refusal = None, {}
        try:
            task = Task.of(line.problem, like.at(sheet.path_of(line)), settings)
        except OpkilnError as error:
            refusal = not_judged(error)
        # The key covers the row's cells and its files' text, but not its position. So rows may be
        # reordered freely, and a file that has been mended is judged again.
        texts = list(task.sources.values()) if task else None
        content = _digest(line.problem, line.file, line.columns, texts, like.defines, like.arch)
        repeats[content] += 1
        key = _digest(content, repeats[content])
        if key in results.verdicts:
            yield Done(line, results.verdicts[key], refusal.get("message", ""), resumed=True)
        elif task is None:
            yield record(line, key, refusal)
        else:
            running[pool.submit(task)] = line, key
        if len(running) >= pool.size:
            yield from finished()
    while running:
        yield from finished()


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
