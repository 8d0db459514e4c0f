"""Turn preprocessed BANG C into C++, keeping every line number.

include/opkiln_sim/kernel.h defines what the rewritten code calls.
"""

from collections.abc import Sequence

from opkiln.sim.bang.assembly import rewrite_assembly
from opkiln.sim.bang.conversions import rewrite_conversions
from opkiln.sim.bang.declarations import KERNEL_KEYWORDS, Declaration, declarations
from opkiln.sim.bang.restrictions import refuse_forbidden_syntax
from opkiln.sim.bang.variables import rewrite_variables
from opkiln.sim.launches import move_body, rewrite_launches, start_of_callee
from opkiln.sim.tokens import ASM_KEYWORDS, Code

_MEAN_NOTHING_HERE = ("__mlu_host__", "__mlu_device__", "__mlu_const__")
_INLINED = ("__mlu_func__", "__mlu_vector__")


def rewrite(code: Code, arch: int, banks: int = 16) -> str:
    """`banks` is the number of WRAM's banks."""
    declared = list(declarations(code))
    refuse_forbidden_syntax(code, declared)
    _rewrite_qualifiers(code, declared)
    rewrite_conversions(code, {code[at] for each in declared for at in each.names})
    for function in declared:
        for at in function.body if function.is_on_device else ():
            if code[at] in ASM_KEYWORDS:
                rewrite_assembly(code, at)
    rewrite_variables(code, {at for each in declared for at in each.body}, arch, banks)
    kernels = [each for each in declared if each.words & KERNEL_KEYWORDS]
    for kernel in kernels:
        if kernel.body:
            move_body(code, kernel.body[0], str(arch))
    if "cnrtInvokeKernel" in code.words:
        _make_invocable(code, {code[at] for kernel in kernels for at in kernel.names})
    rewrite_launches(code, "oksim::configure")
    return code.edited()


def _rewrite_qualifiers(code: Code, declared: Sequence[Declaration]) -> None:
    for at, word in enumerate(code.words):
        if word in KERNEL_KEYWORDS:
            code.replace(at, "__attribute__((noinline))")
        elif word in (*_MEAN_NOTHING_HERE, *_INLINED):
            code.replace(at, "")
    for each in declared:
        # Each file has its own device functions, so a header's must not clash when files link.
        is_helper = each.words.intersection(_INLINED) or (
            each.body and "__mlu_device__" in each.words
        )
        if is_helper and not each.words & {"inline", "__inline__"}:
            code.surround(each.first, before="inline ")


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
