"""`opkiln judge --batch`."""

import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

from opkiln.cli.common import print_json, with_progress
from opkiln.sim.staging import Program
from opkiln.workbench.batch.pools import LocalPool, RayPool
from opkiln.workbench.batch.results import NOT_JUDGED, ResultsFile
from opkiln.workbench.batch.run import judge_all
from opkiln.workbench.batch.sheet import Sheet

_MOST_TOLD = 20
# fast_p is the share of all rows that are right and over p times as fast as PyTorch.
_FAST_P = (0, 0.5, 0.8, 1, 1.5, 2)


def judge_batch(
    like: Program,
    destination: Path | None,
    jobs: int | None,
    ray: str | None,
    settings: dict[str, Any],
    as_json: bool,
) -> int:
    """Judge the CSV file `like.path` with the macros of `like`, and return the exit status."""
    sheet, simulate = Sheet(like.path), settings["simulate"]
    counts: Counter[str] = Counter()
    resumed = partial = 0
    speedups = []
    with (
        ResultsFile(destination or like.path.with_suffix(".results.jsonl")) as results,
        closing(RayPool(ray, jobs, simulate) if ray else LocalPool(jobs, simulate)) as pool,
    ):
        work = judge_all(sheet, results, pool, like, settings)
        for done in with_progress(work, lambda each: each.line.file, sheet.count):
            result = done.result
            counts[result.verdict] += 1
            partial += result.is_partial
            speedups += [result.speedup] if result.speedup and result.verdict == "accepted" else []
            resumed += done.resumed
            if result.verdict == NOT_JUDGED and counts[NOT_JUDGED] <= _MOST_TOLD:
                print(f"{like.path}:{done.line.number}: {result.message}", file=sys.stderr)
    fast_p = {f"{p:g}": sum(each > p for each in speedups) / sheet.count for p in _FAST_P}
    fast_p = fast_p if speedups else {}
    if as_json:
        print_json(
            verdicts=counts,
            resumed=resumed,
            partly_checked=partial,
            fast_p=fast_p,
            results=str(results.path),
        )
    else:
        print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
        if partial:
            print(f"{partial} of the accepted had cases that were too large to check; see left_out")
        if fast_p:
            print(", ".join(f"fast_{p} {share:.0%}" for p, share in fast_p.items()))
        aside = f"; {resumed} were there" if resumed else ""
        print(f"The results are in {results.path}{aside}")
    return 2 if NOT_JUDGED in counts else int(set(counts) != {"accepted"})
