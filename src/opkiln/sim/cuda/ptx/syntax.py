"""Parse the text of one `asm` statement into instructions, labels, registers and scopes."""

import re
from collections.abc import Iterator
from typing import NamedTuple


class NotModelled(Exception):
    """The simulator cannot run this PTX. The message completes "the thread reaches ..."."""


class Instruction(NamedTuple):
    guard: str  # the predicate after @, with its ! if it has one
    mnemonic: str
    operands: tuple[str, ...]


class Label(NamedTuple):
    name: str


class Registers(NamedTuple):
    names: tuple[str, ...]


class Brace(NamedTuple):
    opens: bool


Statement = Instruction | Label | Registers | Brace

NAME = r"[%$A-Za-z_][\w$]*"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_STATEMENT = re.compile(
    rf"""\s*(?: (?P<brace>[{{}}]) | ; | \.pragma\b[^;]*;
              | (?P<label>{NAME})\s*:(?!:)
              | \.reg\s*\.\w+\s(?P<registers>[^;]*);
              | (?:@\s*(?P<guard>!?\s*%?[\w$]+)\s+)?
                (?P<mnemonic>[a-z]\w*(?:\s*\.\w+(?:::\w+)*)*)(?P<operands>[^;]*); )""",
    re.VERBOSE,
)
_MOST_REGISTERS = 1024


def parse(text: str) -> Iterator[Statement]:
    # %= is a number that makes a label unique, and labels are local to their statement anyway.
    text = _COMMENT.sub(" ", text).replace("%%", "%").replace("%=", "").rstrip()
    at = 0
    while at < len(text):
        if not (match := _STATEMENT.match(text, at)):
            rest = " ".join(text[at:].split())[:60]
            raise NotModelled(f"PTX that the simulator cannot read: {rest}")
        at = match.end()
        if match["brace"]:
            yield Brace(match["brace"] == "{")
        elif match["label"]:
            yield Label(match["label"])
        elif match["registers"]:
            yield Registers(tuple(_register_names(match["registers"])))
        elif match["mnemonic"]:
            guard, mnemonic = ("".join((match[p] or "").split()) for p in ("guard", "mnemonic"))
            yield Instruction(guard, mnemonic, split(match["operands"]))


def _register_names(text: str) -> Iterator[str]:
    for name in split(text):
        if numbered := re.fullmatch(r"(.*)<(\d{1,4})>", name):  # r<3> declares r0, r1 and r2.
            yield from (f"{numbered[1]}{i}" for i in range(min(int(numbered[2]), _MOST_REGISTERS)))
        else:
            yield name


def split(text: str) -> tuple[str, ...]:
    """Split at the commas that are outside brackets, and drop all white space."""
    parts, depth = [""], 0
    for character in "".join(text.split()):
        depth += (character in "[{(") - (character in "]})")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return tuple(filter(None, parts))
