"""Rewrite kernels and their launches, which a C++ compiler cannot parse."""

from opkiln.sim.tokens import Code

_NOT_NAMES = frozenset({"return", "else", "do", "if", "while", "for", "switch", "constexpr"})


def move_body(code: Code, opening: int, settings: str, ending: str = "") -> None:
    """Move a kernel's body into a lambda, which the simulator calls for each thread or task."""
    closing = code.partner(opening)
    for at in range(opening, closing):
        if code[at] in ("__func__", "__FUNCTION__"):  # These would now name the lambda.
            code.replace(at, "oksim_name")
    start = f"oksim::kernel(oksim_name, {settings}, [=]() mutable {{"
    code.surround(opening, after=f"static const char* const oksim_name = __func__; {start}")
    code.surround(closing, before=ending + "});")


def rewrite_launches(code: Code, configure: str) -> None:
    """Rewrite each launch as `(configure(configuration), kernel(arguments))`.

    The call stays a call, so overloads, deduction, defaults and conversions work as written.
    """
    for opening in code.find("<", "<", "<"):
        if code[opening - 1] == "operator":
            continue
        closing = _closing_chevrons(code, opening)
        start = start_of_callee(code, opening)
        configuration = code.cut(opening + 3, closing - 1)
        code.replace(opening, "", 3)
        code.replace(closing, "", 3)
        code.surround(start, before=f"({configure}({configuration}), ")
        code.surround(code.partner(closing + 3), after=")")


def _closing_chevrons(code: Code, opening: int) -> int:
    for at in code.walk(opening + 3):
        if code.words[at : at + 4] == [">", ">", ">", "("]:
            return at
        if code[at] == ";":
            break
    raise code.error(opening, "a launch is written kernel<<<grid, block>>>(arguments)")


def _is_name(word: str) -> bool:
    return word.isidentifier() and word not in _NOT_NAMES


def start_of_callee(code: Code, opening: int) -> int:
    """Walk back over an expression such as `ns::kernel<T, 4>`, `table[i]` or `(*pointer)`."""
    at = opening - 1
    while True:
        if code[at] in (")", "]"):
            at = code.partner(at)
            if code[at] == "(" and not _is_name(code[at - 1]):
                return at
            at -= 1
        elif code[at] == ">":
            at = _opening_angle(code, at) - 1
        elif not _is_name(code[at]):
            raise code.error(opening, "the name of a kernel must come before <<<")
        else:
            at -= code[at - 1] == "template"
            if code[at - 1] not in ("::", ".", "->"):
                return at
            if code[at - 1] == "::" and not (_is_name(code[at - 2]) or code[at - 2] == ">"):
                return at - 1
            at -= 2


def _opening_angle(code: Code, closing: int) -> int:
    depth, at = 0, closing
    while code[at] not in ("", ";"):
        if code[at] in (")", "]", "}"):
            at = code.partner(at)
        elif code[at - 1] == code[at] == "<":
            at -= 1  # This is a shift, and not a template's bracket.
        elif code[at + 1] != "=":
            depth += (code[at] == ">") - (code[at] == "<")
            if depth == 0:
                return at
        at -= 1
    raise code.error(
        closing, "cannot find the start of these template arguments; bracket any < or >"
    )
