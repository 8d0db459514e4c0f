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


def save(file: Path, device: torch.device, **fields: Any) -> None:
    saved = {
        "schema": 1,
        "date": datetime.date.today().isoformat(),
        "commit": revision(),
        "device": machine.device_name(device),
        "versions": machine.versions(),
        **fields,
    }
    write_atomically(file, json.dumps(saved, indent=1).encode() + b"\n")
