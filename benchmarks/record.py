"""Measure this machine and save the results that docs/performance.md is made from.

python benchmarks/record.py cuda benchmarks/results/h100.json
python benchmarks/record.py cpu benchmarks/results/cpu.json
"""

import argparse
import datetime
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import torch

from opkiln.core.cache import write_atomically
from opkiln.core.samples import Samples
from opkiln.dispatch.routes import run
from opkiln.workbench.bench import runner
from opkiln.workbench.measure import limits
from opkiln.workbench.support import machine, selection
from opkiln.workbench.support.workloads import takes, workloads


def first_calls(backend: str) -> dict[str, float]:
    """Milliseconds for each operator's first call in this process, on its first workload."""
    device, times = selection.hardware_for(backend), {}
    for op in selection.operators_named([]):
        for workload in workloads(op, device.type)[:1]:
            arguments = workload.arguments(Samples.seeded(workload.dtype, device), workload.shape)
            if backend == "cuda":  # let PyTorch's allocator grow first
                torch.empty(2**31, dtype=torch.uint8, device=device)
                torch.cuda.synchronize()
            start = time.perf_counter()
            run(op, arguments, None, None)
            times[op.name] = (time.perf_counter() - start) * 1e3
            start = time.perf_counter()
            run(op, arguments, None, None)  # on the CPU the kernel's own time is in both
            times[op.name] -= (time.perf_counter() - start) * 1e3
    return times


def in_child(*arguments: str, **environment: str) -> dict:
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["cuda", "cpu"])
    parser.add_argument("file", type=Path, nargs="?", help="without it, print first-call times")
    options = parser.parse_args()
    backend = options.backend
    if options.file is None:
        print(json.dumps(first_calls(backend)))
        return

    device = selection.hardware_for(backend)
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (in_child(__file__, backend, OPKILN_CACHE_DIR=cache) for _ in range(2))
    saved = {
        "schema": 1,
        "date": datetime.date.today().isoformat(),
        "device": machine.device_name(device),
        "versions": machine.versions(),
        "copy_bytes_per_second": limits.copy_rate(device, 2**30),
        "first_call_ms": {"cold": cold, "warm": warm},
        "results": [],
    }
    operators = sorted(selection.operators_named([]), key=lambda op: op.name)
    for op in operators:
        if backend == "cuda":
            for workload in workloads(op, backend):
                able = [each for each in ("cuda", "triton") if takes(op, each, workload.dtype)]
                # Attention's textbook kernel would take minutes over the other workloads.
                ladder = op.base != "attention" or workload == op.workloads[0]
                row = runner.bench(op, workload, able, device, ladder, True)
                saved["results"].append(asdict(row))
        elif op.overload == "default":
            # A process each, since what malloc has kept decides whether an output page-faults.
            command = ("-m", "opkiln", "bench", op.base, "--backend", "cpu", "--json")
            saved["results"] += in_child(*command)["results"]
        write_atomically(options.file, json.dumps(saved, indent=1).encode() + b"\n")
        print(op.name, file=sys.stderr)


if __name__ == "__main__":
    main()
