"""Stand in for cncc: build a simulated program from cncc's command line."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from opkiln.core.cache import write_atomically
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.sim.bang.build import RUNTIME, arch_named, build_program
from opkiln.sim.report import read_report
from opkiln.sim.staging import Program, definitions

MARK = "opkiln's stand-in for cncc"
_TAKE_A_VALUE = ("-o", "-I", "-D", "-L", "-l", "-x", "--bang-mlu-arch", "--bang-arch")
_IGNORED = ("-O", "-l", "-L", "-W", "-w", "-f", "-g", "-std=", "-pthread", "-x", "--neuware-path")


def install(home: Path) -> Path:
    """Write `bin/cncc` under `home`, as in NEUWARE_HOME. Only an earlier stand-in is replaced."""
    script = home.absolute() / "bin" / "cncc"
    command = shlex.join([sys.executable, "-P", "-m", "opkiln.sim.bang.stand_in"])
    text = f'#!/bin/sh\n# {MARK}\nexec {command} "$0" "$@"\n'
    try:
        if os.path.lexists(script) and not is_stand_in(script):
            raise OpkilnError(f"{script} exists and is not the stand-in; choose another folder")
        write_atomically(script, os.fsencode(text))
        script.chmod(0o755)
    except OSError as error:
        raise OpkilnError(f"cannot write {script}: {error.strerror}") from error
    return script


def is_stand_in(program: Path) -> bool:
    with program.open("rb") as file:
        return MARK.encode() in file.read(256)


def _options(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Map each option that matters to its values. The files are listed under ""."""
    options: dict[str, list[str]] = {name: [] for name in ("", "-shared", *_TAKE_A_VALUE)}
    words = iter(arguments)
    for word in words:
        name = next((name for name in _TAKE_A_VALUE if word.startswith(name)), None)
        if name:
            options[name].append(word[len(name) :].removeprefix("=") or next(words, ""))
        elif word == "-shared" or not word.startswith("-"):
            options[word if word == "-shared" else ""].append(word)
        elif not word.startswith(_IGNORED):
            raise OpkilnError(f"the stand-in builds whole programs and libraries; it has no {word}")
    return options


def _build(home: Path, arguments: Sequence[str]) -> None:
    options = _options(arguments)
    if len(files := options[""]) != 1 or not files[0].lower().endswith(".mlu"):
        raise OpkilnError(f"the stand-in takes one .mlu file, got {' '.join(files) or 'none'}")
    archs = options["--bang-mlu-arch"] + options["--bang-arch"]
    folders = list(map(Path, options["-I"]))
    arch = arch_named(archs[-1]) if archs else None
    program = Program(Path(files[0]), definitions(options["-D"]), folders, arch)
    output, libraries = Path((options["-o"] or ["a.out"])[-1]), home / "lib64"
    if output.resolve() == program.path.resolve():
        raise OpkilnError(f"-o {output} would overwrite the source")
    image = build_program(program, entries="" if options["-shared"] else None, home=str(libraries))
    try:
        if not (libraries / RUNTIME.name).exists():
            write_atomically(libraries / RUNTIME.name, RUNTIME.image())
        write_atomically(output, image)
        output.chmod(0o755)
    except OSError as error:
        raise OpkilnError(f"cannot write {error.filename}: {error.strerror}") from error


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
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
