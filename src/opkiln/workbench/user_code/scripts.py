"""Run a user's Python file. This module does not import PyTorch."""

import ast
import linecache
import sys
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
