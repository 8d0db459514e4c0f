"""Read a user's file as the solution of a problem: find its language and `solve`, and build it."""

import ast
import importlib.util
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from opkiln.core.errors import CompileError, MachineError, MissingPackageError, OpkilnError
from opkiln.sim.staging import Program, read_source, staged_text
from opkiln.workbench.judge.problem import SUFFIXES, Problem
from opkiln.workbench.support.toolchains import why_not_hardware
from opkiln.workbench.user_code.loading import library, python
from opkiln.workbench.user_code.loading.signatures import (
    FunctionDefinition,
    Parameter,
    PreprocessedSource,
    functions_of,
    parameters_of,
)

_INCLUDE = Path(__file__).with_name("include")
# With any of these, a block may wait for another, or something else may write the same output.
_BETWEEN_BLOCKS = re.compile(
    r"atom(ic|\.)|\bred\.|volatile|cub::Device|thrust::"
    r"|cudaMemcpy(Async|2D|3D)?\s*\(|cudaMemset\w*\s*\([^,]*,\s*[^0\s]"
)
# PyTorch code that uses more of torch.cuda than this, such as a stream, cannot run on the CPU.
_NEEDS_A_DEVICE = re.compile(
    r"\bcuda\.(?!(synchronize|empty_cache|is_available|device)\b)\w+\("
    r"|\btorch\.cuda import\b|\bCUDAGraph\b"
)


@dataclass(frozen=True)
class Solution:
    program: Program
    language: str
    on_gpu: bool
    on_simulated_gpu: bool = False  # Its tensors are on PyTorch's simulated `cuda` device.
    # `built` fills these in for CUDA and BANG C.
    solve: FunctionDefinition | None = None
    image: bytes = b""
    blocks_are_independent: bool = False  # What a few of them write, with no others, is final.

    @staticmethod
    def of(problem: Problem, program: Program, simulate: bool) -> "Solution":
        path = program.path
        text, suffix = read_source(path), path.suffix.lower()
        if suffix not in SUFFIXES.values():
            raise OpkilnError(f"cannot judge {path}: a solution's name ends in .cu, .py or .mlu")
        language = {".cu": "cuda", ".mlu": "bang"}.get(suffix) or python.language_of(text)
        if language not in problem.languages:
            raise OpkilnError(f"{problem.name} is solved in PyTorch only, and {path} is {language}")
        if language == "triton" and not importlib.util.find_spec("triton"):
            raise MissingPackageError(f"judging {path}", "triton", "cuda")
        on_gpu = not simulate and language != "bang" and torch.cuda.is_available()
        if language == "cuda" and on_gpu:
            on_gpu = why_not_hardware(program) is None
        program = replace(program, include_dirs=(*program.include_dirs, _INCLUDE))
        independent = not _BETWEEN_BLOCKS.search(text if suffix == ".py" else staged_text(program))
        needs_device = language == "triton" or (suffix == ".py" and _NEEDS_A_DEVICE.search(text))
        stands_in = bool(needs_device) and not on_gpu
        return Solution(program, language, on_gpu, stands_in, blocks_are_independent=independent)

    @property
    def is_python(self) -> bool:
        return self.language in ("triton", "pytorch")

    @property
    def is_simulated(self) -> bool:
        return not self.on_gpu and self.language != "pytorch"

    def built(self, problem: Problem) -> "Solution":
        """Compile the solution, or check a Python file's syntax. This may raise CompileError."""
        if self.is_python:
            check_syntax(self.program.path)
            return self
        if not self.on_gpu:
            _check_runtime(self.program)
        solve = _solve_in(self.program, problem)
        major, minor = torch.cuda.get_device_capability() if self.on_gpu else (0, 0)
        image = library.build(self.program, [solve], 10 * major + minor or None)
        return replace(self, solve=solve, image=image)


def _check_runtime(program: Program) -> None:
    try:
        library.dialect_of(program).runtime.image()
    except CompileError as error:
        raise MachineError(f"the simulator does not build on this machine: {error}") from None


def check_syntax(path: Path) -> None:
    try:
        ast.parse(read_source(path), str(path))
    except SyntaxError as error:
        raise CompileError(f"{path}:{error.lineno}: error: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise CompileError(f"{path}: error: it nests too deeply for Python") from None


def _solve_in(program: Program, problem: Problem) -> FunctionDefinition:
    wanted = f'extern "C" void solve({problem.declaration})'
    named = [each for each in functions_of(PreprocessedSource.of(program)) if each.name == "solve"]
    if not named:
        raise CompileError(
            f"{program.path}: error: there is no solve; {problem.name} needs\n  {wanted}"
        )
    parameters = parameters_of(problem.declaration)
    for solve in named:
        alike = len(solve.parameters) == len(parameters) and solve.kind == "host"
        if alike and all(map(_serves, solve.parameters, parameters)):
            return solve
    what = "is a kernel" if solve.kind != "host" else f"has the wrong parameters\n  {solve}"
    raise CompileError(
        f"{solve.start.file}:{solve.start.number}: error: solve {what}\n"
        f"{problem.name} needs a host function\n  {wanted}"
    )


def _serves(given: Parameter, wanted: Parameter) -> bool:
    """Tell whether a parameter is close enough to the one that the problem declares.

    It may differ in const, in signedness and, if it is passed by value, in width.
    """
    if given.dtype is None or wanted.dtype is None or given.pointer != wanted.pointer:
        return False
    same_kind = given.dtype.is_floating_point == wanted.dtype.is_floating_point
    if given.pointer and given.dtype.is_floating_point:
        return given.dtype == wanted.dtype
    return same_kind and (not given.pointer or given.dtype.itemsize == wanted.dtype.itemsize)
