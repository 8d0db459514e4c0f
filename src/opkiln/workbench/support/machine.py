"""Name the devices of this machine, and the versions of its packages."""

import importlib.metadata
import platform
from typing import Any

import torch

import opkiln
from opkiln.backends import runtime_for
from opkiln.core.host_compiler import cpu_facts
from opkiln.core.tuning import Hardware
from opkiln.workbench.support.selection import device_for

# These libraries are peers in a benchmark. Both are written in Triton, so they need a GPU.
LIBRARIES = {"flag_gems": "FlagGems", "liger_kernel": "Liger"}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{cpu_facts()['model name']}, {torch.get_num_threads()} threads"


def backend_device_name(backend: str) -> str:
    device = device_for(backend, simulate=False)
    if backend != "bang":
        return device_name(device)
    target = runtime_for(backend, device).target
    return target.name if isinstance(target, Hardware) else f"simulated mtp_{target.arch}"


def versions() -> dict[str, Any]:
    """Map opkiln, Python and each package that matters to its version, or None if it is absent."""
    found = {name: _version(name) for name in ("triton", *LIBRARIES)}
    own = opkiln.__version__
    return {"opkiln": own, "python": platform.python_version(), "torch": torch.__version__, **found}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
