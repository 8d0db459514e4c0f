"""Turn each `asm` statement into C++ that calls the models of its instructions.

Every register is a 64-bit variable. PTX that cannot be run becomes a call that says so, and is an
error only if a thread reaches it.
"""

import functools
import json
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from opkiln.sim.cuda.cards import how_to_get
from opkiln.sim.cuda.ptx import syntax
from opkiln.sim.cuda.ptx.syntax import Brace, Instruction, Label, NotModelled, Registers
from opkiln.sim.cuda.ptx.table import SPECIAL_REGISTERS, row_of
from opkiln.sim.tokens import ASM_KEYWORDS, Code

_QUALIFIERS = ("volatile", "__volatile", "__volatile__", "inline")
_ESCAPES = {"n": "\n", "t": " ", "r": " "}
_TERM = re.compile(
    rf"""%(?P<operand>\d+) | 0[fFdD](?P<bits>[0-9a-fA-F]{{16}}|[0-9a-fA-F]{{8}})
       | (?P<real>(?:^-)?\d+(?:\.\d*(?:[eE][-+]?\d+)?|[eE][-+]?\d+))
       | (?P<integer>0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)[uU]?
       | (?P<name>{syntax.NAME}(?:\.[xyz])?) | (?P<operator>[-+*/()!~&|^]|<<|>>) | .""",
    re.VERBOSE,
)


class Operand(NamedTuple):
    constraint: str
    expression: str


def lower_assembly(code: Code, arch: int) -> None:
    """Rewrite every `asm` statement that holds PTX, for a card of this architecture."""
    for keyword in (at for at, word in enumerate(code.words) if word in ASM_KEYWORDS):
        opening = keyword + 1
        while code[opening] in _QUALIFIERS:
            opening += 1
        closing, at, text = code.partner(opening), opening + 1, ""
        while code[at].endswith('"'):
            text, at = text + _string_value(code[at]), at + 1
        # With no semicolon or brace it is a symbol's name, or the host's own assembly.
        if text.strip() and not re.search("[;{}]", text):
            continue
        operands = list(_operands(code, at, closing))
        code.replace(keyword, _statement(text, operands, arch), closing + 1 - keyword)


def _string_value(literal: str) -> str:
    if raw := re.fullmatch(r'R"(\w*)\((.*)\)\1"', literal, re.DOTALL):
        return raw[2]
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), literal[1:-1])


def _operands(code: Code, start: int, closing: int) -> Iterator[Operand]:
    for at in code.walk(start):
        if at >= closing:
            break
        if code[at] == "(" and code[at - 1].endswith('"'):
            yield Operand(code[at - 1].strip('"'), code.cut(at, code.partner(at)))


def _statement(text: str, operands: list[Operand], arch: int) -> str:
    if not text.strip():  # This only keeps a compiler from moving things, which models never need.
        return "void(0)"
    try:
        if odd := [o.constraint for o in operands if not re.fullmatch("[=+]?[chrlfdn]", o[0])]:
            raise NotModelled(f'an asm operand of kind "{odd[0]}", which the simulator lacks')
        labels, body, in_place = _body(text, len(operands), arch)
    except NotModelled as reason:
        return _refusal(str(reason))
    before, after = [], []
    for i, (constraint, expression) in enumerate(operands):
        if constraint[0] not in "=+":
            before.append(f"oksim::Register oksim_{i} = oksim::ptx::bits_of({expression});")
            continue
        before.append(f"auto& oksim_variable_{i} = {expression};")
        if i not in in_place:
            start = f"oksim::ptx::bits_of(oksim_variable_{i})" if constraint[0] == "+" else "0"
            before.append(f"oksim::Register oksim_{i} = {start};")
            after.append(f"oksim::ptx::assign(oksim_variable_{i}, oksim_{i});")
    return f"do {{ {labels} {' '.join(before)} {body} {' '.join(after)} }} while (0)"


def _refusal(what: str, hint: str = "") -> str:
    return f"oksim::unsupported({json.dumps(what)}, {json.dumps(hint)})"


@functools.lru_cache(maxsize=4096)
def _body(text: str, count: int, arch: int) -> tuple[str, str, frozenset[int]]:
    """Return the declarations of labels, the code, and the operands that it updates in place."""
    statements = list(syntax.parse(text))
    writer = _Writer(statements, count, arch)
    lines = [writer.write(statement) for statement in statements]
    # A goto may not jump over a declaration, so all the registers come first.
    declared = "".join(f"oksim::Register {name} = 0; " for name in writer.registers)
    labels = "".join(f"__label__ {name}; " for name in writer.labels.values())
    return labels, declared + " ".join(lines), frozenset(writer.in_place)


class _Writer:
    """Writes the statements of one `asm` as C++, one at a time and in order."""

    def __init__(self, statements: list[syntax.Statement], count: int, arch: int) -> None:
        names = [each.name for each in statements if isinstance(each, Label)]
        if len(set(names)) < len(names):
            raise NotModelled("an asm statement with two labels of one name; rename one")
        self.labels = {name: f"oksim_label_{i}" for i, name in enumerate(names)}
        self.registers: list[str] = []
        self.in_place: set[int] = set()
        self._count, self._arch = count, arch
        self._scopes: list[dict[str, str]] = [{}]
        # Registers are private only if their scope also ends in this statement.
        self._closings_left = statements.count(Brace(False))
        self._mnemonic = ""

    def write(self, statement: syntax.Statement) -> str:
        if isinstance(statement, Instruction):
            return self._guarded(statement)
        if isinstance(statement, Label):
            return f"{self.labels[statement.name]}:;"
        if isinstance(statement, Registers):
            self._declare(statement.names)
        elif statement.opens:
            self._scopes.append({})
        else:
            self._closings_left -= 1
            self._scopes = self._scopes[:-1] or [{}]
        return ""

    def _declare(self, names: tuple[str, ...]) -> None:
        if len(self._scopes) > 1 and self._closings_left:
            for name in names:
                self._scopes[-1][name] = f"oksim_local_{len(self.registers)}"
                self.registers.append(self._scopes[-1][name])
        else:
            self._scopes[-1] |= {name: f'oksim::ptx::declare("{name}")' for name in names}

    def _guarded(self, instruction: Instruction) -> str:
        self._mnemonic = mnemonic = instruction.mnemonic
        try:
            if (needed := row_of(mnemonic).arch) > self._arch:
                what = f"{mnemonic}, which needs sm_{needed}, on a simulated sm_{self._arch}"
                code = f"{_refusal(what, how_to_get(needed))};"
            else:
                code = self._instruction(instruction.operands)
        except NotModelled as reason:
            code = f"{_refusal(str(reason))};"
        guard = f"if ({self._value(instruction.guard)}) " if instruction.guard else ""
        return f"{guard}{{ {code} }}"

    def _instruction(self, operands: tuple[str, ...]) -> str:
        row = row_of(self._mnemonic)
        required, _, optional = row.operands.partition(" ")
        if not len(required) <= len(operands) <= len(required + optional):
            raise self._unreadable(", ".join(operands))
        if row.starts == "mov":
            return self._move(*operands)
        if row.starts == "bra":
            if operands[0] not in self.labels:
                raise NotModelled(f"a branch to {operands[0]}, which is in another asm statement")
            return f"goto {self.labels[operands[0]]};"

        before, arguments, after, result = [], [f'"{self._mnemonic}"'], [], "_"
        for i, (role, operand) in enumerate(zip(required + optional, operands, strict=False)):
            if role == "d":
                result = operand
            elif role == "a":
                arguments.append(self._value(operand))
            elif role == "m":
                arguments.append(self._value(self._inside_brackets(operand)))
            else:
                if role == "t":
                    tensor_map, *coordinates = syntax.split(self._inside_brackets(operand))
                    arguments.append(self._value(tensor_map))
                    operand = "".join(coordinates)
                parts, vector = _elements(operand), f"oksim_vector_{i}"
                values = ", ".join(self._element(role, part) for part in parts)
                before.append(f"oksim::Register {vector}[] = {{{values}}};")
                arguments.append(f"{{{vector}, {len(parts)}}}")
                if role == "D":
                    after += [self._assign(part, f"{vector}[{j}]") for j, part in enumerate(parts)]
        if row.model == "nothing":
            return self._assign(result, "0")
        call = f"oksim::ptx::{row.model}({', '.join(arguments)})"
        return " ".join([*before, self._result(result, call), *after])

    def _move(self, to: str, source: str) -> str:
        """A vector on either side packs or unpacks, with its first element lowest."""
        targets, sources = _elements(to), _elements(source)
        if len(targets) == len(sources) == 1:
            return self._assign(targets[0], self._value(sources[0]))
        if not (total := re.search(r"\.b(\d+)$", self._mnemonic)):
            raise self._unreadable(f"{to}, {source}")
        bits = int(total[1]) // max(len(targets), len(sources))
        mask = f"{(1 << bits) - 1}ull"
        if len(sources) > 1:
            packed = (f"({self._value(p)} & {mask}) << {i * bits}" for i, p in enumerate(sources))
            return self._assign(to, " | ".join(packed))
        parts = (
            self._assign(p, f"oksim_whole >> {i * bits} & {mask}") for i, p in enumerate(targets)
        )
        return f"oksim::Register oksim_whole = {self._value(source)}; {' '.join(parts)}"

    def _result(self, to: str, call: str) -> str:
        """A model returns a second result, which is always a predicate, in bit 32."""
        first, _, second = to.partition("|")
        if not second:
            has_two = self._mnemonic.startswith(("setp.", "shfl.", "match."))
            return (
                f"{call};"
                if to == "_"
                else self._assign(to, f"unsigned({call})" if has_two else call)
            )
        low = self._assign(first, "unsigned(oksim_both)")
        high = self._assign(second, "oksim_both >> 32")
        return f"oksim::Register oksim_both = {call}; {low} {high}"

    def _assign(self, to: str, value: str) -> str:
        if not re.fullmatch(rf"%\d+|{syntax.NAME}", to) or to in SPECIAL_REGISTERS:
            raise self._unreadable(to)
        return "" if to == "_" else f"{self._value(to)} = {value};"

    def _element(self, role: str, text: str) -> str:
        if role != "R":
            return "0" if role == "D" else self._value(text)
        if not re.fullmatch(r"%\d+", text) or int(text[1:]) >= self._count:
            raise NotModelled(f"{self._mnemonic} with an accumulator that is no operand of its asm")
        self.in_place.add(int(text[1:]))
        return f"oksim::Register(&oksim_variable_{text[1:]})"

    def _value(self, text: str) -> str:
        """Write a register, a number, or an expression of them such as an address."""
        terms = [self._term(match) for match in _TERM.finditer(text)]
        if not terms or text.count("(") != text.count(")"):
            raise self._unreadable(text)
        return terms[0] if len(terms) == 1 else f"oksim::Register({' '.join(terms)})"

    def _term(self, match: re.Match[str]) -> str:
        if match["operand"] and int(match["operand"]) < self._count:
            return f"oksim_{int(match['operand'])}"
        if match["bits"] or match["real"]:
            return self._float_bits(match)
        if match["integer"] or match["operator"]:
            return match["operator"] or f"{match['integer']}ull"
        if not (name := match["name"]):
            raise self._unreadable(match.string)
        for scope in reversed(self._scopes):
            if name in scope:
                return scope[name]
        if name in SPECIAL_REGISTERS:
            return f'oksim::ptx::special("{name[1:]}")'
        return "32ull" if name == "WARP_SZ" else f'oksim::ptx::named("{name}")'

    def _float_bits(self, match: re.Match[str]) -> str:
        """A literal takes the width of the instruction's last type."""
        wanted = "d" if self._mnemonic.endswith("64") else "f"
        if digits := match["bits"]:
            written = "d" if len(digits) == 16 else "f"
            if written == wanted:
                return f"0x{digits}ull"
            value = struct.unpack(f">{written}", bytes.fromhex(digits))[0]
        else:
            value = float(match["real"])
        try:
            return f"0x{struct.pack(f'>{wanted}', value).hex()}ull"
        except OverflowError:
            raise self._unreadable(match.string) from None

    def _inside_brackets(self, text: str) -> str:
        if text[0] + text[-1] != "[]" or len(text) == 2:
            raise self._unreadable(text)
        return text[1:-1]

    def _unreadable(self, operands: str) -> NotModelled:
        return NotModelled(
            f"{self._mnemonic} with operands that the simulator cannot read: {operands}"
        )


def _elements(operand: str) -> tuple[str, ...]:
    return (operand.startswith("{") and syntax.split(operand[1:-1])) or (operand,)
