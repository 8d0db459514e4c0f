"""Stand in for cncc: build a simulated program from cncc's command line."""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from opkiln.core.cache import cached, write_atomically
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.sim import toolchain
from opkiln.sim.bang.build import (
    ALIASES,
    ARCH,
    ARCHS,
    RUNTIME,
    arch_named,
    explaining,
    preprocessed,
)
from opkiln.sim.bang.passes import compile_file
from opkiln.sim.report import read_report
from opkiln.sim.staging import Program, definitions

MARK = "opkiln's stand-in for cncc"
_TAKE_A_VALUE = ("-o", "-I", "-isystem", "-D", "-L", "-l", "-x", "--bang-mlu-arch", "--bang-arch")
_SWITCHES = ("-c", "-shared", "--bang-wram-align64")
_IGNORED = (
    *("-O", "-W", "-w", "-f", "-g", "-std=", "-pthread", "-m64", "--target="),
    *("--neuware-path", "--no-neuware-version-check", "--bang-wram-align16"),
)
_SOURCES, _OBJECTS = (".mlu", ".cpp", ".cc", ".cxx"), (".o", ".a", ".so")
_VENDORS = ("cnrt", "cndrv", "cndev")  # The simulator's one library stands in for these.


def install(home: Path) -> Path:
    """Write `bin/cncc` and `include` under `home`. Only an earlier stand-in is replaced."""
    script = home.absolute() / "bin" / "cncc"
    command = shlex.join([sys.executable, "-P", "-m", "opkiln.sim.bang.stand_in"])
    text = f'#!/bin/sh\n# {MARK}\nexec {command} "$0" "$@"\n'
    try:
        if os.path.lexists(script) and not is_stand_in(script):
            raise OpkilnError(f"{script} exists and is not the stand-in; choose another folder")
        write_atomically(script, os.fsencode(text))
        script.chmod(0o755)
        if not os.path.lexists(headers := script.parents[1] / "include"):
            headers.symlink_to(RUNTIME.include_dir)
    except OSError as error:
        raise OpkilnError(f"cannot write {script}: {error.strerror}") from error
    return script


def is_stand_in(program: Path) -> bool:
    with program.open("rb") as file:
        return MARK.encode() in file.read(256)


def _options(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Map each option that matters to its values. The files are listed under ""."""
    options: dict[str, list[str]] = {name: [] for name in ("", *_SWITCHES, *_TAKE_A_VALUE)}
    words = iter(arguments)
    for word in words:
        name = next((name for name in _TAKE_A_VALUE if word.startswith(name)), None)
        if name:
            options[name].append(word[len(name) :].removeprefix("=") or next(words, ""))
        elif word in _SWITCHES or not word.startswith("-"):
            options[word if word in _SWITCHES else ""].append(word)
        elif not word.startswith(_IGNORED):
            raise OpkilnError(f"the stand-in has no {word}")
    return options


def _arch(names: Sequence[str]) -> int:
    """Of several architectures, pick the newest that the simulator has."""
    known = [name for name in names if name.lower() in (*ARCHS, *ALIASES)]
    return max(map(arch_named, known or names), default=ARCH)


def _compiled(source: Path, options: dict[str, list[str]]) -> bytes:
    arch = _arch(options["--bang-mlu-arch"] + options["--bang-arch"])
    banks = 64 if options["--bang-wram-align64"] else 16
    folders = list(map(Path, options["-I"] + options["-isystem"]))
    program = Program(source, definitions(options["-D"]), folders, arch)

    def build() -> bytes:
        if not program.is_bang:
            return toolchain.compile_unit(text, False, ["-c", "-O3", "-fvisibility=default"])
        files = compile_file(text, arch, traces_host=False, exports=True, banks=banks)
        return toolchain.link(files, RUNTIME, "object")

    with explaining(source):
        text = preprocessed(program)
        return cached("sim", [text, str(banks), "object", *toolchain.identity(RUNTIME)], build)


def _build(home: Path, arguments: Sequence[str]) -> None:
    options = _options(arguments)
    files, named = list(map(Path, options[""])), options["-o"][-1:]
    sources = [file for file in files if file.suffix.lower() in _SOURCES]
    others = [file for file in files if file not in sources]
    if not files or any(file.suffix not in _OBJECTS for file in others):
        got = " ".join(map(str, others)) or "none"
        raise OpkilnError(f"the stand-in takes {', '.join(_SOURCES + _OBJECTS)} files, got {got}")
    if options["-c"] and (others or (named and len(sources) > 1)):
        raise OpkilnError("-c takes only sources, and only one of them with -o")
    if named and Path(named[0]).resolve() in [file.resolve() for file in files]:
        raise OpkilnError(f"-o {named[0]} would overwrite an input")

    _provide_runtime(home / "lib64")
    objects = [_compiled(source, options) for source in sources]
    if options["-c"]:
        for source, image in zip(sources, objects, strict=True):
            write_atomically(Path(named[0] if named else f"{source.stem}.o"), image)
        return
    flags = [*(str(file.absolute()) for file in others), *(f"-L{each}" for each in options["-L"])]
    flags += [f"-l{name}" for name in options["-l"] if name not in _VENDORS]
    with explaining(files[0]):
        image = toolchain.link(
            {f"{at}.o": image for at, image in enumerate(objects)},
            RUNTIME,
            "library" if options["-shared"] else "program",
            str(home / "lib64"),
            flags,
        )
    write_atomically(output := Path(named[0] if named else "a.out"), image)
    output.chmod(0o755)


def _provide_runtime(libraries: Path) -> None:
    """Write the runtime, with links under the vendor's names for builds that link with g++."""
    if (libraries / RUNTIME.name).exists():
        return
    write_atomically(libraries / RUNTIME.name, RUNTIME.image())
    for link in (libraries / f"lib{name}.so" for name in _VENDORS):
        # Several files may be compiled at once, and a real library is never replaced.
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            if link.is_symlink() and link.readlink().name.startswith("libopkiln-sim"):
                link.unlink()
            link.symlink_to(RUNTIME.name)


def main(script: str, *arguments: str) -> int:
    if arguments[:1] == ("--print-findings",):  # A program that we built asks this as it ends.
        report = read_report(sys.stdin.read(), Path(arguments[1]).read_bytes())
        print(*report.findings, sep="\n", file=sys.stderr)
        return 0
    announcement = f"cncc: this is {MARK}; what it builds is simulated, and its times are estimates"
    if {"--version", "-v", "--help"} & set(arguments):
        print(announcement)
        return 0
    print(announcement, file=sys.stderr)
    try:
        _build(Path(script).resolve().parents[1], arguments)
    except OpkilnError as error:
        print(error if isinstance(error, CompileError) else f"cncc: {error}", file=sys.stderr)
        return 1 if isinstance(error, CompileError) else 2
    except OSError as error:
        print(f"cncc: cannot write {error.filename}: {error.strerror}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
