"""Find the tokens of a user's code in preprocessed C++, and edit them without moving any line.

Working after the preprocessor means that comments and dead branches are gone, and that whatever
hid in a macro is in plain sight.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from opkiln.core.errors import CompileError
from opkiln.sim.lines import Line

ASM_KEYWORDS = ("asm", "__asm", "__asm__")
_MARKER = re.compile(r'^# (\d+) "((?:[^"\\\n]|\\.)*)"([ \d]*)\n', re.MULTILINE)
_TOKEN = re.compile(
    r"""(?:u8|[uUL])?R"(?P<fence>[^\s()\\]{,16})\(.*?(?:\)(?P=fence)"|\Z)
      | "(?:[^"\\\n]|\\.)*"? | '(?:[^'\\\n]|\\.)*'?
      | ^\#[^\n]* | \d[\w.']* | [\w$]+ | :: | -> | \n | \S""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2})|(.))")
# Real code has each token read fewer than 20 times. The limit keeps the time linear for any text.
_MOST_READS_OF_A_TOKEN = 100
_PAIRS = {"(": ")", "[": "]", "{": "}"}
_BACKWARD = {closing: opening for opening, closing in _PAIRS.items()}


class Token(NamedTuple):
    text: str
    start: int
    file: str
    line: int
    is_users: bool


class Code:
    """The tokens outside system headers, indexed by position. Each `<` and `>` is its own token.

    A system header is read too if `worth_reading` matches in it.
    """

    def __init__(self, preprocessed: str, worth_reading: re.Pattern[str] | None = None) -> None:
        self._text = preprocessed
        self._tokens = list(_tokens(preprocessed, worth_reading))
        self._edits: dict[int, str] = {}
        self.words = [token.text for token in self._tokens]
        self._reads_left = _MOST_READS_OF_A_TOKEN * (len(self.words) + 1000)
        self._partners: dict[int, int] = {}

    def __getitem__(self, at: int) -> str:
        """Return the token's text, or an empty string past either end."""
        self._reads_left -= 1
        if self._reads_left < 0:
            raise self.error(at, "the code here is nested too deeply, or its statements never end")
        return self.words[at] if 0 <= at < len(self.words) else ""

    def find(self, *words: str) -> list[int]:
        """Return each position at which this sequence of tokens starts."""
        starts = (at for at, word in enumerate(self.words) if word == words[0])
        return [at for at in starts if tuple(self.words[at : at + len(words)]) == words]

    def partner(self, at: int) -> int:
        """Return the position of the bracket that matches the one at `at`."""
        if at in self._partners:
            return self._partners[at]
        if self[at] not in _PAIRS and self[at] not in _BACKWARD:
            raise self.error(at, f"a bracket must follow {self[at - 1]}")
        step, pairs = (1, _PAIRS) if self[at] in _PAIRS else (-1, _BACKWARD)
        waiting = [at]
        while waiting and self[at + step]:
            at += step
            if self[at] in pairs:
                waiting.append(at)
            elif self[at] == pairs[self[waiting[-1]]]:
                self._partners[waiting.pop()] = at
            elif self[at] in pairs.values():
                # Either bracket may be the wrong one, but a brace seldom is.
                raise self._unmatched(at if self[waiting[-1]] in "{}" else waiting[-1])
        if waiting:
            raise self._unmatched(waiting[-1])
        return at

    def _unmatched(self, at: int) -> CompileError:
        return self.error(at, f"this {self[at]} has no partner")

    def walk(self, at: int) -> Iterator[int]:
        """Yield the positions from `at` on, stepping over whatever is inside brackets."""
        while self[at]:
            yield at
            at = (self.partner(at) if self[at] in _PAIRS else at) + 1

    def start_of_declaration(self, at: int) -> int:
        while self[at - 1] not in ("", ";", "{", "}", ":"):
            at = self.partner(at - 1) if self[at - 1] == ")" else at - 1
        return at

    def is_in_function_or_class(self, at: int) -> bool:
        """Tell whether the nearest brace around a token is other than a namespace's."""
        while (at := at - 1) >= 0 and self.words[at] != "{":
            at = self.partner(at) if self.words[at] == "}" else at
        heading = self.words[self.start_of_declaration(at) : at] if at >= 0 else ["namespace"]
        return "namespace" not in heading and heading[-1:] != ['"C"']

    def is_users(self, at: int) -> bool:
        return self._tokens[at].is_users

    def touches_next(self, at: int) -> bool:
        """Tell whether no space stands between this token and the next."""
        return self._tokens[at + 1].start == self._tokens[at].start + len(self.words[at])

    def replace(self, at: int, text: str, count: int = 1) -> None:
        self._edits.update({at + offset: "" if offset else text for offset in range(count)})

    def surround(self, at: int, before: str = "", after: str = "") -> None:
        self._edits[at] = before + self._edits.get(at, self[at]) + after

    def cut(self, first: int, last: int) -> str:
        """Remove these tokens, and return them as one line."""
        text = self.spelled(first, last)
        self.replace(first, "", last + 1 - first)
        return text

    def spelled(self, first: int, last: int) -> str:
        """Return these tokens as one line, with the edits so far."""
        pieces = []
        for at in range(first, last + 1):
            pieces.append(
                ("" if at and self.touches_next(at - 1) else " ") + self._edits.get(at, self[at])
            )
        return "".join(pieces)

    def place(self, at: int) -> Line:
        return Line(self._tokens[at].file, self._tokens[at].line)

    def error(self, at: int, message: str) -> CompileError:
        token = self._tokens[min(at, len(self._tokens) - 1)]
        return CompileError(f"{token.file}:{token.line}: error: {message}")

    def edited(self) -> str:
        pieces, done = [], 0
        for at, text in sorted(self._edits.items()):
            token = self._tokens[at]
            pieces += [self._text[done : token.start], text]
            done = token.start + len(token.text)
        return "".join([*pieces, self._text[done:]])


def _tokens(text: str, worth_reading: re.Pattern[str] | None) -> Iterator[Token]:
    markers = list(_MARKER.finditer(text))
    pieces = list(zip(markers, [*(m.start() for m in markers[1:]), len(text)], strict=True))
    # Flag 1 enters a file and 3 means a system header; 3 alone also marks a system's macro.
    system_headers = {marker[2] for marker in markers if {"1", "3"} <= set(marker[3].split())}
    skipped = system_headers - {
        marker[2]
        for marker, end in pieces
        if worth_reading and worth_reading.search(text, marker.end(), end)
    }
    for marker, end in pieces:
        if marker[2] in skipped:
            continue
        file, line = _unescaped(marker[2]), int(marker[1])
        for match in _TOKEN.finditer(text, marker.end(), end):
            if match[0][0] not in "#\n":
                yield Token(match[0], match.start(), file, line, marker[2] not in system_headers)
            line += match[0].count("\n")


def _unescaped(name: str) -> str:
    def meant(escape: re.Match[bytes]) -> bytes:
        return bytes([int(escape[1], 8)]) if escape[1] else escape[2].replace(b"n", b"\n")

    return os.fsdecode(_ESCAPE.sub(meant, os.fsencode(name)))
