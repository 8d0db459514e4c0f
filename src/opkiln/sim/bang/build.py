"""Build BANG C for the simulator: a whole program, or a library."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from opkiln.core.cache import cached
from opkiln.core.errors import CompileError, OpkilnError, unknown_name
from opkiln.sim import toolchain
from opkiln.sim.bang.passes import compile_file
from opkiln.sim.device import Device
from opkiln.sim.staging import Program, stage

ARCHS = {"mtp_592": 592, "mtp_372": 372}
ALIASES = {"compute_50": "mtp_592", "compute_30": "mtp_372"}
ARCH, CORES = 592, 48  # These defaults must match native/model.h.
# A definition of this name also sets the type of every launch.
TASK_TYPE = "TASK_TYPE"

RUNTIME = toolchain.RuntimeLibrary(
    main=Path(__file__).with_name("native") / "runtime.cpp",
    include_dir=Path(__file__).resolve().with_name("include"),
    wrapped=(),
)
DEVICE = Device(RUNTIME)

_TYPE_NAME = re.compile(r"(?:cnrt_?func_?type_?)?(block|union(?:1|2|4|8|16))", re.IGNORECASE)
# cncc takes any Unicode space for a space, and g++ does not. Those in strings stay as they are.
_ODD_SPACE = re.compile(r'("(?:[^"\\\n]|\\.)*")|[\u00a0\u3000]')
_MISSING_NAME = re.compile(
    r"undeclared identifier .((?:__|cn)\w+)|[\u2018']((?:__|cn)\w+)[\u2019'] was not declared"
)


def arch_named(name: str) -> int:
    if (arch := ARCHS.get(ALIASES.get(name.lower(), name.lower()))) is None:
        raise unknown_name("architecture", name, ARCHS)
    return arch


def task_type_named(name: str) -> str | None:
    """Turn a name such as Union1 into CNRT's constant, or return None if it is no task type."""
    match = _TYPE_NAME.fullmatch(name.strip())
    return match and f"cnrtFuncType{match[1].title()}"


def build_program(program: Program, checked: bool = True, entries: str | None = None) -> bytes:
    """Build a program or, with `entries` (C++ code to append to the file), a library.

    `checked` changes nothing, since the counts need every scalar access to be traced anyway.
    """
    arch, library = program.arch or ARCH, entries is not None
    with explaining(program.path):
        text = preprocessed(program, entries or "")
        key = [text, str(library), *toolchain.identity(RUNTIME)]
        return cached("sim", key, lambda: _build(text, arch, library))


def preprocessed(program: Program, entries: str = "") -> str:
    """Preprocess a file of BANG C, or one of plain C++ that may use the host's API."""
    flags = [*program.include_flags(), "-DOKSIM_USERS_CODE"]
    if "NDEBUG" in program.defines:
        flags.append("-DNDEBUG")
    if task_type := task_type_named(program.defines.get(TASK_TYPE, "")):
        program = program.defining({TASK_TYPE: task_type})
        flags.append(f"-DOKSIM_TASK_TYPE={task_type}")
    with toolchain.scratch_folder() as folder:
        main = stage(program, folder, _substitute)
        for file in folder.iterdir():
            text = _ODD_SPACE.sub(lambda found: found[1] or " ", file.read_text("utf-8"))
            file.write_text(text + entries * (file == main), "utf-8")
        return _preprocess(main, program.arch or ARCH, flags)


def build_library(text: str) -> bytes:
    """Build a library from source text whose own headers are already expanded."""

    def build() -> bytes:
        with toolchain.scratch_folder() as folder:
            (folder / "kernel.mlu").write_text(text, "utf-8")
            return _build(_preprocess(folder / "kernel.mlu", ARCH, []), ARCH, library=True)

    return cached("sim", [text, *toolchain.identity(RUNTIME)], build)


def _preprocess(main: Path, arch: int, flags: list[str]) -> str:
    if arch not in ARCHS.values():
        raise OpkilnError(f"the simulator has no mtp_{arch}; choose from {', '.join(ARCHS)}")
    prelude = ["-include", "bang.h"] if main.suffix == ".mlu" else []
    return toolchain.preprocess(main, RUNTIME, [f"-DOKSIM_ARCH={arch}", *prelude, *flags])


def _build(text: str, arch: int, library: bool) -> bytes:
    # Python lends a library ordinary memory, so only tracing shows when its host code touches that.
    files = compile_file(text, arch, traces_host=library)
    return toolchain.link(files, RUNTIME, "library" if library else "program")


def _substitute(header: str) -> str | None:
    if re.fullmatch(r"bang_\w+\.h", header):
        return "#include <bang.h>"
    if re.fullmatch(r"(cnnl_\w+|cncl\w*|mlu_op\w*)\.h", header):
        return f"#error the simulator provides BANG C and CNRT, and not {header}"
    return None


@contextlib.contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Add the likely cause to a compiler's error about this file."""
    try:
        yield
    except CompileError as error:
        log = str(error)
        names = sorted({first or second for first, second in _MISSING_NAME.findall(log)})
        if plain := toolchain.missing_main(log, path):
            log = plain
        elif any(name.startswith("cnnl") for name in names):
            log += "\nnote: CNNL, the vendor's operator library, is not simulated"
        elif names:
            log += f"\nnote: if BANG C has {', '.join(names)}, the simulator does not provide it"
        raise CompileError(log) from None
