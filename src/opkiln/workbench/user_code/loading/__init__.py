"""Make the functions of a user's CUDA or BANG C file callable with tensors."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opkiln.backends.checking import current_checks
from opkiln.core.errors import OpkilnError, unknown_name
from opkiln.sim.staging import Program, definitions, read_source
from opkiln.workbench.support.cards import chosen_arch

_EXTENSION = re.compile(r"^\s*(PYBIND11_MODULE|TORCH_LIBRARY\w*)\b", re.MULTILINE)
_HOST_SUFFIXES = {".cpp", ".cc"}


class NoSuchFunction(OpkilnError, AttributeError):
    """The files define no such function, or it cannot be called from Python."""


class Module:
    """The functions of some files, as attributes."""

    def __init__(
        self,
        program: Program,
        functions: Mapping[str, Callable[..., Any]],
        refused: Mapping[str, str],
    ) -> None:
        self.__dict__.update(functions)
        self._program, self._functions, self._refused = program, functions, refused

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._refused:
            raise NoSuchFunction(f"{name} cannot be called from Python: {self._refused[name]}")
        known = self._functions or ["(there is none)"]
        raise NoSuchFunction(str(unknown_name("function", name, known, self._program.path.name)))

    def __getitem__(self, name: str) -> Any:
        """Return a function by its name, or an instance of a template such as "fill<float, 3>"."""
        from opkiln.workbench.user_code.loading.functions import instance_in

        if "<" in name and name not in vars(self):
            vars(self)[name] = instance_in(self._program, name)
        return getattr(self, name)

    def __repr__(self) -> str:
        return f"<{self._program.path.name}: {', '.join(self._functions)}>"


def load(
    *paths: str | os.PathLike[str],
    defines: Mapping[str, object] | None = None,
    include_dirs: Sequence[str | os.PathLike[str]] = (),
) -> Module:
    """Build CUDA or BANG C source, or a PyTorch extension, and return its functions.

    Call a function as `m.solve(a, b, c, n)` and a kernel as `m.kernel[grid, block](a, b, c, n)`.
    With CUDA tensors they run on the GPU, and with CPU tensors in a simulator, with checking.
    """
    from opkiln.workbench.user_code.loading import extension, functions

    if not paths or not all(isinstance(path, (str, os.PathLike)) for path in paths):
        raise OpkilnError("load: give the paths of one or more source files")
    files = sorted(map(Path, paths), key=lambda path: path.suffix.lower() in _HOST_SUFFIXES)
    texts = list(map(read_source, files))
    suffixes = {path.suffix.lower() for path in files}
    if suffixes - _HOST_SUFFIXES not in ({".cu"}, {".cuh"}, {".cu", ".cuh"}, {".mlu"}):
        names = ", ".join(path.name for path in files)
        raise OpkilnError(
            f"load: give .cu and .cuh files or .mlu files, and perhaps .cpp; got {names}"
        )
    macros = definitions([f"{name}={value}" for name, value in (defines or {}).items()])
    program = Program(files[0], macros, list(map(Path, include_dirs)), companions=tuple(files[1:]))
    if not program.is_bang:
        checks = current_checks()
        program = replace(program, arch=chosen_arch(), is_counted=bool(checks and checks.count))
    if any(map(_EXTENSION.search, texts)):
        return Module(program, extension.functions_in(program), {})
    return Module(program, *functions.functions_in(program))
