"""`opkiln run --sweep`."""

import sys

from opkiln.cli.common import console, print_json, table, with_progress
from opkiln.cli.counters import ESTIMATE
from opkiln.sim.staging import Program
from opkiln.workbench.run import sweep as sweeping
from opkiln.workbench.run.program import Outcome, Settings


def run_sweep(program: Program, sweeps: list[str], settings: Settings, as_json: bool) -> int:
    runs = sweeping.combinations(program, sweeps)
    outcomes = sweeping.sweep(program, runs, settings)
    rows = list(zip(with_progress(runs, _spelled), outcomes, strict=True))
    if as_json:
        records = [{"defines": defines, **outcome.record()} for defines, outcome in rows]
        print_json(ok=all(outcome.ok for _, outcome in rows), simulated=True, runs=records)
    else:
        _print_sweep(program, rows)
    return int(not all(outcome.ok for _, outcome in rows))


def _spelled(defines: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in defines.items())


def _print_sweep(program: Program, rows: list[tuple[dict[str, str], Outcome]]) -> None:
    numbers = ["global bytes", "sectors", "bank conflicts", "estimated us"]
    if program.is_bang:
        numbers = ["tasks", "NRAM", "GDRAM bytes", "estimated us"]
    listing = table(*rows[0][0], "exit", "findings", *numbers, numeric=numbers)
    notes: dict[object, str] = {}
    for defines, outcome in rows:
        findings = outcome.report.findings
        status = "no build" if outcome.status is None else str(outcome.status)
        # A program may exit with 0 after an error, so the row has to show which kinds are errors.
        marked = (f"{f.kind} (error)" if f.severity == "error" else f.kind for f in findings)
        kinds = ", ".join(dict.fromkeys(marked)) or "none"
        listing.add_row(*defines.values(), status, kinds, *_figures(outcome))
        for finding in findings:
            notes.setdefault((finding.kind, finding.line), f"{_spelled(defines)}: {finding}")
        if outcome.problem and not outcome.report.errors:
            notes.setdefault(outcome.problem, f"{_spelled(defines)}: {outcome.problem}")
    console().print(listing)
    if program.is_bang:
        console().print(ESTIMATE)
    for note in notes.values():
        print(note, file=sys.stderr)


def _figures(outcome: Outcome) -> list[str]:
    if kernels := outcome.report.kernels:
        return [
            ", ".join(dict.fromkeys(f"{k.tasks} {k.task_type}" for k in kernels)),
            f"{max(k.nram_bytes for k in kernels):,}",
            f"{sum(k.gdram_bytes for k in kernels):,}",
            f"{sum(k.estimated_us for k in kernels):,.1f}",
        ]
    traffic = outcome.report.traffic
    in_global = [row for row in traffic if row.space == "global"]
    conflicts = sum(row.bank_conflicts for row in traffic)
    totals = sum(row.bytes for row in in_global), sum(row.sectors for row in in_global), conflicts
    us = sum(k.estimated_us for k in outcome.estimates)
    return [*(f"{total:,}" for total in totals), f"{us:,.1f}"] if traffic else []
