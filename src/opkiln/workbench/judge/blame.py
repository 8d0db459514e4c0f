"""Decide whose fault an exception is: the solution's, the machine's or the simulator's."""

import errno
from pathlib import Path

from opkiln.core import host_compiler
from opkiln.core.errors import CompileError, MachineError, OpkilnError
from opkiln.sim.report import Finding, KernelFault
from opkiln.workbench.user_code.scripts import causes, line_of

# PyTorch and Triton begin their complaints so.
_MISSING_TOOLS = ("Ninja is required", "CUDA_HOME environment", "Failed to find C compiler")


def error_in(path: Path, kind: str, message: str, hint: str = "", line: int = 0) -> Finding:
    return Finding(kind, "error", str(path.absolute()), line, message, hint)


def crash_of(path: Path, error: Exception, on_simulated_gpu: bool) -> Finding:
    """Return the finding for an exception of the solution in `path`.

    This raises CompileError if a kernel does not build, and another OpkilnError if the solution
    cannot be judged here.
    """
    chain, line = causes(error), line_of(path, error)
    _check_machine(chain[-1])
    for each in chain if on_simulated_gpu else ():
        if isinstance(each, (CompileError, MachineError)):
            raise each
        if _is_the_simulators(each):
            raise OpkilnError(f"the simulator cannot judge this solution: {path}:{line}: {each}")
    if any(map(_is_a_compilers, chain)):
        raise CompileError(f"{path}:{line}: error: {error}")
    return error_in(path, "crash", f"{type(chain[-1]).__name__}: {chain[-1]}", line=line)


def as_compile_error(crash: Finding) -> CompileError:
    """A solution that crashes while it is being loaded counts as one that does not build."""
    return CompileError(f"{crash.file}:{crash.line}: error: {crash.message}")


def _check_machine(error: BaseException) -> None:
    """Raise if a solution failed only because the disk is full or a tool is missing."""
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    lacks_triton = isinstance(error, ModuleNotFoundError) and error.name == "triton"
    is_said = isinstance(error, MachineError) or str(error).startswith(_MISSING_TOOLS)
    if is_full or lacks_triton or is_said:
        raise MachineError(f"the solution cannot run on this machine: {error}")
    if isinstance(error, RuntimeError):
        host_compiler.check_machine(str(error))


def _is_the_simulators(error: BaseException) -> bool:
    """Tell whether the simulated GPU refused something that a real one may do."""
    if isinstance(error, NotImplementedError):  # Its C++ part can raise only PyTorch's errors.
        return "the simulated GPU" in str(error)
    return isinstance(error, OpkilnError) and not isinstance(error, (KernelFault, TypeError))


def _is_a_compilers(error: BaseException) -> bool:
    """Tell whether Triton, or PyTorch's builder of extensions, refused some source."""
    kinds = (kind.__name__ for kind in type(error).__mro__)
    return "CompilationError" in kinds or str(error).startswith("Error building extension")
