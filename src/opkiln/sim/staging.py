"""Copy a user's file and its own headers to a folder, as clean UTF-8 that any compiler reads.

`#line` keeps every message pointing at the originals, which are never touched.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from opkiln.core.errors import OpkilnError
from opkiln.core.sources import line_directive
from opkiln.core.text import read_text
from opkiln.sim.cuda.cards import CARDS
from opkiln.sim.overrides import Overrides
from opkiln.sim.toolchain import scratch_folder

MOST_BYTES = 4 << 20

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)', re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.MULTILINE)
_DEFINITION = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(?:=([^\r\n]*))?(?<!\\)")


@dataclass(frozen=True)
class Program:
    """A user's source file, and how to read it."""

    path: Path
    defines: Mapping[str, str] = field(default_factory=dict)  # They override the file's own.
    include_dirs: Sequence[Path] = ()
    arch: int | None = None  # such as 90 for sm_90, or 372 for mtp_372
    companions: Sequence[Path] = ()  # more files, which are compiled as if they followed it
    prefix: str = ""  # An #include that starts with this folder is also tried without it.
    flags: Sequence[str] = ()  # for the preprocessor; headers that they lead to are not staged
    others: Sequence[Path] = ()  # more files, which are compiled apart and linked with it
    libraries: Sequence[str] = ()  # as -l names them
    is_extension: bool = False  # It is one file of a PyTorch extension, built as PyTorch would.
    has_pytorch: bool = False  # It gets PyTorch's own headers and libraries, not the small header.
    is_counted: bool = False  # The CUDA simulator's build counts instructions, for the cost model.

    @property
    def is_bang(self) -> bool:
        return self.path.suffix.lower() == ".mlu"

    def at(self, path: Path) -> "Program":
        """Return a program like this one in another file, without an `arch` of another language."""
        moved = replace(self, path=path)
        return moved if moved.is_bang == (self.arch not in CARDS) else replace(moved, arch=None)

    def units(self) -> list["Program"]:
        """Return a program for each file that is compiled apart. Each still knows of the others."""
        paths = [self.path, *self.others]
        return [replace(self, path=path, others=[p for p in paths if p != path]) for path in paths]

    def defining(self, more: Mapping[str, str]) -> "Program":
        return replace(self, defines={**self.defines, **more})

    def include_flags(self) -> list[str]:
        return [f"-I{folder.absolute()}" for folder in self.include_dirs] + list(self.flags)


def definitions(texts: Sequence[str]) -> dict[str, str]:
    """Parse the values of -D, each NAME or NAME=VALUE, into macros."""
    macros = {}
    for text in texts:
        if not (match := _DEFINITION.fullmatch(text)):
            raise OpkilnError(f"-D takes NAME or NAME=VALUE on one line, got {text!r}")
        macros[match[1]] = "1" if match[2] is None else match[2]
    return macros


def read_source(path: Path) -> str:
    return read_text(path, "source", MOST_BYTES, is_code=True)


def stage(
    program: Program, folder: Path, substitute: Callable[[str], str | None] = lambda _: None
) -> Path:
    """Copy the program's files into `folder`, and return the copy of the main one.

    `substitute` is asked about each header that is not the user's, and may answer with a line to
    stand for the `#include`.
    """
    copies: dict[Path, Path] = {}
    overrides = _overrides(program)

    def copy(path: Path, preamble: str = "") -> Path:
        identity = path.resolve()
        if identity not in copies:
            copies[identity] = folder / f"staged-{len(copies)}.{'mlu' if program.is_bang else 'cu'}"
            text = _overridden(read_source(path), overrides)
            text = _INCLUDE.sub(lambda match: include(match, path), text)
            heading = line_directive(1, path.absolute())
            copies[identity].write_text(f"{preamble}{heading}\n{text}\n", encoding="utf-8")
        return copies[identity]

    def include(match: re.Match[str], includer: Path) -> str:
        if header := _own_header(program, match, includer):
            return f'#include "{copy(header).name}"'
        replacement = substitute((match[1] or match[2]).replace("\\", "/"))
        return match[0] if replacement is None else replacement

    main = copy(program.path, f'#line 1 "<-D>"\n{_define_lines(overrides)}')
    with main.open("a", encoding="utf-8") as file:
        file.writelines(f'#include "{copy(each).name}"\n' for each in program.companions)
    return main


def staged_text(program: Program) -> str:
    """Return all the text that a compiler will read of the user's files."""
    with scratch_folder() as folder:
        stage(program, folder)
        return "".join(path.read_text("utf-8") for path in sorted(folder.iterdir()))


def includes_in(text: str) -> list[str]:
    return [match[1] or match[2] for match in _INCLUDE.finditer(text)]


def _overrides(program: Program) -> Overrides:
    texts: dict[Path, str] = {}
    pending = [program.path, *program.companions, *program.others] if program.defines else []
    for path in pending:
        if path.resolve() not in texts:
            texts[path.resolve()] = text = read_source(path)
            pending += headers_of(program, path, text)
    return Overrides(program.defines, list(texts.values()))


def _define_lines(overrides: Overrides) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in overrides.macros.items())


def _overridden(text: str, overrides: Overrides) -> str:
    """Rename the text's own definition of each macro that -D gives, so that -D wins."""
    text = overrides.applied(text)
    return _DEFINE.sub(lambda m: f"{m[0]}_OVERRIDDEN" if m[1] in overrides.macros else m[0], text)


def _own_header(program: Program, include: re.Match[str], includer: Path) -> Path | None:
    name = (include[1] or include[2]).replace("\\", "/")
    folders = [includer.parent, *program.include_dirs] if include[1] else program.include_dirs
    names = dict.fromkeys([name, name.removeprefix(program.prefix)])
    return next((f / each for each in names for f in folders if (f / each).is_file()), None)


def headers_of(program: Program, file: Path, text: str) -> list[Path]:
    """Return the user's own headers that `file` includes directly. `text` is the file's text."""
    return list(filter(None, (_own_header(program, m, file) for m in _INCLUDE.finditer(text))))


def flattened(program: Program, file: Path, marks_lines: bool = True) -> str:
    """Return a file's text, with each of the user's own headers expanded into it once."""
    seen: set[Path] = set()
    overrides = _overrides(program)

    def mark(number: int, path: Path) -> str:
        return f"{line_directive(number, path.absolute())}\n" if marks_lines else ""

    def text_of(path: Path) -> str:
        def expand(match: re.Match[str]) -> str:
            if not (header := _own_header(program, match, path)):
                return match[0]
            line = match.string.count("\n", 0, match.start()) + 1
            return f"{text_of(header)}\n{mark(line, path)}"

        if path.resolve() in seen:
            return ""
        seen.add(path.resolve())
        text = _overridden(read_source(path), overrides)
        return mark(1, path) + _INCLUDE.sub(expand, text.replace("#pragma once", ""))

    return f"{_define_lines(overrides)}{text_of(file)}\n"
