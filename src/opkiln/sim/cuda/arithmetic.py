"""Give the casts and shifts of device code a GPU's results, where C++ leaves them undefined.

Tokens do not show types, so each place is wrapped in a template of include/opkiln_sim/casts.h that
changes only a float's conversion or an integer's shift. A place that is in doubt is left alone, and
the checker warns if its result differs.
"""

import re

from opkiln.sim.tokens import Code

_INTEGER = re.compile(r"(un)?signed|char|short|int|long|u(char|short|int|long)|size_t|u?int\d+_t")
_BEFORE_EXPRESSION = frozenset({"return", "else", "do", "case"})
_PREFIXES = frozenset("-+!~*&")
_ENDS = frozenset({";", "{", "}"})
_CASTS = frozenset({"static_cast", "reinterpret_cast", "const_cast"})
_NOT_OPERANDS = _CASTS | {"sizeof", "const", "noexcept", "mutable"}


def rewrite_arithmetic(code: Code, opening: int) -> None:
    """Rewrite the body that starts with the brace at `opening`."""
    for at in range(opening + 1, code.partner(opening)):
        word = code.words[at]
        if word in "<>" and code[at + 1] == word:
            _rewrite_shift(code, at)
        elif word == "=" and code[at - 1] == "]":
            _rewrite_store(code, at)
        elif _INTEGER.fullmatch(word) and not _INTEGER.fullmatch(code[at - 1]):
            last = at
            while _INTEGER.fullmatch(code[last + 1]):
                last += 1
            _rewrite_conversion(code, at - 2 * (code[at - 2] + code[at - 1] == "std::"), last)


def _wrap(code: Code, to: str, first: int, last: int | None) -> None:
    is_plain_number = first == last and code[first].isdigit()
    if last is not None and first <= last and not is_plain_number and code[first] != "__null":
        code.surround(first, before=f" oksim::becoming<{to}>(")
        code.surround(last, after=")")


def _rewrite_conversion(code: Code, first: int, last: int) -> None:
    """The tokens from `first` to `last` name an integer type."""
    to, before, after = " ".join(code.words[first : last + 1]), code[first - 1], code[last + 1]
    is_call = code[first - 2].isidentifier() and code[first - 2] not in _BEFORE_EXPRESSION
    if before + after == "()" and not is_call:  # (int)x
        _wrap(code, to, last + 2, _end_of_operand(code, last + 2))
    elif (code[first - 2], before, after, code[last + 2]) == ("static_cast", "<", ">", "("):
        _wrap(code, to, last + 3, code.partner(last + 2) - 1)
    elif (
        after == "("
        and before not in (*_ENDS, "<", ".", "->", "::")
        and code[last + 2] not in "*&)"
    ):
        is_declared = before.isidentifier() and before not in _BEFORE_EXPRESSION
        closing = code.partner(last + 1)
        if not is_declared and _end_of_value(code, last + 2) == closing - 1:  # int(x)
            _wrap(code, to, last + 2, closing - 1)
    else:  # int i = x, j = y
        name = last + 1
        while (
            code[name].isidentifier()
            and code[name + 1] == "="
            and (end := _end_of_value(code, name + 2))
        ):
            _wrap(code, to, name + 2, end)
            name = end + 2 if code[end + 1] == "," else end + 1


def _rewrite_store(code: Code, equals: int) -> None:
    """Rewrite a statement such as `pixels[i] = x;`."""
    name = equals - 1
    while code[name] == "]":
        name = code.partner(name) - 1
    is_statement = code[name].isidentifier() and code[name - 1] in (*_ENDS, ")", "else")
    if is_statement and code[equals + 1] != "=" and code[name] not in ("auto", "operator"):
        target = " ".join(code.words[name:equals])
        if re.fullmatch(r"[\w \[\]().+*/%-]+", target) and not re.search(
            r"\+ \+|- -|\[ \]", target
        ):
            _wrap(code, f"decltype({target})", equals + 1, _end_of_value(code, equals + 1))


def _end_of_value(code: Code, first: int) -> int | None:
    """Return the last token of an initializer or argument, unless it may name a template."""
    for at in code.walk(first):
        if code[at] in ("<", "{") or (code[at] == "[" and at == first):
            break
        if code[at] in (",", ";", ")", "]", "}"):
            return at - 1
    return None


def _end_of_operand(code: Code, at: int) -> int | None:
    """Return the last token of what a cast applies to, or None if that is not clear."""
    while code[at] in _PREFIXES:
        at += 1
    if code[at] == "(":
        end = code.partner(at)
        may_be_type = all(word.isidentifier() or word in "*::" for word in code.words[at + 1 : end])
        if may_be_type and (
            code[end + 1] == "(" or code[end + 1][:1].isalnum() or code[end + 1][:1] == "_"
        ):
            return _end_of_operand(code, end + 1)
        if may_be_type and code[end + 1] in _PREFIXES and not code[end - 1].islower():
            return None
        if code[end + 1] in _PREFIXES and re.fullmatch(
            rf"float|double|half|\w+_t|{_INTEGER.pattern}", code[end - 1]
        ):
            return _end_of_operand(code, end + 1)
        at = end
    elif not code[at].isidentifier() or code[at] in _NOT_OPERANDS:
        return None
    while True:
        if code[at + 1] in ("(", "["):
            at = code.partner(at + 1)
        elif (
            code[at + 1] in (".", "->", "::")
            and code[at + 2].isidentifier()
            and code[at + 2] != "template"
        ):
            at += 2
        else:
            is_step = code[at + 1] == code[at + 2] and code[at + 1] in "+-"
            is_unclear = code[at + 1] in ("<", "{", ".", "->", "::") or code[at + 1].isidentifier()
            return None if is_step or is_unclear else at


def _rewrite_shift(code: Code, at: int) -> None:
    sign, count = code[at], code[at + 2]
    if (
        not code.touches_next(at)
        or sign in (code[at - 1], count)
        or code[at - 1] in ("operator", ".")
    ):
        return
    is_small_number = count.isdigit() and int(count) < 32 and code[at + 3] not in ("+", "-", "*")
    starts_operand = count.isidentifier() or count.isdigit() or count in ("(", "~", "-")
    if is_small_number or not starts_operand or count in ("std", "endl"):
        return
    # >> may also close two lists of template arguments.
    opened, start = 0, at - 1
    while code[start] not in ("", "(", "[", *_ENDS):
        opened += code[start] == "<" and "<" not in (code[start - 1], code[start + 1])
        start = (code.partner(start) if code[start] in ")]" else start) - 1
    if sign == "<" or opened < 2:
        code.surround(at, before="<< oksim::Shift() ")
