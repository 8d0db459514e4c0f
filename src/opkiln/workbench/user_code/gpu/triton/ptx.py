"""Read from a compiled kernel's PTX what each source line costs a warp."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import triton

from opkiln.sim.lines import Line

_TRITON = str(Path(triton.__file__).parent)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(.*?)"', re.MULTILINE)
_LOCATION = re.compile(r"\s*\.loc\s+(\d+)\s+(\d+)")
_INSTRUCTION = re.compile(r"\s*(?:@!?%?\w+\s+)?([a-z][\w.:]*)\s.*;")
_COPY_BYTES = re.compile(r"\],\s*(0x[0-9a-f]+|\d+)")
_GLOBAL = {"ld": "load", "cp": "load", "st": "store", "atom": "atomic", "red": "atomic"}
_DIVISION, _INTEGER_DIVISION = 8, 20  # Each becomes this many instructions.


@dataclass
class LineCode:
    counts: Counter[str] = field(default_factory=Counter)  # named as the fields of an `Effort`
    widths: dict[str, int] = field(default_factory=dict)  # the widest access of each kind


def code_by_line(ptx: str, file: str) -> dict[Line, LineCode]:
    """Code from Triton's own library, such as `tl.sum`, goes to the user's line before it."""
    files = {number: name for number, name in _FILE.findall(ptx) if not name.startswith(_TRITON)}
    # Triton's cache may hold the code of a copy that lay elsewhere. File 1 is the kernel's own.
    old, new = Path(files.get("1", file)).parent, Path(file).parent
    for number, name in files.items():
        if Path(name).is_relative_to(old):
            files[number] = str(new / Path(name).relative_to(old))
    files["1"] = file
    lines: dict[Line, LineCode] = defaultdict(LineCode)
    at = Line("", 0)
    for row in ptx.split("\n"):
        if location := _LOCATION.match(row):
            if location[1] in files and int(location[2]):
                at = Line(files[location[1]], int(location[2]))
        elif instruction := _INSTRUCTION.match(row):
            _add(lines[at], re.split(r"\.|::", instruction[1]), row)
    return dict(lines)


def _add(code: LineCode, parts: list[str], row: str) -> None:
    name, counts = parts[0], code.counts
    bits = int(kind[1]) if (kind := re.fullmatch(r"[bfsu]f?(\d+)", parts[-1])) else 32
    width = bits // 8 * next((int(p[1:]) for p in parts if re.fullmatch(r"v\d", p)), 1)
    if "global" in parts and name in _GLOBAL:
        if name == "cp":
            width = int(size[1], 0) if (size := _COPY_BYTES.search(row)) else 16
        code.widths[_GLOBAL[name]] = max(width, code.widths.get(_GLOBAL[name], 0))
    elif name in ("ldmatrix", "stmatrix") or (name in ("ld", "st") and "shared" in parts):
        counts["shared_requests"] += 1
        matrices = next((int(p[1:]) for p in parts if re.fullmatch(r"x\d", p)), 0)
        counts["shared_passes"] += matrices or max(1, width // 4)
    elif name in ("bar", "barrier"):
        counts["barriers"] += 1
    elif name in ("mma", "wgmma"):
        counts["tensor_products"] += 1
    elif name not in ("mov", "ld", "cvta"):  # The assembler makes most of these vanish.
        is_real = name != "cvt" and any(re.fullmatch(r"b?f\d+(x2)?", p) for p in parts)
        kind_name = "double" if "f64" in parts else "float" if is_real else "other"
        length = _DIVISION if is_real else _INTEGER_DIVISION
        is_long = name in ("div", "rem", "sqrt") and not {"approx", "full"} & set(parts)
        counts[f"{kind_name}_instructions"] += length if is_long else 1
