"""Record what a GPU and NVIDIA's tools say about the code that the simulator is compared on.

    python benchmarks/observe_gpu.py observed.json

It needs a GPU, nvcc, compute-sanitizer and ncu. The file holds their raw output, which
simulator_agreement.py interprets on any machine, so no time on the GPU goes to the simulator.
"""

import argparse
import dataclasses
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from saving import origin, write

from opkiln.backends import runtime_for
from opkiln.backends.cuda.compiler import INCLUDE_DIRS
from opkiln.backends.cuda.simulated import SimulatedCuda
from opkiln.core import registry
from opkiln.core.call import Target
from opkiln.core.contract import Operator
from opkiln.core.dtypes import dtype_name
from opkiln.core.plan import Launch
from opkiln.dispatch.routes import run
from opkiln.sim.cuda import nvcc
from opkiln.sim.cuda.toolkit import find_nvcc
from opkiln.sim.staging import Program
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.process.supervisor import run_child
from opkiln.workbench.support.plans import plans_of
from opkiln.workbench.warm import compile_all

ROOT = Path(__file__).resolve().parents[1]
FINDINGS = ROOT / "tests/sim/cuda/programs/findings.cu"
TRANSPOSES = ROOT / "examples/cuda/transpose.cu"
PROGRAMS = [
    *sorted(set(FINDINGS.parent.glob("*.cu")) - {FINDINGS}),
    *sorted(TRANSPOSES.parent.glob("*.cu")),
]
# For each operator whose ladder is profiled: the input's shape, and the other arguments.
LADDERS = {"transpose": ((512, 384), ()), "softmax": ((96, 2048), (-1,))}

SECTORS = {
    "load": "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "store": "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
}
# The passes over shared memory that were made, and the fewest possible. Their difference is the
# bank conflicts. The hardware's own conflict counter also counts other traffic through L1.
PASSES = ("memory_l1_wavefronts_shared", "memory_l1_wavefronts_shared_ideal")

SECONDS = 40


class Rung(NamedTuple):
    """A variant that the simulator can run, with the arguments that it is profiled on."""

    label: str
    op: Operator
    variant: str
    arguments: tuple[Any, ...]

    def run(self) -> None:
        run(self.op, self.arguments, "cuda", self.variant)

    def launches(self, target: Target) -> list[Launch]:
        (plan,) = plans_of(self.op, self.arguments, target, self.variant, backward=False)
        return [step for step in plan.steps if isinstance(step, Launch)]


def rungs(device: str) -> Iterator[Rung]:
    for name, (shape, rest) in LADDERS.items():
        op = registry.operators(name)[0]
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype).to(device)
            for variant in reversed(registry.variants(op, "cuda")):
                if variant.min_arch <= SimulatedCuda.target.arch:
                    label = f"{name} {variant.name} {dtype_name(dtype)}"
                    yield Rung(label, op, variant.name, (x, *rest))


def launch_rungs() -> None:
    """Launch every rung, planned for the simulated device's number of SMs. This runs under ncu."""
    device = torch.device("cuda", 0)
    runtime = runtime_for("cuda", device)
    runtime.target = dataclasses.replace(runtime.target, processors=SimulatedCuda.target.processors)
    ladders = list(rungs("cuda"))
    launches = [launch for rung in ladders for launch in rung.launches(runtime.target)]
    list(compile_all(launches, "cuda", device))
    for rung in ladders:
        rung.run()
    torch.cuda.synchronize()


def sanitizer_cases() -> dict[str, str]:
    """Return the compute-sanitizer tool for each case of findings.cu that may run on a GPU."""
    found = re.findall(r"^CASE\((\w+), (\w+)\)", FINDINGS.read_text("utf-8"), re.MULTILINE)
    return {name: tool for name, tool in found if tool != "none"}


def toolkit(name: str) -> str:
    beside_nvcc = Path(find_nvcc() or "nvcc").resolve().parent
    found = shutil.which(name) or shutil.which(name, path=beside_nvcc)
    return found or sys.exit(f"{name} is missing; it comes with the CUDA toolkit")


def capture(command: Sequence[str | Path], seconds: float = SECONDS) -> dict[str, Any]:
    """Run a command and return how it ended. A failure is a result like any other."""
    return {**dataclasses.asdict(run_child(command, {}, seconds, False)), "most_seconds": seconds}


def observe(file: Path) -> None:
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    tools = {name: toolkit(name) for name in ("nvcc", "compute-sanitizer", "ncu")}
    major, minor = torch.cuda.get_device_capability()
    started, cases = time.monotonic(), sanitizer_cases()
    record: dict[str, Any] = {}

    def save(**parts: Any) -> None:
        """Write after each part, so that a run that is cut short keeps what it has."""
        record.update(parts)
        write(file, record)
        print(f"{time.monotonic() - started:.0f} s: saved {', '.join(parts)}", file=sys.stderr)

    def build(path: Path) -> Path:
        (folder / path.stem).mkdir()
        program = Program(path, {}, INCLUDE_DIRS)
        return nvcc.build_program(program, 10 * major + minor, folder / path.stem)

    def profile(*command: str | Path) -> dict[str, Any]:
        options = ["--clock-control", "none", "--csv", "--page", "raw", "--print-units", "base"]
        metrics = ",".join([*SECTORS.values(), *PASSES])
        return capture([tools["ncu"], *options, "--metrics", metrics, *command], 2 * SECONDS)

    def sanitize(name: str) -> dict[str, Any]:
        options = ["--tool", cases[name], "--print-limit", "4"]
        command = [tools["compute-sanitizer"], *options, built[FINDINGS].result(), name]
        return {**capture(command), "tool": cases[name]}

    with scratch_folder() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        # The profiler needs the GPU to itself, so only compilers run beside it.
        ladders = pool.submit(profile, sys.executable, __file__, "--launch-rungs")
        built = {path: pool.submit(build, path) for path in (FINDINGS, *PROGRAMS)}
        save(
            **origin(torch.device("cuda", 0)),
            tools={name: capture([path, "--version"])["stdout"] for name, path in tools.items()},
        )
        save(ladders=ladders.result())
        save(example=profile(built[TRANSPOSES].result()))

        programs = {path.name: pool.submit(capture, [built[path].result()]) for path in PROGRAMS}
        findings = {name: pool.submit(sanitize, name) for name in cases}
        save(programs={name: future.result() for name, future in programs.items()})
        save(findings={name: future.result() for name, future in findings.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("file", type=Path, nargs="?", help="where to write the observations")
    task.add_argument("--launch-rungs", action="store_true", help="what the script runs under ncu")
    options = parser.parse_args()
    launch_rungs() if options.launch_rungs else observe(options.file)
