"""Save a benchmark's results, with the machine and the revision that they came from."""

import datetime
import json
import os
import subprocess
from pathlib import Path
from typing import Any

import torch

from opkiln.core.cache import write_atomically
from opkiln.workbench.support import machine


def revision() -> str:
    """A copy of the tree that has no git history names its commit in OPKILN_COMMIT."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return (
        os.environ.get("OPKILN_COMMIT")
        or subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()
    )


def origin(device: torch.device) -> dict[str, Any]:
    """Say when, with what code and on what a measurement is being made."""
    return {
        "date": datetime.date.today().isoformat(),
        "commit": revision(),
        "device": machine.device_name(device),
        "simd": torch.backends.cpu.get_cpu_capability(),
        "versions": machine.versions(),
    }


def write(file: Path, content: dict[str, Any]) -> None:
    write_atomically(file, json.dumps(content, indent=1).encode() + b"\n")


def save(file: Path, device: torch.device, **fields: Any) -> None:
    write(file, {"schema": 1, **origin(device), **fields})
