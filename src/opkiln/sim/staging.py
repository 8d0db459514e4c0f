"""Copy a user's file and its own headers to a folder, as clean UTF-8 that any compiler reads.

`#line` keeps every message pointing at the originals, which are never touched.
"""

import codecs
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from opkiln.core.errors import OpkilnError
from opkiln.core.sources import line_directive

MOST_BYTES = 4 << 20

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)', re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.MULTILINE)
_DEFINITION = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(?:=([^\r\n]*))?(?<!\\)")
_LINE_END = re.compile(r"\r{1,2}\n|\r")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Program:
    """A user's source file, and how to read it."""

    path: Path
    defines: Mapping[str, str] = field(default_factory=dict)  # they override the file's own
    include_dirs: Sequence[Path] = ()
    arch: int | None = None  # for BANG C, such as 372
    companions: Sequence[Path] = ()  # more files, which are compiled as if they followed it
    prefix: str = ""  # a header under this folder is also looked for without it

    @property
    def is_bang(self) -> bool:
        return self.path.suffix.lower() == ".mlu"

    def defining(self, more: Mapping[str, str]) -> "Program":
        return replace(self, defines={**self.defines, **more})

    def include_flags(self) -> list[str]:
        return [f"-I{folder.absolute()}" for folder in self.include_dirs]


def definitions(texts: Sequence[str]) -> dict[str, str]:
    """From the values of -D."""
    macros = {}
    for text in texts:
        if not (match := _DEFINITION.fullmatch(text)):
            raise OpkilnError(f"-D takes NAME or NAME=VALUE on one line, got {text!r}")
        macros[match[1]] = "1" if match[2] is None else match[2]
    return macros


def read_source(path: Path) -> str:
    try:
        if not path.is_file():
            reason = "it is not a regular file" if path.exists() else "there is no such file"
            raise OpkilnError(f"cannot read {path}: {reason}")
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise OpkilnError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MOST_BYTES:
        raise OpkilnError(f"{path} is larger than {MOST_BYTES >> 20} MiB, the limit for source")
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return _LINE_END.sub("\n", text).strip("\ufeff\x1a")
    raise OpkilnError(f"{path} is not text: it holds NUL bytes; give the source file")


def _likely_encodings(data: bytes) -> list[str]:
    if marked := [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)]:
        return marked[:1]
    if data.count(0) > len(data) // 4:  # UTF-16 with no mark: ASCII has a zero in every unit
        return ["utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"]
    return ["utf-8", "gb18030", "latin-1"]


def stage(
    program: Program, folder: Path, substitute: Callable[[str], str | None] = lambda _: None
) -> Path:
    """Returns the copy of the main file.

    `substitute` is asked about each header that is not the user's, and may answer with a line to
    stand for the `#include`.
    """
    copies: dict[Path, Path] = {}

    def copy(path: Path, preamble: str = "") -> Path:
        identity = path.resolve()
        if identity not in copies:
            copies[identity] = folder / f"staged-{len(copies)}.{'mlu' if program.is_bang else 'cu'}"
            text = _DEFINE.sub(override, read_source(path))
            text = _INCLUDE.sub(lambda match: include(match, path), text)
            heading = line_directive(1, path.absolute())
            copies[identity].write_text(f"{preamble}{heading}\n{text}\n", encoding="utf-8")
        return copies[identity]

    def override(match: re.Match[str]) -> str:
        return match[0] + "_OVERRIDDEN" * (match[1] in program.defines)

    def include(match: re.Match[str], includer: Path) -> str:
        if header := _own_header(program, match, includer):
            return f'#include "{copy(header).name}"'
        replacement = substitute((match[1] or match[2]).replace("\\", "/"))
        return match[0] if replacement is None else replacement

    defines = "".join(f"#define {name} {value}\n" for name, value in program.defines.items())
    main = copy(program.path, f'#line 1 "<-D>"\n{defines}')
    with main.open("a", encoding="utf-8") as file:
        file.writelines(f'#include "{copy(each).name}"\n' for each in program.companions)
    return main


def _own_header(program: Program, include: re.Match[str], includer: Path) -> Path | None:
    name = (include[1] or include[2]).replace("\\", "/")
    folders = [includer.parent] * bool(include[1]) + list(program.include_dirs)
    names = dict.fromkeys([name, name.removeprefix(program.prefix)])
    return next((f / each for each in names for f in folders if (f / each).is_file()), None)


def flattened(program: Program, file: Path, marks_lines: bool = True) -> str:
    """One of the program's files as one text, with each of the user's headers in it once."""
    seen: set[Path] = set()

    def mark(number: int, path: Path) -> str:
        return f"{line_directive(number, path.absolute())}\n" * marks_lines

    def text_of(path: Path) -> str:
        def expand(match: re.Match[str]) -> str:
            if not (header := _own_header(program, match, path)):
                return match[0]
            return f"{text_of(header)}\n{mark(match.string.count(chr(10), 0, match.start()) + 1, path)}"

        if path.resolve() in seen:
            return ""
        seen.add(path.resolve())
        text = _DEFINE.sub(
            lambda m: m[0] + "_OVERRIDDEN" * (m[1] in program.defines), read_source(path)
        )
        return mark(1, path) + _INCLUDE.sub(expand, text.replace("#pragma once", ""))

    defines = "".join(f"#define {name} {value}\n" for name, value in program.defines.items())
    return f"{defines}{text_of(file)}\n"
