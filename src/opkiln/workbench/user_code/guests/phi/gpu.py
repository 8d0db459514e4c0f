"""Build a file of GPU kernels for the CUDA simulator, and run them there."""

import ctypes
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opkiln.core.errors import CompileError
from opkiln.sim.cuda.build import DEVICE, build_program, preprocessed
from opkiln.sim.report import Finding, KernelFault
from opkiln.sim.staging import Program
from opkiln.workbench.process.worker import off_the_clock
from opkiln.workbench.user_code.guests.phi import build
from opkiln.workbench.user_code.guests.phi.kernels import Kernel
from opkiln.workbench.user_code.loading.functions import allocation_of

_INCLUDE = Path(__file__).with_name("gpu_include")


def _for_simulator(program: Program, include_dirs: Sequence[Path]) -> Program:
    flags = [f"-I{_INCLUDE}", *build.header_flags(include_dirs), "-include", "prelude.h"]
    return replace(program, flags=flags)


def preprocess(program: Program, include_dirs: Sequence[Path]) -> str:
    with off_the_clock():
        return preprocessed(_for_simulator(program, include_dirs))


def build_library(program: Program, include_dirs: Sequence[Path]) -> bytes:
    try:
        with off_the_clock():
            image = build_program(_for_simulator(program, include_dirs), True, entries="")
    except CompileError as error:
        raise build.explained(str(error)) from None
    # Whatever the file calls in Paddle's library with a GPUContext exists there for a CPUContext.
    # The names of its own functions change too, which does no harm, since they are private.
    return image.replace(b"10GPUContext", b"10CPUContext")


def load(image: bytes) -> None:
    for name in ("common", "phi_core"):  # The simulator's libraries are not linked with these.
        ctypes.CDLL(str(build.paddle_home() / "libs" / f"lib{name}.so"), os.RTLD_GLOBAL)
    DEVICE.load(image)


def simulated(kernel: Kernel, image: bytes, on_launch: Callable[[], None]) -> Callable[..., Any]:
    """Check the kernel's launches: they may touch its inputs and what it allocates."""

    def lend(block: Tensor) -> None:
        # Paddle's own code may fill a block unseen, so only NaN shows what was left unwritten.
        DEVICE.lend(allocation_of("allocation from Alloc", block))

    def run(
        dtype: torch.dtype, inputs: Sequence[Sequence[Tensor]], attributes: Any, outputs: Any
    ) -> list[Tensor]:
        flat = (x for group in inputs for x in group)
        memory = [allocation_of(f"input {at}", x) for at, x in enumerate(flat)]
        with DEVICE.session(memory, check=True, count=True):
            try:
                return kernel(dtype, inputs, attributes, outputs, lend)
            finally:
                report = DEVICE.take_report(image, lines=False)
                if report.traffic:
                    on_launch()
                if errors := [each for each in report.errors if not _is_harmless(each)]:
                    raise KernelFault("\n".join(map(str, errors)))

    return run


def _is_harmless(finding: Finding) -> bool:
    """Paddle's block reductions read lanes that they never use, and store again what is there."""
    in_reductions = finding.file.endswith("primitive/compute_primitives.h")
    return in_reductions and finding.kind in ("uninitialized", "race")
