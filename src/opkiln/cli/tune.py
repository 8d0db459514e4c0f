"""`opkiln tune`."""

import contextlib
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

import typer

from opkiln.cli.common import (
    Backends,
    Dtypes,
    Json,
    Ops,
    Shapes,
    Timeout,
    console,
    positive_seconds,
    print_json,
    table,
)
from opkiln.cli.counters import ESTIMATE
from opkiln.core import registry, tuning
from opkiln.core.errors import OpkilnError
from opkiln.workbench.support import selection
from opkiln.workbench.support.workloads import workloads
from opkiln.workbench.tune.search import SearchResult, Tuner, ranked
from opkiln.workbench.tune.trials import Job, Trial

_SHOWN = 8


def tune(
    ops: Ops = None,
    backends: Backends = None,
    variant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Tune this variant, not the default.")
    ] = None,
    shapes: Shapes = None,
    dtypes: Dtypes = None,
    backward: Annotated[bool, typer.Option("--backward", help="Tune the gradients.")] = False,
    budget: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", help="Search this long on each workload.", callback=positive_seconds
        ),
    ] = 20,
    timeout: Timeout = 60,
    as_json: Json = False,
) -> None:
    sizes = tuple(selection.shapes_named(shapes or []))
    types = tuple(selection.dtype_named(name) for name in dtypes or [])
    if (sizes or variant) and not ops:
        raise OpkilnError("--shape and --variant need an operator, as in: opkiln tune softmax")
    jobs = []
    for backend in selection.backends_named(backends or []):
        selection.hardware_for(backend)
        for op in selection.operators_named(ops or []):
            listed = (
                registry.candidates(op, backend, variant) if ops else registry.variants(op, backend)
            )
            count = len(workloads(op, backend, sizes, types, backward)) if listed else 0
            jobs += [
                Job(op.name, backend, variant, sizes, types, backward, i) for i in range(count)
            ]
    results: dict[tuning.Key, SearchResult] = {}
    with contextlib.closing(Tuner(timeout)) as tuner:
        for job in jobs:
            for tunable in tuner.tunables(job):
                if tunable.key not in results:
                    progress = _progress(tunable.workload, budget)
                    results[tunable.key] = tuner.search(job, tunable, budget, progress)
                    if not as_json:
                        _print(results[tunable.key])
    if not results:
        raise OpkilnError("nothing to tune: the kernels of these workloads declare no parameters")
    if as_json:
        print_json(results=list(map(_record, results.values())))


def _progress(label: str, budget: float) -> Callable[[list[Trial]], None]:
    start = last = time.monotonic()
    is_terminal = sys.stderr.isatty()

    def show(trials: list[Trial]) -> None:
        nonlocal last
        if (best := ranked(trials)) and time.monotonic() - last > (0.2 if is_terminal else 5):
            last = time.monotonic()
            state = f"{len(trials)} tried, best {best[0].microseconds:.1f} us"
            line = f"[{last - start:.0f}/{budget:g} s] {label}: {state}"
            print(line, end="\x1b[K\r" if is_terminal else "\n", file=sys.stderr)

    return show


def _record(result: SearchResult) -> dict[str, Any]:
    tunable = result.tunable
    return {
        **tunable.key._asdict(),
        "workload": tunable.workload,
        "estimated": result.is_estimate,
        "strategy": result.strategy,
        "candidates": result.size,
        "resumed": result.resumed,
        "winner": asdict(result.winner),
        "trials": list(map(asdict, result.trials)),
        "file": str(tuning.file_of(tunable.target)),
    }


def _print(result: SearchResult) -> None:
    tunable, (rule, *others) = result.tunable, result.trials
    numbers = [*tunable.space, "estimated us" if result.is_estimate else "us", "vs rule"]
    title = f"{tunable.workload}: {tunable.key.op} {tunable.key.backend} {tunable.key.variant}"
    listing = table(*numbers, "", numeric=numbers)
    winner = result.winner
    # Candidates that made the same plan have the same time, and one of them is enough.
    distinct = {trial.microseconds: trial for trial in reversed(ranked(others))}
    rest = [
        trial for trial in ranked(list(distinct.values())) if trial.parameters != winner.parameters
    ]
    first = [] if winner is rule else [winner]
    for trial in [*first, *rest[:_SHOWN], rule]:
        assert trial.microseconds and rule.microseconds
        listing.add_row(
            *(str(trial.parameters.get(name, "rule")) for name in tunable.space),
            f"{trial.microseconds:,.1f}",
            f"{rule.microseconds / trial.microseconds:.2f}x",
            "saved" if trial is winner else "",
        )
    out = console()
    out.print(title, listing, soft_wrap=False)
    resumed = f", {result.resumed} of them in an earlier run" if result.resumed else ""
    lines = [f"{len(others)} of {result.size} candidates tried{resumed}; search: {result.strategy}"]
    # Reasons that differ only in their numbers are one kind.
    kinds: dict[str, list[Trial]] = {}
    for trial in others:
        if trial.status != "ok":
            words = "".join(c for c in trial.message[:40] if not c.isdigit())
            kinds.setdefault(trial.status + words[:24], []).append(trial)
    for sample, *alike in kinds.values():
        example = " ".join(f"{name}={value}" for name, value in sample.parameters.items())
        reason = sample.message.strip().partition("\n")[0]
        lines.append(f"{1 + len(alike)} {sample.status}, such as {example}: {reason}")
    if len(others) < result.size:
        lines.append("The same command goes on from here.")
    if result.is_estimate:
        lines.append(ESTIMATE)
    lines.append(f"Saved in {tuning.file_of(tunable.target)}\n")
    out.print("\n".join(lines), soft_wrap=True)
