"""Turn preprocessed BANG C into C++, keeping every line number.

include/opkiln_sim/kernel.h defines what the rewritten code calls.
"""

import re

from opkiln.sim.launches import assembly_in, move_body, rewrite_launches, start_of_callee
from opkiln.sim.tokens import Code

_SPACES = {
    "__nram__": "kNram",
    "__wram__": "kWram",
    "__ldram__": "kLdram",
    "__mlu_shared__": "kSram",
}
_SYNC = re.compile(r'(?:"(?:\s|\\[nt])*sync(?:\s|\\[nt]|;)*" ?)+')


def rewrite(code: Code, arch: int) -> str:
    for at, text in assembly_in(code):
        if not _SYNC.fullmatch(text):
            raise code.error(at, f"the simulator runs no inline assembly but sync: {text}")
        code.cut(at, code.partner(next(p for p in code.walk(at) if code[p] == "(")))
        code.replace(at, "__sync()")
    kernels = set()
    for at, word in enumerate(code.words):
        if word in _SPACES:
            _rewrite_variable(code, at)
        elif word in ("__mlu_entry__", "__mlu_global__"):
            kernels.add(_rewrite_kernel(code, at, arch))
    if "cnrtInvokeKernel" in code.words:
        _make_invocable(code, kernels - {""})
    rewrite_launches(code, "oksim::configure")
    return code.edited()


def _rewrite_kernel(code: Code, keyword: int, arch: int) -> str:
    """Move a kernel's body into a lambda for the simulator, and return the kernel's name."""
    code.replace(keyword, "__attribute__((noinline))")
    name = ""
    for at in code.walk(keyword):
        if code[at] == "(" and code[at - 1] != "__attribute__":
            name = name or code[at - 1]
        elif code[at] == "{":
            move_body(code, at, str(arch))
        if code[at] in (";", "{"):
            break
    return name


def _make_invocable(code: Code, kernels: set[str]) -> None:
    """Wrap each kernel that is named but not called, so that cnrtInvokeKernel can launch it."""
    for at, word in enumerate(code.words):
        if word not in kernels or code[at - 1] in (".", "->") or code[at - 1].isidentifier():
            continue
        last, depth = at, 0
        for last in code.walk(at + 1) if code[at + 1] == "<" != code[at + 2] else ():
            depth += (code[last] == "<") - (code[last] == ">")
            if depth == 0:
                break
        if code[last + 1] in (",", ")", ";", "}"):
            code.surround(start_of_callee(code, last + 1), before="oksim::invocable(")
            code.surround(last, after=")")


def _rewrite_variable(code: Code, keyword: int) -> None:
    """Turn an on-chip variable into a typedef of its type, and a reference with its name.

    `__nram__ float a[8];` becomes `typedef float t[8]; t& a = oksim::on_chip<t>(...);`.
    """
    space, start = _SPACES[code[keyword]], code.start_of_declaration(keyword)
    code.replace(keyword, "")
    parts = []
    for at in code.walk(start):
        parts.append(at)
        if code[at] in (";", ")", "}") or (code[at] == "{" and code[at - 1] == ")"):
            break
    if keyword not in parts or code[parts[-1]] != ";" or code[start] in ("typedef", "using"):
        return  # The keyword only says where a pointer points.
    for at in parts:
        if code[at] == "extern":
            raise code.error(at, "the simulator takes one file, so nothing on the chip is extern")
        if code[at] in ("__attribute__", "alignas"):  # Every variable starts on a page anyway.
            code.cut(at, code.partner(at + 1))
        if code[at] == "static":
            code.replace(at, "")
    code.replace(keyword, "typedef")
    references = [_reference(code, each, space) for each in _declarators(code, parts)]
    code.surround(parts[-1], after=" ".join(references))


def _declarators(code: Code, parts: list[int]) -> list[list[int]]:
    """Split a declaration's tokens into declarators, each ending with its comma or semicolon."""
    found: list[list[int]] = [[]]
    depth, has_value = 0, False
    for at in parts:
        found[-1].append(at)
        has_value = has_value or code[at] == "="
        depth += 0 if has_value else (code[at] == "<") - (code[at] == ">")
        if code[at] == "," and depth <= 0:
            found.append([])
            has_value = False
    return found


def _reference(code: Code, declarator: list[int], space: str) -> str:
    end = next(at for at in declarator if code[at] in ("=", "{") or at == declarator[-1])
    names = [
        at
        for at in declarator
        if at < end and code[at].isidentifier() and code[at] not in ("__attribute__", "alignas")
    ]
    if not names:
        raise code.error(end, "cannot find the name of this on-chip variable")
    at = names[-1]
    name, kind = code[at], f"oksim_type_{at}"
    code.replace(at, kind)
    place = f'oksim::{space}, "{name}", {at}'
    if end == declarator[-1]:
        return f"{kind}& {name} = oksim::on_chip<{kind}>({place});"
    if space == "kSram":
        raise code.error(end, "a __mlu_shared__ variable cannot have an initializer")
    value = f"{kind} oksim_value_{at} {code.cut(end, declarator[-1] - 1)};"
    return f"{value} auto& {name} = oksim::on_chip({place}, &oksim_value_{at});"
