"""Find the functions and the variables that a file declares outside any function."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from opkiln.sim.tokens import Code

KERNEL_KEYWORDS = frozenset({"__mlu_entry__", "__mlu_global__"})
DEVICE_KEYWORDS = KERNEL_KEYWORDS | {"__mlu_func__", "__mlu_device__", "__mlu_vector__"}
_TAKE_BRACKETS = ("__attribute__", "alignas", "decltype", "noexcept", "static_assert")
_CLASS_KEYS = {"struct", "class", "union"}


@dataclass
class Declaration:
    first: int  # its first token, after any `template <...>` or `extern "C"`
    is_member: bool
    words: set[str] = field(default_factory=set)  # those before its parameters or initializer
    names: list[int] = field(default_factory=list)
    parameters: range = range(0)  # Only a function has these, with their brackets.
    body: range = range(0)

    @property
    def is_on_device(self) -> bool:
        return bool(self.words & DEVICE_KEYWORDS)


def declarations(code: Code) -> Iterator[Declaration]:
    in_class = [False]  # There is an entry for each scope that is open.
    at = 0
    while word := code[at]:
        if word == "}":
            in_class = in_class[:-1] or [False]
            at += 1
        elif word in ("public", "protected", "private") or (
            word == "extern" and code[at + 1].startswith('"') and code[at + 2] != "{"
        ):
            at += 2
        elif word == "template" and code[at + 1] == "<":
            at = _closing_angle(code, at + 1) + 1
        else:
            declaration = Declaration(at, in_class[-1])
            at = _read(code, declaration)
            if code[at] == "{":
                in_class.append(bool(declaration.words & _CLASS_KEYS))
            elif declaration.names:
                yield declaration
            at += 1


def _read(code: Code, found: Declaration) -> int:
    """Fill in a declaration, and return where it ends: at its `;` or `}`, or at a scope's `{`."""
    at, name, is_in_value = found.first, None, False
    while (word := code[at]) not in ("", ";", "}"):
        if is_in_value:
            is_in_value = word != ","
        elif word == "operator":  # Its name has brackets of its own, as in `operator()`.
            at = next((p for p in code.walk(at + 3 - (code[at + 1] != "(")) if code[p] == "("), at)
            return _read_function(code, found, at)
        elif word in _TAKE_BRACKETS and code[at + 1] == "(":
            at += 1
        elif word == "<":
            at = _closing_angle(code, at)
        elif word == "(" and name is not None and code[at + 1] != "*":
            found.names = [name]
            return _read_function(code, found, at)
        elif (word == "{" and found.words & {*_CLASS_KEYS, "namespace"}) or code[at - 1][:1] == '"':
            return at
        elif word in ("=", "{", ",") and name is not None:
            found.names.append(name)
            name, is_in_value = None, word != ","
        elif word.isidentifier():
            found.words.add(word)
            name = at
        at = (code.partner(at) if code[at] in ("(", "[", "{") else at) + 1
    if name is not None:
        found.names.append(name)
    return at


def _read_function(code: Code, found: Declaration, opening: int) -> int:
    if code[opening] != "(":
        return opening
    found.parameters = range(opening, code.partner(opening) + 1)
    has_initializers, at = False, opening
    for at in code.walk(opening):
        has_initializers |= code[at] == ":"
        if code[at] == "{" and (not has_initializers or code[at - 1] in (")", "}", ".")):
            found.body = range(at, code.partner(at) + 1)
            return found.body[-1]
        if code[at] in (";", "}"):
            break
    return at


def _closing_angle(code: Code, opening: int) -> int:
    """Return where a template's brackets close, or `opening` if they never do."""
    depth = 0
    for at in code.walk(opening):
        if code[at] in (";", "{"):
            break
        depth += (code[at] == "<" and code[at - 1].isidentifier()) - (code[at] == ">")
        if depth <= 0:
            return at
    return opening
