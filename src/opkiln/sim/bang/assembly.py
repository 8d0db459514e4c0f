"""Turn inline assembly into intrinsics. An unknown instruction is refused when a task reaches it.

The instruction set is not published. These forms are the ones that the vendor's own kernels use.
"""

import json
import re
from itertools import takewhile

from opkiln.sim.bang.conversions import TYPES
from opkiln.sim.tokens import Code

# In the C++, {0} and so on are the operands, and {T} is the type that ends the instruction's name.
_INSTRUCTIONS = {
    "sync": "__sync()",
    "findlast1.gpr.b32": "{0} = {1} ? 31 - __builtin_clz({1}) : -1",
    "index.vvr.T": "__vv_index({0}, {1}, {2})",
    "div.scalar.nram.T": 'oksim::Chain<{T}>({0}, {1}, {3}, "div.scalar").div({2})',
    "fuse.nram.T": 'oksim::Chain<{T}>({0}, {2}, {1}, "fuse"){steps}',
    "gather.vector.nram.nram.nram.T": "__gather({0}, {1}, {2}, {3}, NRAM2NRAM, {5}, {4})",
}
_STEP = re.compile(r"\.(add|sub|mul|and|eq|ne|lt|le|gt|ge)\((.+)\)")
_OPERAND = re.compile(r"(\[)?(?:%\[?(\w+)\]?|(-?\d[\w.]*))\]?")


def rewrite_assembly(code: Code, keyword: int) -> None:
    opening = next((at for at in code.walk(keyword) if code[at] in ("(", ";")), keyword)
    closing = code.partner(opening)
    inside = list(takewhile(lambda at: at < closing, code.walk(opening + 1)))
    literals = takewhile(lambda word: word.startswith('"'), (code[at] for at in inside))
    text = re.sub(r"\\[nt]", " ", "".join(literal[1:-1] for literal in literals))
    values = {}
    for number, at in enumerate(at for at in inside if code[at] == "("):
        values[str(number)] = code.cut(at, code.partner(at))
        if code[at - 2] == "]":
            values[code[at - 3]] = values[str(number)]
    statements = [_translated(each.strip(), values) for each in text.split(";") if each.strip()]
    code.cut(keyword, closing)
    code.replace(keyword, f"({', '.join(statements) or 'void()'})")


def _translated(instruction: str, values: dict[str, str]) -> str:
    name, _, rest = instruction.partition(" ")
    stem, _, suffix = name.rpartition(".")
    element = TYPES.get(suffix)

    def operand(text: str) -> str:
        """Square brackets make an address."""
        if not (match := _OPERAND.fullmatch(text)):
            raise KeyError(text)
        value = match[3] or values[match[2]]
        return f"({element}*){value}" if match[1] else value

    try:
        operands, steps = [], ""
        for part in filter(None, map(str.strip, rest.split(","))):
            if step := _STEP.fullmatch(part):
                steps += f".{step[1].replace('and', 'band')}({operand(step[2])})"
            else:
                operands.append(operand(part))
        form = _INSTRUCTIONS[f"{stem}.T" if element else name]
        return form.format(*operands, T=element, steps=steps)
    except LookupError:
        return f"oksim::refuse_assembly({json.dumps(' '.join(instruction.split()))})"
