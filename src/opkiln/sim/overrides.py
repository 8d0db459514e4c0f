"""Let -D override a size that is a variable, as in `const int N = 1 << 30;`, and not a macro."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_TOKEN = re.compile(
    r"""(?P<skipped>//[^\n]*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"|^[ \t]*\#(?:\\\n|[^\n])*)
      | \d[\w.']* | '(?:[^'\\\n]|\\.)*' | \w+ | [=!<>]= | \S""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_NOT_TYPES = frozenset({"else", "do", "return", "using", "namespace", "class", "typename"})


class Declaration(NamedTuple):
    name: str
    start: int  # of its initializer, in the text
    end: int
    rank: int  # The lower it is, the more surely this is the size that the user means.


class Overrides:
    """Decides, from all of a program's texts, which definitions are variables and which macros."""

    def __init__(self, defines: Mapping[str, str], texts: Sequence[str]) -> None:
        self._defines = defines
        directives = " ".join(
            re.findall(r"(?m)^[ \t]*#[ \t]*(?:define[ \t]+\w+|(?:el)?if.*)", "\n".join(texts))
        )
        self._names = defines.keys() - re.findall(r"\w+", directives)
        self._ranks: dict[str, int] = {}
        for each in (found for text in texts for found in self._declarations(text)):
            self._ranks[each.name] = min(each.rank, self._ranks.get(each.name, each.rank))
        self.macros = {name: value for name, value in defines.items() if name not in self._ranks}

    def applied(self, text: str) -> str:
        """Replace the chosen initializers, keeping every line's number."""
        for name, start, end, rank in reversed(list(self._declarations(text))):
            if rank == self._ranks[name]:
                text = (
                    text[:start]
                    + self._defines[name]
                    + "\n" * text.count("\n", start, end)
                    + text[end:]
                )
        return text

    def _declarations(self, text: str) -> Iterator[Declaration]:
        if not any(name in text for name in self._names):
            return
        tokens = [match for match in _TOKEN.finditer(text) if not match["skipped"]]
        words = [match[0] for match in tokens] + [";", ";"]
        start = depth = 0  # of the statement, and of its round brackets
        for at, word in enumerate(words[:-2]):
            depth += (word == "(") - (word == ")")
            if word in ";{}":
                opens_enum = word == "{" and "enum" in words[start:at]
                start = start if opens_enum else at + 1
                depth = depth if word == ";" else 0
            elif (
                word in self._names
                and words[at + 1] == "="
                and depth == 0
                and _declares(words[start:at])
            ):
                end = _end_of_initializer(words, at + 2)
                value = words[at + 2 : end]
                is_const = bool({"const", "constexpr", "enum"} & set(words[start:at]))
                is_literal = not any(map(str.isidentifier, value)) and value != ["0"]
                if value:
                    rank = 2 * (not is_literal) + (not is_const)
                    yield Declaration(word, tokens[at + 2].start(), tokens[end - 1].end(), rank)


def _declares(before: list[str]) -> bool:
    """Tell whether a name is declared, given the words of its statement before it."""
    if not before or before.count("<") > before.count(">"):  # It is a template's parameter.
        return False
    if before[-1] in (",", "{"):
        return "enum" in before or all(map(str.isidentifier, before[:2]))
    return before[-1] == ">" or (before[-1].isidentifier() and before[-1] not in _NOT_TYPES)


def _end_of_initializer(words: list[str], at: int) -> int:
    depth = 0
    while at < len(words) - 2 and (depth or words[at] not in ",;}"):
        depth += (words[at] in "([{") - (words[at] in ")]}")
        at += 1
    return at
