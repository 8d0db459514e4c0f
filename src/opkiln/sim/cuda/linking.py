"""Join the host's and the device's builds of each .cu file into one program, as nvcc's stubs do.

Both builds define every function of the file, so the device's symbols get a suffix. Only kernels
and __device__ variables are common to the two: there the host's references lead to the device's.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from opkiln.sim import elf
from opkiln.sim.elf import ElfFile, Symbol

_STUB_CALLS = "not_built_for_device"  # The host's build of a kernel only calls this.


class Unit(NamedTuple):
    """The two object files of a .cu file, and the names of its __device__ variables."""

    host: bytes
    device: bytes
    variables: frozenset[str]


def joined(units: Sequence[Unit]) -> list[ElfFile]:
    """Return object files that can be linked with each other, and with ordinary ones."""
    hosts = [ElfFile(unit.host) for unit in units]
    devices = [ElfFile(unit.device) for unit in units]
    suffixes: dict[str, str] = {}  # of the symbols that one file may use in another
    for number, (unit, host, device) in enumerate(zip(units, hosts, devices, strict=True)):
        device.exclude(".init_array")  # The host's build runs the constructors.
        defined = {
            s.name: s for s in device.symbols if s.section and s.kind not in (elf.SECTION, elf.FILE)
        }
        variables = {name for name, s in defined.items() if _is_one_of(s, unit.variables)}
        common = (variables | _kernels_in(host)) & defined.keys()
        _lead_to_device(host, device, {name: defined[name] for name in sorted(common)}, number)
        for name, symbol in defined.items():
            suffix = ".host" if name not in variables and _is_hosts(device, symbol) else ".device"
            symbol.name += suffix + str(number) * (symbol.binding == elf.LOCAL)
            if symbol.binding != elf.LOCAL:
                suffixes[name] = suffix
    for symbol in (s for device in devices for s in device.symbols if not s.section):
        symbol.name += suffixes.get(symbol.name, "")
    return hosts + devices


def _kernels_in(host: ElfFile) -> set[str]:
    stubs = {i for i, symbol in enumerate(host.symbols) if _STUB_CALLS in symbol.name}
    sections = {section for section, symbol, _ in host.references() if symbol in stubs}
    return {s.name for s in host.symbols if s.kind == elf.FUNCTION and s.section in sections}


def _is_one_of(symbol: Symbol, variables: frozenset[str]) -> bool:
    """A mangled name holds each of its parts after the part's length."""
    if symbol.kind != elf.VARIABLE or symbol.name.startswith(("_ZG", "_ZT")):
        return False
    ends_in = (re.search(rf"{len(name)}{name}(E|[IB].*|_\d*)?$", symbol.name) for name in variables)
    return symbol.name in variables or (symbol.name.startswith("_Z") and any(ends_in))


def _is_hosts(device: ElfFile, symbol: Symbol) -> bool:
    """Tell whether this is a variable outside functions that is neither const nor __device__."""
    section = device.section_name(symbol)
    is_writable = section.startswith((".data", ".bss")) and not section.startswith(".data.rel.ro")
    return (
        symbol.kind == elf.VARIABLE
        and is_writable
        and not symbol.name.startswith(("_ZZ", "_ZG", "."))
    )


def _lead_to_device(host: ElfFile, device: ElfFile, common: dict[str, Symbol], number: int) -> None:
    targets: dict[int, int] = {}  # Each definition has a section of its own.
    for own in [s for s in host.symbols if s.section and s.name in common]:
        theirs = common[own.name]
        name = f"{own.name}.unit{number}" if own.binding == elf.LOCAL else own.name
        device.symbols.append(Symbol(name, elf.WEAK, theirs.kind, theirs.section, theirs.value))
        targets[own.section] = len(host.symbols)
        host.symbols.append(Symbol(name, elf.GLOBAL, elf.NO_TYPE))
        own.name += ".unused"
    for section, symbol, reference in host.references():
        home = host.symbols[symbol].section
        if home in targets and home != section:
            host.retarget(reference, targets[home])
