"""Measure this machine and save the results that docs/performance.md is made from.

python benchmarks/record.py cuda benchmarks/results/h100.json
python benchmarks/record.py cpu benchmarks/results/cpu.json

On a GPU, a run that is cut short leaves its results in a `.partial` file.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from saving import save
from sharing import in_processes

from opkiln.core.samples import Samples
from opkiln.core.signature import as_tuple
from opkiln.dispatch.routes import run
from opkiln.workbench.bench import runner
from opkiln.workbench.measure import limits
from opkiln.workbench.support import selection
from opkiln.workbench.support.workloads import workloads
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import is_inexact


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


def gpu_row(number: int) -> tuple:
    """Return the arguments of `runner.bench`. An operator cannot be sent to another process."""
    op, workload, backends, device = runner.work([], ["cuda", "triton"])[number]
    # Attention's textbook kernel would take minutes over the other workloads.
    has_ladder = op.base != "attention" or workload == op.workloads[0]
    return op, workload, backends, device, has_ladder, True


def compile_row(number: int) -> None:
    """Run each implementation once. Whatever fails here fails again when it is verified."""
    op, workload, backends, device, *choice = gpu_row(number)
    arguments = workload.arguments(Samples.seeded(workload.dtype, device), workload.shape)
    for _, function in runner.rivals_of(op, arguments, backends, device, *choice):
        with contextlib.suppress(Exception):
            job = partial(function, *arguments)
            if workload.backward:
                grads = [torch.ones_like(y) for y in as_tuple(job()) if is_inexact(y.dtype)]
                job = oracle.timed_backward_of(op, function, arguments, grads)
            job()
            torch.cuda.empty_cache()


def time_row(number: int, _: None) -> dict:
    return asdict(runner.bench(*gpu_row(number)))


def cpu_rows() -> list[dict]:
    """Each operator gets a process, since what malloc has kept decides if an output page-faults."""
    names = sorted({op.base for op in selection.operators_named([])})
    options = ("--backend", "cpu", "--json")
    return [row for n in names for row in in_child("-m", "opkiln", "bench", n, *options)["results"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["cuda", "cpu"])
    parser.add_argument("file", type=Path, nargs="?", help="without it, print first-call times")
    options = parser.parse_args()
    backend = options.backend
    if options.file is None:
        print(json.dumps(first_calls(backend)))
        return

    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (in_child(__file__, backend, OPKILN_CACHE_DIR=cache) for _ in range(2))
    device, journal = selection.hardware_for(backend), options.file.with_suffix(".partial")
    if backend == "cuda":
        numbers = range(len(runner.work([], ["cuda", "triton"])))
        results = in_processes(compile_row, time_row, numbers, journal)
    else:
        results = cpu_rows()
    save(
        options.file,
        device,
        copy_bytes_per_second=limits.copy_rate(device, 2**30),
        first_call_ms={"cold": cold, "warm": warm},
        results=results,
    )
    journal.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
