"""Measure the simulators' speed, the cost of checking, and compile times.

python benchmarks/simulator_speed.py benchmarks/results/simulator-speed.json
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from saving import save

from opkiln.core.host_compiler import cpu_facts, find_compiler
from opkiln.sim.bang import build as bang_build
from opkiln.sim.cuda import build as cuda_build
from opkiln.sim.staging import Program
from opkiln.workbench.run.program import Settings, run_simulated

EXAMPLES = Path(__file__).parents[1] / "examples"
WORKLOADS = Program(Path(__file__).with_suffix(".cu"))
# For each kernel of WORKLOADS: its description and its number of threads.
KERNELS = {
    "add": ("vector add", 1 << 24),
    "tree": ("tree reduction in shared memory", 1 << 22),
    "shuffle": ("warp reduction by shuffles", 1 << 22),
    "naive_matmul": ("naive matmul, 256^3", 1 << 16),
    "tiled_matmul": ("tiled matmul, 256^3", 1 << 16),
}
BANG_SOFTMAX = Program(EXAMPLES / "bang/softmax.mlu", {"ROWS": "512", "FEATURES": "32768"})


def seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def output_of(program: Program, settings: Settings) -> str:
    outcome = run_simulated(program, settings)
    assert outcome.ok and not outcome.report.samples, outcome
    return outcome.stdout


def cuda_kernel(name: str) -> dict[str, Any]:
    description, threads = KERNELS[name]

    # Each launch has a process of its own, since a repeated one would be checked only on a sample.
    def best(check: bool) -> list[str]:
        settings = Settings([name, str(threads)], check=check)
        runs = (output_of(WORKLOADS, settings).split() for _ in range(3))
        return min(runs, key=lambda words: float(words[0]))

    (plain, _), (checked, peak) = best(False), best(True)
    return {
        "kernel": description,
        "threads": threads,
        "seconds": float(plain),
        "checked_seconds": float(checked),
        "checked_peak_bytes": int(peak),
        "buffer_bytes": 3 * 4 * threads,  # Each kernel has three buffers of floats.
    }


def measure_cuda() -> dict[str, Any]:
    programs = [*map(Program, sorted(EXAMPLES.glob("cuda/*.cu"))), WORKLOADS]
    return {
        "runtime_seconds": seconds(cuda_build.RUNTIME.image),
        "compiles": [
            {
                "file": program.path.name,
                "checked": checked,
                "seconds": seconds(cuda_build.build_program, program, checked),
            }
            for program in programs
            for checked in (False, True)
        ],
        "kernels": list(map(cuda_kernel, KERNELS)),
    }


def measure_bang() -> dict[str, Any]:
    """The first run of the softmax also compiles it, so the best of the runs is kept."""
    return {
        "runtime_seconds": seconds(bang_build.RUNTIME.image),
        "softmax_defines": BANG_SOFTMAX.defines,
        "softmax_seconds": min(seconds(output_of, BANG_SOFTMAX, Settings()) for _ in range(5)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="where to write the results")
    file = parser.parse_args().file
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ.update(OPKILN_CACHE_DIR=empty_cache, OPKILN_ASK_NVCC="0")
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
        save(
            file,
            torch.device("cpu"),
            processor=cpu_facts()["model name"],
            compiler=find_compiler().run(["--version"]).splitlines()[0],
            cuda=measure_cuda(),
            bang=measure_bang(),
        )
