"""Build a user's file as a shared library, with a C entry point for each function wanted.

An entry takes addresses, 64-bit integers and doubles, and casts them to the function's own types.
So the function itself may have any linkage, and lie in any namespace.
"""

import ctypes
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opkiln.core.cache import cached
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.core.host_compiler import load_library
from opkiln.sim import toolchain
from opkiln.sim.bang import build as bang_build
from opkiln.sim.cuda import build as cuda_build
from opkiln.sim.cuda import nvcc
from opkiln.sim.device import Allocation, Device
from opkiln.sim.staging import Program, staged_text
from opkiln.workbench.user_code.loading.signatures import FunctionDefinition

ENTRIES_FILE = "<opkiln>"  # Compilers' messages give this name to the generated code.
_EXPORT = 'extern "C" __attribute__((visibility("default")))'
_C_TYPES = {
    ctypes.c_void_p: "void*",
    ctypes.c_longlong: "long long",
    ctypes.c_double: "double",
    None: "void",
}


@dataclass(frozen=True)
class Dialect:
    """What differs between CUDA and BANG C in building and calling a library."""

    simulator: Device
    runtime: toolchain.RuntimeLibrary
    build: Any  # (program, checked, entries) -> a library for the simulator
    configuration: str  # This goes between <<< and >>>, with eight numbers for {0} to {7}.
    last_error: str  # C++ statements that return the runtime's complaint, or null


DIALECTS = {
    ".cu": Dialect(
        cuda_build.DEVICE,
        cuda_build.RUNTIME,
        cuda_build.build_program,
        "dim3({0}, {1}, {2}), dim3({3}, {4}, {5}), {6}, (cudaStream_t){7}",
        "cudaError_t e = cudaGetLastError(); return e ? cudaGetErrorString(e) : nullptr;",
    ),
    ".mlu": Dialect(
        bang_build.DEVICE,
        bang_build.RUNTIME,
        bang_build.build_program,
        "cnrtDim3_t{{unsigned({0}), unsigned({1}), unsigned({2})}}, cnrtFunctionType_t({3}), 0",
        "cnrtRet_t e = cnrtGetLastError(); return e ? cnrtGetErrorStr(e) : nullptr;",
    ),
}


def dialect_of(program: Program) -> Dialect:
    return DIALECTS[".mlu" if program.is_bang else ".cu"]


def obstacle(function: FunctionDefinition) -> str | None:
    """Say why a function cannot be given an entry point, or return None if it can."""
    if function.is_template:
        return f'it is a template; name an instance, as in m["{function.name}<float, 3>"]'
    for parameter in function.parameters:
        if parameter.dtype is None and not (parameter.pointer and "void" in parameter.type):
            return f"its parameter `{parameter}` is neither a number nor a pointer to numbers"
    return None


def build(program: Program, functions: Sequence[FunctionDefinition], arch: int | None) -> bytes:
    """Build the library for a GPU of architecture `arch`, or for the simulator if that is None."""
    dialect = dialect_of(program)
    entries = "\n".join(
        [
            f'\n#line 1 "{ENTRIES_FILE}"',
            *(_entry(function, dialect) for function in functions),
            f"{_EXPORT} const char* opkiln_last_error() {{ {dialect.last_error} }}\n",
        ]
    )
    if arch is not None:
        return nvcc.build_library(program, entries, arch)
    # The simulator's own cache is keyed on preprocessed text, which takes a compiler run to get.
    key = [staged_text(program), entries, str(program.arch), str(program.is_counted)]
    key += toolchain.identity(dialect.runtime)
    return cached("load", key, lambda: dialect.build(program, True, entries))


def _entry(function: FunctionDefinition, dialect: Dialect) -> str:
    declared = [f"{_C_TYPES[carrier]} opkiln_{i}" for i, carrier in enumerate(_carriers(function))]
    first = len(declared) - len(function.parameters)
    arguments = ", ".join(
        f"{parameter.cast}opkiln_{i}" for i, parameter in enumerate(function.parameters, first)
    )
    configuration = dialect.configuration.format(*(f"opkiln_{i}" for i in range(8)))
    launch = f"<<<{configuration}>>>" if function.kind == "kernel" else ""
    call = f"{function.name}{launch}({arguments});"
    statement = f"return {call}" if function.result else call
    head = f"{_EXPORT} {_C_TYPES[_result(function)]} {_symbol(function)}({', '.join(declared)})"
    entry = f"{head} {{ {statement} }}"
    return f"namespace {function.scope[:-2]} {{ {entry} }}" if function.scope else entry


def _symbol(function: FunctionDefinition) -> str:
    return "opkiln_entry_" + re.sub(r"\W", "_", f"{function.scope}{function.name}")


def _carriers(function: FunctionDefinition) -> list[Any]:
    """Return the ctypes of an entry's parameters. A kernel's start with its launch's 8 numbers."""
    launch = [ctypes.c_longlong] * 8 if function.kind == "kernel" else []
    return launch + [
        ctypes.c_void_p
        if parameter.pointer
        else ctypes.c_double
        if parameter.dtype and parameter.dtype.is_floating_point
        else ctypes.c_longlong
        for parameter in function.parameters
    ]


def _result(function: FunctionDefinition) -> Any:
    dtype = function.result
    return dtype and (ctypes.c_double if dtype.is_floating_point else ctypes.c_longlong)


def undefined_symbol(error: OpkilnError) -> str | None:
    """Return the symbol for lack of which a library did not load, if that was the cause."""
    missing = re.search(r"undefined symbol: (\w+)", str(error))
    return missing[1] if missing else None


def load_checked(
    program: Program, image: bytes, load: Callable[[bytes], ctypes.CDLL]
) -> ctypes.CDLL:
    try:
        return load(image)
    except OpkilnError as error:
        if not (missing := undefined_symbol(error)):
            raise
        raise CompileError(
            f"{program.path}: error: {plain_name(missing)} is declared and used, but defined "
            "nowhere with those parameters; define it, or give the file that does"
        ) from None


class Library:
    """A library that `build` made, loaded into this process."""

    def __init__(self, program: Program, image: bytes, simulated: bool) -> None:
        self._image, self._simulator = image, dialect_of(program).simulator
        self._library = load_checked(
            program, image, self._simulator.load if simulated else load_library
        )
        # This returns the runtime's last error message, or None, and clears the error.
        self.last_error = self._library.opkiln_last_error
        self.last_error.restype = ctypes.c_char_p

    def entry(self, function: FunctionDefinition) -> Any:
        entry = self._library[_symbol(function)]
        entry.argtypes, entry.restype = _carriers(function), _result(function)
        return entry

    def simulate(
        self,
        entry: Any,
        values: Sequence[float],
        memory: Sequence[Allocation],
        check: bool,
        count: bool,
    ) -> None:
        """Call an entry that may touch `memory`, in a process whose report goes to a file."""
        with self._simulator.session(memory, check, count):
            entry(*values)
            self._simulator.take_report(self._image)  # This ends the call, and writes its counts.


def plain_name(symbol: str) -> str:
    """Return a function's unqualified name, given its mangled one."""
    name, rest = symbol, re.sub(r"^_ZN?L?", "", symbol)
    while rest != symbol and (length := re.match(r"L?(\d+)", rest)):
        end = length.end() + int(length[1])
        name, rest = rest[length.end() : end], rest[end:]
        if not symbol.startswith("_ZN"):
            break
    return name
