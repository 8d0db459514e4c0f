"""Refuse what C++ allows and cncc does not allow in device code."""

from collections.abc import Sequence

from opkiln.core.errors import CompileError
from opkiln.sim import toolchain
from opkiln.sim.bang.declarations import Declaration
from opkiln.sim.bang.variables import SPACES
from opkiln.sim.tokens import Code

_USABLE_VARIABLES = {*SPACES, "__mlu_const__", "const", "constexpr"}
_NO_VARIABLES = {"typedef", "using", "struct", "class", "union", "enum", "friend"}
_BEFORE_AN_EXPRESSION = ("return", "else", "do", "if", "while", "for", "switch", "sizeof")


def refuse_forbidden_syntax(code: Code, declared: Sequence[Declaration]) -> None:
    """Refuse function pointers and static variables in device functions."""
    pointer_types = set()
    for at in code.find("(", "*"):
        if not _declares_function_pointer(code, at):
            continue
        start = code.start_of_declaration(at)
        if code[start] in ("typedef", "using"):
            pointer_types.add(code[start + 1 if code[start] == "using" else code.partner(at) - 1])
    for function in declared:
        for at in (*function.parameters, *function.body) if function.is_on_device else ():
            if code[at] in pointer_types or _declares_function_pointer(code, at):
                raise code.error(
                    at, "device code cannot use a function pointer; pass a functor, or use a switch"
                )
            if code[at] == "static" and not _is_allowed_static(code, at):
                raise code.error(
                    at, "device code cannot have a static variable; use one that is __mlu_device__"
                )


def _declares_function_pointer(code: Code, at: int) -> bool:
    """Recognise the brackets of `float (*name)(float)`."""
    if code[at] != "(" or code[at + 1] != "*" or code[at - 1] in _BEFORE_AN_EXPRESSION:
        return False
    closing = code.partner(at)
    is_plain = all(word.isidentifier() for word in code.words[at + 2 : min(closing, at + 6)])
    return code[at - 1].isidentifier() and is_plain and code[closing + 1] == "("


def _is_allowed_static(code: Code, keyword: int) -> bool:
    for at in code.walk(code.start_of_declaration(keyword)):
        if code[at] in _USABLE_VARIABLES or code[at] == "__mlu_func__":
            return True
        if code[at] in ("=", ";", "{"):
            break
    return False


def refuse_host_names(code: Code, declared: Sequence[Declaration], heading: str) -> None:
    """Refuse a host's function or variable in device code. After `heading`, `code` is C++ by now.

    A name alone proves nothing, since a local variable or an overload may have it too. So the
    suspects are marked as deprecated, and the compiler says which uses are really theirs.
    """
    on_device = {code[at] for each in declared if each.is_on_device for at in each.names}
    on_host = [each for each in declared if _is_for_the_host(each)]
    by_name = {code[at]: each for each in on_host for at in each.names if code[at] not in on_device}
    uses = [
        at
        for function in declared
        if function.is_on_device and "__mlu_host__" not in function.words
        for at in function.body
        if code[at] in by_name and by_name[code[at]].is_member >= (code[at - 1] in (".", "->"))
    ]
    if not uses:
        return
    suspects = {code[at] for at in uses}
    for each in on_host:
        if any(code[at] in suspects for at in each.names):
            code.surround(each.first, before="__attribute__((deprecated)) ")
    lines = set(toolchain.warnings(heading + code.edited(), "deprecated-declarations"))
    errors = {
        str(code.error(at, _complaint(code[at], by_name[code[at]]))): None
        for at in uses
        if tuple(code.place(at)) in lines
    }
    if errors:
        raise CompileError("\n".join(errors))


def _is_for_the_host(declaration: Declaration) -> bool:
    words = declaration.words
    if declaration.is_on_device or words & {"constexpr", "typedef", "using"}:
        return False
    if declaration.parameters:
        return True
    return not declaration.is_member and not words & (_USABLE_VARIABLES | _NO_VARIABLES)


def _complaint(name: str, declaration: Declaration) -> str:
    if declaration.parameters:
        return f"device code calls the host function {name}; declare it __mlu_func__"
    return f"device code uses the host variable {name}; pass it in, or declare it __mlu_device__"
