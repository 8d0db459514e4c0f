"""Run a user's Python file, and find its line in a traceback. This does not import PyTorch."""

import ast
import linecache
import sys
import traceback
import types
from collections.abc import Mapping
from pathlib import Path

from opkiln.sim.staging import read_source


def import_file(
    path: Path,
    as_main: bool = False,
    tree: ast.Module | None = None,
    names: Mapping[str, object] | None = None,
) -> types.ModuleType:
    """Import a file in whatever encoding it was saved.

    Its folder goes to the end of `sys.path`, so it can import its neighbours but they shadow
    nothing. A `tree` runs in the place of its text, and `names` are defined beforehand.
    """
    text, name = read_source(path) + "\n", str(path.absolute())
    # Triton reads a kernel's source back. An entry with no date is never read again from disk.
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    module = types.ModuleType("__main__" if as_main else f"opkiln_user_{len(sys.modules)}")
    vars(module).update({**(names or {}), "__name__": module.__name__, "__file__": name})
    sys.modules[module.__name__] = module
    sys.path.append(str(path.absolute().parent))
    exec(compile(tree or text, name, "exec", dont_inherit=True), module.__dict__)
    return module


def causes(error: BaseException | None) -> list[BaseException]:
    """Return the error, followed by the chain of its causes."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__
    return chain


def line_of(path: Path, error: BaseException) -> int:
    """Return the line of the innermost frame that lies in this file, or 0 if none does."""
    frames = (frame for each in causes(error) for frame in traceback.extract_tb(each.__traceback__))
    lines = [frame.lineno for frame in frames if frame.filename == str(path.absolute())]
    return (lines[-1] or 0) if lines else 0
