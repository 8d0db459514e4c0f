"""Estimate the GPU instructions of each basic block, from the host compiler's assembly.

The compiler calls a hook at the start of each block. This writes the block's weight behind that
call, as the operand of a no-op, and native/counters.h reads it there.
"""

import platform
import re
from collections import Counter
from typing import NamedTuple

from opkiln.sim import toolchain

_HOOK = "__sanitizer_cov_trace_pc"
_FILE = re.compile(r'\s*\.file\s+(\d+)\s.*"([^"]*)"')
_LOCATION = re.compile(r"\s*\.loc\s+(\d+)")
_LABEL = re.compile(r"([\w.]+):")
_INSTRUCTION = re.compile(r"\s+([a-z]\w*)\s*\*?([\w.$]*)")
# The code of these headers stands for single instructions, so only its calls of models count.
_BUILT_IN = re.compile(r"/opkiln_sim/|/cuda_(fp|bf)\d+\.h")
_MODEL = re.compile(r"_ZN5oksim\d+(ptx|narrow|widen|shuffle|ballot|reduce|match)")
_INTEGER = re.compile(
    r"(add|sub|imul|mul|and|or|xor|sa[lr]|sh[lr]|ro[lr]|neg|not)[bwl]|cvt\w*|cmov\w*"
)
_WIDE = ("imulq", "mulq", "xorq", "orq", "shrq")
_REAL = re.compile(r"(add|sub|mul|min|max|u?comi|cmp\w*|div|sqrt)s([sd])")
# These are the rough lengths of CUDA's own sequences, on their common paths.
_DIVISION, _INTEGER_DIVISION, _OTHER_FUNCTION = 8, 20, 25
_FUNCTIONS = {"fma": 1, "fmax": 1, "fmin": 1, "floor": 1, "ceil": 1, "rint": 1, "trunc": 1}
_FUNCTIONS |= {"sqrt": 8, "exp2": 4, "exp": 8, "tanh": 16, "pow": 60}
_MATH = re.compile(
    rf"({'|'.join(_FUNCTIONS)}|a?(?:sin|cos|tan)h?|sincos|atan2|log\w*?|exp\w*?|erfc?|cbrt|fmod)(f?)"
)


class _Instruction(NamedTuple):
    line: int  # of the assembly
    mnemonic: str
    operand: str  # the first, if it is a name or a number
    file: str  # of the source
    text: str


def compile_counted(preprocessed: str, flags: list[str]) -> bytes:
    """Compile traced code to an object file in which instructions are counted too."""
    coverage = "-fsanitize-coverage=trace-pc" + ",bb,no-prune" * toolchain.is_clang()
    listing = toolchain.compile_unit(preprocessed, True, [*flags, coverage, "-S"])
    assembly = listing.decode("latin-1")
    return toolchain.assemble(weighted(assembly) if platform.machine() == "x86_64" else assembly)


def weighted(assembly: str) -> str:
    """Follow each call of the hook by its block's weight, or drop it if the block costs nothing."""
    lines, file = assembly.split("\n"), ""
    files: dict[str, str] = {}
    code: list[_Instruction] = []
    labels: dict[str, int] = {}
    for number, line in enumerate(lines):
        if match := _LOCATION.match(line):
            file = files.get(match[1], "")
        elif match := _FILE.match(line):
            files[match[1]] = match[2]
        elif match := _INSTRUCTION.match(line):
            code.append(_Instruction(number, match[1], match[2], file, line))
        elif match := _LABEL.match(line):
            labels[match[1]] = len(code)
    for start, (number, _, operand, *_) in enumerate(code):
        if operand == _HOOK:
            c = _block_after(start, code, labels)
            # A multiplication fuses with an addition.
            floats = c["s"] + max(c["mul s"], c["add s"])
            doubles = c["d"] + max(c["mul d"], c["add d"])
            others = c["other"] + c["integer"]
            weight = min(floats, 4095) | min(doubles, 255) << 12 | min(others, 4095) << 20
            lines[number] = f"{lines[number]}\n.byte 15, 31, 128\n.long {weight}" if weight else ""
    return "\n".join(lines)


def _block_after(start: int, code: list[_Instruction], labels: dict[str, int]) -> Counter[str]:
    """Add up the costs as far as the next hook. The checker's own branches scatter a block."""
    counts: Counter[str] = Counter()
    at, seen = start + 1, set()
    while at < len(code) and at not in seen and code[at].operand != _HOOK:
        seen.add(at)
        _, mnemonic, operand, file, _ = code[at]
        if mnemonic.startswith(("ret", "ud2")):
            break
        if not file.endswith("/mma.h"):
            counts.update(_cost(mnemonic, operand, bool(_BUILT_IN.search(file))))
        at = labels.get(operand, len(code)) if mnemonic.startswith("jmp") else at + 1
    # A thread's own array lives in registers on a GPU. Its loop is unrolled, and indices fold away.
    texts = [code[at].text for at in seen if not code[at].mnemonic.startswith("lea")]
    is_traced = any("__tsan_" in text for text in texts)
    if any("(%rsp," in text or (",%r" in text and not is_traced) for text in texts):
        counts["integer"] = min(counts["integer"], 0 if counts["mul s"] + counts["add s"] else 1)
    return counts


def _cost(mnemonic: str, operand: str, is_built_in: bool) -> dict[str, int]:
    # clang loads a function's address before it calls it.
    if mnemonic.startswith("call") or (mnemonic == "movq" and operand[:1] not in ("", "$")):
        if function := _MATH.fullmatch(operand):
            length = _FUNCTIONS.get(function[1], _OTHER_FUNCTION)
            # A built-in that calls the C library is a fast intrinsic, or a float overload.
            return {"s": min(length, 4)} if is_built_in else {"s" if function[2] else "d": length}
        return {"other": 1} if _MODEL.match(operand) else {}
    if is_built_in:
        return {}
    if real := _REAL.fullmatch(mnemonic):
        if real[1] in ("add", "sub", "mul"):
            return {f"{real[1].replace('sub', 'add')} {real[2]}": 1}
        return {real[2]: _DIVISION if real[1] in ("div", "sqrt") else 1}
    if mnemonic.startswith(("div", "idiv")):
        return {"other": _INTEGER_DIVISION}
    # A GPU's compiler folds most counters, comparisons and 64-bit offsets into other instructions.
    if mnemonic.startswith(("add", "sub")) and operand.startswith("$"):
        return {}
    return {"integer": 1} if _INTEGER.fullmatch(mnemonic) or mnemonic in _WIDE else {}
