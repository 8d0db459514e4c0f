"""Compare the CUDA simulator with what observe_gpu.py recorded on a GPU. This step needs no GPU.

    python benchmarks/simulator_agreement.py observed.json benchmarks/results/simulator-h100.json

It compares the findings on the kernels of tests/sim/cuda/programs/findings.cu with
compute-sanitizer's, the sectors and bank conflicts of two ladders with ncu's, and the output of
whole programs. Run both steps on the same revision of the kernels, and then `make docs`.
"""

import argparse
import csv
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from observe_gpu import FINDINGS, PASSES, PROGRAMS, SECTORS, TRANSPOSES, rungs, sanitizer_cases
from saving import write

from opkiln.backends.checking import checking
from opkiln.backends.cuda.compiler import INCLUDE_DIRS
from opkiln.sim.report import Traffic
from opkiln.sim.staging import Program
from opkiln.workbench.run.program import Settings, run_simulated

Record = dict[str, Any]

# What compute-sanitizer prints, and the simulator's name for that kind of finding.
KINDS = {
    r"misaligned": "misaligned",
    r"is out of bounds|Out-of-range": "out-of-bounds",
    r"Uninitialized __\w+__ memory": "uninitialized",
    r"Race reported|hazard detected": "race",
    r"Barrier error": "barrier",
    r"Program hit \w+ [^\n]* to cudaLaunchKernel": "bad-launch",
    r"Program hit cudaErrorInvalidValue [^\n]* to cudaMemcpy": "out-of-bounds",
}


def compare_findings(observed: Record) -> Iterator[Record]:
    """Yield a row for each case. Its `gpu` is None if the sanitizer ran past its time limit."""
    for name in sanitizer_cases():
        theirs = observed["findings"][name]
        if not theirs["limit"] and "SUMMARY" not in theirs["stdout"]:
            sys.exit(f"compute-sanitizer failed on {name}:\n{theirs['stdout']}{theirs['stderr']}")
        kinds = {kind for pattern, kind in KINDS.items() if re.search(pattern, theirs["stdout"])}
        ours = run_simulated(Program(FINDINGS), Settings([name])).report.findings
        yield {
            "kernel": name,
            "tool": theirs["tool"],
            "most_seconds": theirs["most_seconds"],
            "gpu": None if theirs["limit"] else sorted(kinds),
            "simulator": sorted({finding.kind for finding in ours}),
        }


def compare_programs(observed: Record) -> Iterator[Record]:
    for path in PROGRAMS:
        theirs = observed["programs"][path.name]
        ours = run_simulated(Program(path, {}, INCLUDE_DIRS), Settings())
        yield {
            "program": path.name,
            "gpu": {"status": theirs["status"], "lines": theirs["stdout"].splitlines()},
            "simulator": {"status": ours.status, "lines": ours.stdout.splitlines()},
        }


def profiled_launches(ncu: Record) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield the kernel and the counts of each launch in ncu's CSV."""
    if ncu["status"]:
        sys.exit(f"ncu failed:\n{ncu['stdout']}{ncu['stderr']}")
    rows = csv.DictReader(line for line in ncu["stdout"].splitlines() if line.startswith('"'))
    for row in rows:
        if row["ID"].isdigit():  # The row under the headings holds units.
            counts = {access: count(row[metric]) for access, metric in SECTORS.items()}
            made, fewest = (count(row[metric]) for metric in PASSES)
            yield row["Kernel Name"], {**counts, "bank_conflicts": made - fewest}


def count(cell: str) -> int:
    return round(float(cell.replace(",", "")))


def simulated_launches() -> Iterator[tuple[str, Sequence[Traffic]]]:
    """Yield the label and the traffic of each launch, in the order in which the GPU made them."""
    for rung in rungs("cpu"):
        with checking(count=True) as reports:
            rung.run()
        for report in reports:
            yield rung.label, report.traffic
    traffic = run_simulated(Program(TRANSPOSES), Settings(count=True)).report.traffic
    for kernel in re.findall(r"__global__ void (\w+)", TRANSPOSES.read_text("utf-8")):
        yield f"example {kernel}", [row for row in traffic if row.kernel == kernel]


def compare_counters(observed: Record) -> list[Record]:
    """Return a row for each variant, with the counts of its launches added up."""
    theirs = [*profiled_launches(observed["ladders"]), *profiled_launches(observed["example"])]
    ours = list(simulated_launches())
    if len(theirs) != len(ours):
        sys.exit(f"the GPU made {len(theirs)} launches, and the simulator {len(ours)}")
    rows: dict[str, Record] = {}
    for (signature, on_gpu), (label, traffic) in zip(theirs, ours, strict=True):
        if not re.search(rf"\b{traffic[0].kernel}\b", signature):
            sys.exit(f"{label}: the GPU ran {signature}, and the simulator {traffic[0].kernel}")
        simulated = {kind: sum(r.sectors for r in traffic if r.access == kind) for kind in SECTORS}
        simulated["bank_conflicts"] = sum(r.bank_conflicts for r in traffic)
        row = rows.setdefault(label, {"kernel": label, "gpu": {}, "simulator": {}})
        for side, counts in (("gpu", on_gpu), ("simulator", simulated)):
            row[side] = {name: row[side].get(name, 0) + value for name, value in counts.items()}
    return list(rows.values())


def compare(observed: Record) -> Record:
    missing = {"ladders", "example", "programs"} - observed.keys()
    missing |= sanitizer_cases().keys() - observed.get("findings", {}).keys()
    if missing:
        sys.exit(f"the run on the GPU was cut short: it lacks {', '.join(sorted(missing))}")
    tools = {
        name: re.findall(r"(?:release|Version) ([\d.]+)", banner)[0]
        for name, banner in observed["tools"].items()
    }
    return {
        "schema": 1,
        **{name: observed[name] for name in ("date", "commit", "device")},
        "versions": observed["versions"] | tools,
        "counters": compare_counters(observed),
        "findings": list(compare_findings(observed)),
        "programs": list(compare_programs(observed)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("observed", type=Path, help="what observe_gpu.py wrote")
    parser.add_argument("results", type=Path, help="where to write the comparison")
    options = parser.parse_args()
    write(options.results, compare(json.loads(options.observed.read_text("utf-8"))))
