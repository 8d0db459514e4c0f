"""Run a user's Python file. This module does not import PyTorch."""

import linecache
import sys
import types
from pathlib import Path

from opkiln.sim.staging import read_source


def import_file(path: Path, as_main: bool = False) -> types.ModuleType:
    """Import a file in whatever encoding it was saved.

    Its folder goes to the end of `sys.path`, so it can import its neighbours but they shadow
    nothing.
    """
    text, name = read_source(path) + "\n", str(path.absolute())
    # Triton reads a kernel's source back. An entry with no date is never read again from disk.
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    module = types.ModuleType("__main__" if as_main else f"opkiln_user_{len(sys.modules)}")
    module.__file__ = name
    sys.modules[module.__name__] = module
    sys.path.append(str(path.absolute().parent))
    exec(compile(text, name, "exec", dont_inherit=True), module.__dict__)
    return module
