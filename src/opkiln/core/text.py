"""Read a text file however it was saved."""

import codecs
import re
from pathlib import Path

from opkiln.core.errors import OpkilnError

_LINE_END = re.compile(r"\r{1,2}\n|\r")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, kind: str, most_bytes: int) -> str:
    """`kind` names the sort of file in errors, such as "source"."""
    try:
        if not path.is_file():
            reason = "it is not a regular file" if path.exists() else "there is no such file"
            raise OpkilnError(f"cannot read {path}: {reason}")
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise OpkilnError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > most_bytes:
        raise OpkilnError(f"{path} is larger than {most_bytes >> 20} MiB, the limit for {kind}")
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return _LINE_END.sub("\n", text).strip("\ufeff\x1a")
    raise OpkilnError(f"{path} is not text: it holds NUL bytes; give the {kind} file")


def _likely_encodings(data: bytes) -> list[str]:
    if marked := [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)]:
        return marked[:1]
    if data.count(0) > len(data) // 4:  # UTF-16 with no mark: ASCII has a zero in every unit
        return ["utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"]
    return ["utf-8", "gb18030", "latin-1"]
