"""Read a 64-bit ELF file's symbols and relocations, and write it back with them changed."""

import struct
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from opkiln.core.errors import CompileError

_SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<IIQQQQIIQQ", "<IBBHQQ", "<QIIq"))
_SYMBOL_TABLE, _RELOCATIONS = 2, 4  # kinds of section
_ALLOCATED, _EXCLUDED = 0x2, 0x80000000  # flags of a section
LOCAL, GLOBAL, WEAK = range(3)
NO_TYPE, VARIABLE, FUNCTION, SECTION, FILE = range(5)
_HIDDEN = 2


@dataclass
class Section:
    name_at: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


@dataclass
class Symbol:
    name: str
    binding: int
    kind: int
    section: int = 0  # This is 0 if the file does not define the symbol.
    value: int = 0
    size: int = 0
    visibility: int = _HIDDEN


class ElfFile:
    def __init__(self, data: bytes) -> None:
        self._data = bytearray(data)
        (self._sections_at,) = struct.unpack_from("<Q", data, 0x28)
        count, names = struct.unpack_from("<HH", data, 0x3C)
        if not count:
            raise CompileError("error: a file has over 65,279 functions and variables; split it")
        rows = data[self._sections_at :][: count * _SECTION.size]
        self.sections = [Section(*row) for row in _SECTION.iter_unpack(rows)]
        self.section_names = [self._text(self.sections[names], s.name_at) for s in self.sections]
        self._table = next(each for each in self.sections if each.kind == _SYMBOL_TABLE)
        self._strings = strings = self.sections[self._table.link]
        self.symbols = [
            Symbol(self._text(strings, name), info >> 4, info & 15, section, value, size, other)
            for name, info, other, section, value, size in _SYMBOL.iter_unpack(
                self._bytes(self._table)
            )
        ]

    def section_name(self, symbol: Symbol) -> str:
        return self.section_names[symbol.section] if symbol.section < len(self.sections) else ""

    def references(self) -> Iterator[tuple[int, int, int]]:
        """Yield the section, symbol and file offset of each reference in code or data."""
        for table in self.sections:
            if table.kind != _RELOCATIONS or not self.sections[table.info].flags & _ALLOCATED:
                continue
            if self.section_names[table.info] != ".eh_frame":
                for i, (_, _, symbol, _) in enumerate(_RELOCATION.iter_unpack(self._bytes(table))):
                    yield table.info, symbol, table.offset + i * _RELOCATION.size

    def retarget(self, reference: int, symbol: int) -> None:
        struct.pack_into("<I", self._data, reference + 12, symbol)

    def exclude(self, prefix: str) -> None:
        """Make the linker leave out the sections whose names start so."""
        for section, name in zip(self.sections, self.section_names, strict=True):
            if name.startswith(prefix):
                section.flags |= _EXCLUDED
                section.size = 0
            elif name.startswith(f".rela{prefix}"):
                section.size = 0

    def to_bytes(self) -> bytes:
        """The symbols and their names move to the end, where they have room to grow."""
        data, strings, table = self._data.copy(), self._bytes(self._strings), bytearray()
        for s in self.symbols:
            info = s.binding << 4 | s.kind
            table += _SYMBOL.pack(
                len(strings) * bool(s.name), info, s.visibility, s.section, s.value, s.size
            )
            strings += s.name.encode("latin-1") + b"\0"
        for section, content in ((self._table, table), (self._strings, strings)):
            data += bytes(-len(data) % 8)
            section.offset, section.size = len(data), len(content)
            data += content
        for i, section in enumerate(self.sections):
            _SECTION.pack_into(data, self._sections_at + i * _SECTION.size, *astuple(section))
        return bytes(data)

    def _bytes(self, section: Section) -> bytearray:
        return self._data[section.offset : section.offset + section.size]

    def _text(self, strings: Section, at: int) -> str:
        start = strings.offset + at
        return self._data[start : self._data.index(0, start)].decode("latin-1")
