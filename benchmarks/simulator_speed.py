"""The CUDA simulator's speed, the cost of checking, and compile times.

python benchmarks/simulator_speed.py
"""

import os
import tempfile
import time
from pathlib import Path

from opkiln.core.host_compiler import cpu_facts, find_compiler
from opkiln.sim.cuda.build import RUNTIME, build_program
from opkiln.sim.staging import Program
from opkiln.workbench.run import Settings, run_simulated

WORKLOADS = Program(Path(__file__).with_suffix(".cu"))
THREADS = {
    "add": 1 << 24,
    "tree": 1 << 22,
    "shuffle": 1 << 22,
    "naive_matmul": 1 << 16,
    "tiled_matmul": 1 << 16,
}
EXAMPLES = sorted(Path(__file__).parents[1].glob("examples/cuda/*.cu"))


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure(name, check):
    outcome = run_simulated(WORKLOADS, Settings([name, str(THREADS[name])], check=check))
    assert outcome.ok, outcome
    return map(float, outcome.stdout.split())


def main():
    print(cpu_facts()["model name"], "|", find_compiler().run(["--version"]).splitlines()[0])
    print(f"\nBuilding the runtime, once: {seconds(RUNTIME.image):.1f} s")
    for path in [*EXAMPLES, WORKLOADS.path]:
        plain, checked = (seconds(build_program, Program(path), check) for check in (False, True))
        print(f"Compiling {path.name}: {plain:.2f} s plain, {checked:.2f} s checked")
    print("\n| Kernel | Threads | Million threads/s | Checking costs | Peak memory when checking |")
    print("| --- | --- | --- | --- | --- |")
    for name, threads in THREADS.items():
        (plain, _), (checked, peak) = measure(name, False), measure(name, True)
        memory = f"{peak / 2**20:.0f} MiB for {12 * threads / 2**20:g} MiB of buffers"
        rate, cost = threads / plain / 1e6, checked / plain
        print(f"| {name} | {threads} | {rate:.3g} | {cost:.1f}x | {memory} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["OPKILN_CACHE_DIR"] = empty_cache
        main()
