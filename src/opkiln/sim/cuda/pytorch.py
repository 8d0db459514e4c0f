"""Find PyTorch's own headers and libraries, without importing it."""

import functools
import importlib.util
import sysconfig
from pathlib import Path


@functools.cache
def _home() -> Path:
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    return Path(spec.origin).resolve().parent


def include_dirs() -> list[Path]:
    own = _home() / "include"
    return [own, own / "torch/csrc/api/include", Path(sysconfig.get_path("include"))]


def header_flags() -> list[str]:
    return [flag for folder in include_dirs() for flag in ("-isystem", str(folder))]


def libraries() -> list[str]:
    """Return the linker's flags. PyTorch's CUDA libraries are left out, since they need a GPU."""
    return [f"-L{_home() / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]


def identity() -> list[str]:
    """Return the parts of a cache key that stand for this PyTorch and this Python."""
    return [(_home() / "version.py").read_text("utf-8"), sysconfig.get_config_var("SOABI")]
