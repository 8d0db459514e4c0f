"""Build a PyTorch extension for the simulator.

Most extensions use little of PyTorch, and build in seconds against opkiln_sim/small_torch.h.
Any other is built against PyTorch's own headers, which takes as long as it does for a GPU.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from opkiln.core.cache import cached
from opkiln.core.errors import CompileError
from opkiln.sim import toolchain
from opkiln.sim.cuda import libraries, pytorch
from opkiln.sim.cuda.build import RUNTIME, build_units
from opkiln.sim.staging import Program, staged_text

_BINDINGS = re.compile(r"\bPYBIND11_MODULE\b")
# The small header's tensors last for one call.
_KEEPS_A_TENSOR = re.compile(r"(^|\bstatic\s+)(torch|at)::Tensor\s+\w+\s*[;=]", re.MULTILINE)


@dataclass(frozen=True)
class Extension:
    name: str
    sources: Sequence[Path]
    arch: int | None = None
    checked: bool = True
    defines: Mapping[str, str] = field(default_factory=dict)
    include_dirs: Sequence[Path] = ()
    cpp_flags: Sequence[str] = ()  # Only -D and -U belong in these two.
    cuda_flags: Sequence[str] = ()

    def unit(self, path: Path) -> Program:
        own = self.cuda_flags if path.suffix.lower() in (".cu", ".cuh") else self.cpp_flags
        flags = [f"-DTORCH_EXTENSION_NAME={self.name}", *own]
        return Program(
            path, self.defines, self.include_dirs, self.arch, flags=flags, is_extension=True
        )

    def key(self) -> list[str]:
        units = list(map(self.unit, self.sources))
        settings = repr([self.arch, self.checked, [unit.flags for unit in units]])
        tools = [*toolchain.identity(RUNTIME), libraries.digest(), *pytorch.identity()]
        return [*map(staged_text, units), settings, *tools]


def build_small(extension: Extension, as_one_file: bool = False) -> bytes | None:
    """Return a library for `small_extension.py`, or None if the small header is not enough."""
    units = list(map(extension.unit, extension.sources))
    if as_one_file:
        units = [replace(units[0], companions=extension.sources[1:])]

    def build() -> bytes:
        text = "".join(map(staged_text, units))
        if not _BINDINGS.search(text) or _KEEPS_A_TENSOR.search(text):
            return b""
        try:
            return build_units(units, extension.checked)
        except CompileError:
            return b""

    return cached("load", ["small", str(as_one_file), *extension.key()], build) or None


def build_whole(extension: Extension) -> bytes:
    """Return a library that Python can import, or that registers operators when it is loaded."""
    units = [replace(extension.unit(path), has_pytorch=True) for path in extension.sources]
    return cached(
        "load", ["whole", *extension.key()], lambda: build_units(units, extension.checked)
    )
