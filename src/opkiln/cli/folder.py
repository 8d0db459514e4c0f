"""`opkiln judge DIR`."""

import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.text import Text

from opkiln.cli.common import console, print_json, table, with_progress
from opkiln.core.errors import OpkilnError
from opkiln.sim.staging import Program
from opkiln.workbench.batch.results import NOT_JUDGED
from opkiln.workbench.judge import dispatch
from opkiln.workbench.judge import folder as folders
from opkiln.workbench.judge import problems as catalogue
from opkiln.workbench.judge.formats.gpu_mode import TASK_FILE
from opkiln.workbench.judge.problem import Problem


def judge_folder(like: Program, settings: dict[str, Any], as_json: bool) -> int:
    folder = like.path
    if folder.suffix.lower() == ".py" or os.path.isfile(folder / TASK_FILE):  # noqa: PTH113
        raise OpkilnError(f"give PROBLEM FILE; {folder} can be only one of the two")
    if not folder.is_dir():
        wanted = "FILE" if catalogue.find(str(folder)) else "a folder, or PROBLEM FILE"
        raise OpkilnError(f"{folder} is not a folder; give {wanted}")
    found = list(folders.solutions_in(folder))
    named = [(problem, path) for problem, path in found if problem]
    if not named:
        raise OpkilnError(f"no file in {folder} is named after a problem; see `problems --init`")
    shown = with_progress(named, lambda each: each[1].name)
    rows = [_row(problem, like.at(path), settings) for problem, path in shown]
    absent = {problem.name for problem in catalogue.PROBLEMS} - {row["problem"] for row in rows}
    rows += [{"problem": name, "file": None, "state": "untouched"} for name in absent]
    rows.sort(key=lambda row: catalogue.PROBLEMS.index(catalogue.named(row["problem"])))
    counts = Counter(dict.fromkeys(("solved", "failed", "untouched"), 0))
    counts.update(row["state"] for row in rows)
    others = [str(path) for problem, path in found if not problem]
    if as_json:
        print_json(**counts, results=rows, unrecognized=others)
        return int(counts["failed"] > 0)
    listing = table("problem", "file", "state", "details")
    for row in rows:
        state = Text(row["state"], {"solved": "green", "failed": "red"}.get(row["state"], "dim"))
        file = str(Path(row["file"]).relative_to(folder)) if row["file"] else ""
        listing.add_row(row["problem"], file, state, _details(row)[:120])
    console().print(listing, ", ".join(f"{count} {state}" for state, count in counts.items()))
    if others:
        console().print(f"Not named after a problem: {', '.join(others)}", soft_wrap=True)
    return int(counts["failed"] > 0)


def _details(row: dict[str, Any]) -> str:
    if row["state"] == "solved" and row["left_out"]:
        return f"{len(row['left_out'])} left out; checked in full up to {row['largest']}"
    if row["state"] != "failed":
        return ""
    why = row.get("pattern") or row["message"].partition("\n")[0]
    why = "only the accuracy rule fails it" if row.get("site_accepts") else why
    return f"{row['verdict']}: {why}"


def _row(problem: Problem, program: Program, settings: dict[str, Any]) -> dict[str, Any]:
    path = program.path
    row = {"problem": problem.name, "file": str(path)}
    try:
        if folders.is_untouched(problem, path):
            return {**row, "state": "untouched"}
        judgement = dispatch.judge(problem, program, **settings)
    except OpkilnError as error:
        return {**row, "state": "failed", "verdict": NOT_JUDGED, "message": str(error)}
    return {**asdict(judgement), "state": "solved" if judgement.verdict == "accepted" else "failed"}
