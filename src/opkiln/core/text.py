"""Read a text file in any of the encodings that editors and spreadsheets save."""

import math
import re
from pathlib import Path

import charset_normalizer

from opkiln.core.errors import OpkilnError

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
_LINE_END = re.compile(r"\r{1,2}\n|\r")


def read_text(path: Path, kind: str, most_bytes: int, is_code: bool = False) -> str:
    """Return the file's text, with Unix line ends. `kind` names the sort of file in errors."""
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
    matches = charset_normalizer.from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        # The default is meant for prose, and refuses code that is dense with symbols.
        threshold=2.0,
        # The English words of code say nothing about the language of its comments.
        language_threshold=math.inf if is_code else 0.1,
        preemptive_behaviour=False,
    )
    # The matches come likeliest first, but bytes are almost never valid UTF-8 by chance.
    best = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if best is None or "\0" in str(best):
        raise OpkilnError(
            f"{path} is not text in UTF-8, UTF-16, UTF-32, GB18030 or Windows-1252, or it holds "
            f"NUL bytes; give the {kind} file, saved as UTF-8"
        )
    return _LINE_END.sub("\n", str(best)).strip("\ufeff\x1a")
