"""Fit the CUDA cost model to measured times, and test it on operators that the fit leaves out.

python benchmarks/fit_estimates.py benchmarks/results/h100.json

It needs SciPy and no GPU. Each measured variant is planned at its measured size, and its first
blocks are counted in the simulator. The script rewrites the model's cost.json, and
results/estimates.json, from which the docs are made.
"""

import argparse
import itertools
import json
import math
import mmap
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from saving import revision, write
from scipy.optimize import least_squares

from opkiln.backends import runtime_for
from opkiln.backends.checking import checking
from opkiln.backends.runtime import slots_of
from opkiln.core import registry
from opkiln.core.contract import Operator, Workload
from opkiln.core.dtypes import dtype_name
from opkiln.core.tensors import TensorInfo
from opkiln.sim.cuda.cost import CONSTANTS, CostModel
from opkiln.sim.cuda.effort import Series
from opkiln.sim.report import Counting, joined
from opkiln.workbench.support import selection
from opkiln.workbench.support.cards import simulating
from opkiln.workbench.support.plans import plans_of
from opkiln.workbench.support.workloads import shapes_of, title, workloads

ARCH = 90
RESULTS = Path(__file__).with_name("results") / "estimates.json"
# The constants are fitted to these operators' ladders, and tested on all the others.
FITTED = {"add", "copy", "sum", "transpose", "softmax", "matmul", "trace"}
# The first blocks of these operators and variants would take the simulator hours.
SLOW_OPERATORS, SLOW_VARIANTS = {"attention", "linear_cross_entropy"}, {"hopper", "bf16x3"}
# The fit starts from these, and is drawn towards them where the times say little.
PRIORS = {
    "launch_us": 3.5,
    "next_launch_us": 1.5,
    "dram_efficiency": 0.93,
    "block_start": 150,
    "issue_float": 1,
    "issue_other": 0.25,
    "issue_access": 0.25,
    "l1_request": 0.3,
    "l1_line": 1,
    "shared_pass": 1,
    "l2_read": 1,
    "l2_write": 1.5,
    "l2_partial_write": 2,
    "l2_atomic": 2,
    "queued_atomic": 3,
    "wait_block": 300,
    "wait_barrier": 40,
    "wait_round_trip": 400,
    "wait_dram": 100,
    "wait_l2": 50,
    "wait_access": 6,
    "wait_instruction": 8,
    "sharpness": 4,
}
# The hardware sets the first three, and no ladder measures the others.
ASSUMED = {
    "issue_float",
    "issue_other",
    "dram_efficiency",
    "l2_atomic",
    "queued_atomic",
    "next_launch_us",
}
_PULL_OF_PRIORS, _CLEAR_RATIO = 0.15, 1.3


@dataclass(frozen=True)
class Rung:
    op: str
    workload: str
    variant: str
    measured_us: float
    series: tuple[Series, ...]


def survey(op: Operator, workload: Workload, variant: str) -> tuple[Series, ...]:
    """Count the first blocks of each launch, on zeros that take memory only where written."""
    runtime, arguments = runtime_for("cuda", torch.device("cpu")), shapes_of(workload)
    (plan,) = plans_of(op, arguments, runtime.target, variant, backward=False)
    tensors, scalars, _ = op.signature.split(arguments)
    infos = [x if x is None else TensorInfo.of(x, x.storage_offset() * x.itemsize) for x in tensors]
    memory = [
        numpy.frombuffer(mmap.mmap(-1, nbytes + 1, mmap.MAP_PRIVATE), numpy.uint8)
        for nbytes, *_ in slots_of(plan, infos)
    ]
    with checking(Counting.SURVEY) as reports:
        runtime.prepare_plan(plan, infos)([each.ctypes.data for each in memory], scalars)
    return joined(reports).series


def rungs_of(results: dict[str, Any]) -> Iterator[Rung]:
    """Yield the forward CUDA variants of the results that still exist."""
    ops = {op.name: op for op in selection.operators_named([])}
    for row in results["results"]:
        if row["backward"] or row["op"] in SLOW_OPERATORS:
            continue
        label = title(row["op"], row["dtype"], row["shape"], row["note"], False)
        found = (
            (op, w)
            for op in ops.values()
            for w in workloads(op, "cuda")
            if title(op.base, dtype_name(w.dtype), w.shape, w.note, w.backward) == label
        )
        op, workload = next(found, (None, None))
        known = {each.name for each in registry.variants(op, "cuda")} if op else set()
        for entry in row["entries"]:
            variant, us = entry["variant"], entry["median_us"]
            if entry["backend"] == "cuda" and us and variant in known - SLOW_VARIANTS:
                print(label, variant, file=sys.stderr)
                yield Rung(op.base, label, variant, us, survey(op, workload, variant))


def fit(rungs: list[Rung]) -> dict[str, float]:
    free = [name for name in PRIORS if name not in ASSUMED]

    def constants(logs: Any) -> dict[str, float]:
        return PRIORS | {n: PRIORS[n] * math.exp(x) for n, x in zip(free, logs, strict=True)}

    def residuals(logs: Any) -> list[float]:
        model = CostModel(ARCH, constants(logs))
        errors = [math.log(model.queue_us(r.series) / r.measured_us) for r in rungs]
        return [*errors, *(_PULL_OF_PRIORS * logs)]

    best = least_squares(residuals, numpy.zeros(len(free)), loss="soft_l1", f_scale=0.2)
    return {name: float(f"{value:.4g}") for name, value in constants(best.x).items()}


def accuracy(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Score the estimates. A pair counts if its measured times clearly differ."""

    def in_order(pairs: Any) -> list[int]:
        clear = [(a, b) for a, b in pairs if a["measured_us"] >= _CLEAR_RATIO * b["measured_us"]]
        return [sum(a["estimated_us"] > b["estimated_us"] for a, b in clear), len(clear)]

    errors = sorted(abs(row["estimated_us"] / row["measured_us"] - 1) for row in rows)
    pairs = list(itertools.permutations(rows, 2))
    return {
        "kernels": len(rows),
        "median_error": statistics.median(errors),
        "within_30_percent": sum(error < 0.3 for error in errors),
        "largest_error": errors[-1],
        "pairs_in_order": in_order(pairs),
        "ladder_pairs_in_order": in_order(p for p in pairs if p[0]["workload"] == p[1]["workload"]),
    }


def score(origin: dict[str, str], rungs: list[Rung]) -> None:
    model = CostModel(ARCH, json.loads(CONSTANTS.read_bytes())["constants"])
    rows = [
        {
            "workload": rung.workload,
            "variant": rung.variant,
            "is_fitted": rung.op in FITTED,
            "measured_us": round(rung.measured_us, 1),
            "estimated_us": round(model.queue_us(rung.series), 1),
        }
        for rung in rungs
    ]
    scores = {
        "fitted": accuracy([row for row in rows if row["is_fitted"]]),
        "left_out": accuracy([row for row in rows if not row["is_fitted"]]),
    }
    saved = {"schema": 1, "commit": revision(), **origin, "fitted_operators": sorted(FITTED)}
    write(RESULTS, {**saved, **scores, "results": rows})
    print(json.dumps(scores, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what record.py wrote on an H100")
    parser.add_argument("--keep", action="store_true", help="test the constants, and fit none")
    options = parser.parse_args()
    results = json.loads(options.results.read_text("utf-8"))
    if "H100" not in results["device"]:
        parser.error(f"sm_90 is modelled as an H100, and these times are of {results['device']}")
    with simulating(ARCH):
        rungs = list(rungs_of(results))
        origin = {"device": results["device"], "measured": results["date"]}
        if not options.keep:
            constants = fit([rung for rung in rungs if rung.op in FITTED])
            write(CONSTANTS, {**origin, "constants": constants})
        score(origin, rungs)


if __name__ == "__main__":
    main()
