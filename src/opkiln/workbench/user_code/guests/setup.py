"""Choose the operator, the device and the workloads on which some guests are run."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opkiln.core.contract import Operator, Workload
from opkiln.core.tensors import Shape
from opkiln.workbench.support import selection
from opkiln.workbench.support.workloads import cut_to_fit
from opkiln.workbench.user_code.guests import attach
from opkiln.workbench.user_code.guests.guest import Guest
from opkiln.workbench.user_code.scripts import import_file

What = str | Callable[..., Any]


def operator_for(name: str, guests: Sequence[What]) -> Operator:
    """Return the operator. A folder of PHI kernels may declare it, in its own contract.py."""
    for what in guests:
        first = attach.parse(what)[0][0] if isinstance(what, str) else Path()
        if isinstance(what, str) and (contract := first / "contract.py").is_file():
            _declare(contract.resolve())
    return selection.operators_named([name])[0]


@functools.cache
def _declare(contract: Path) -> None:
    import_file(contract)


def device_for(guests: Sequence[What], simulate: bool) -> torch.device:
    """Return the GPU if there is one and every guest can use it, or else the CPU."""
    files = [attach.parse(what)[0] for what in guests if isinstance(what, str)]
    on_cpu = any(attach.is_phi(paths) or paths[0].suffix.lower() == ".mlu" for paths in files)
    return selection.device_for("cuda", simulate or on_cpu)


def workloads_for(
    op: Operator,
    guests: Sequence[Guest],
    backend: str,
    shapes: Sequence[Shape],
    dtypes: Sequence[torch.dtype],
    backward: bool,
) -> list[Workload]:
    """Return the operator's first workload at `shapes`, or else the workloads that are like it.

    Those are shrunk if a guest runs in a simulator.
    """
    device = "cuda" if backend == "triton" else backend
    found = [each for each in op.workloads if each.device == device] or list(op.workloads)
    first = found[0]
    alike = [each for each in found if each.arguments is first.arguments and not each.backward]
    chosen = [replace(first, shape=shape) for shape in shapes] or alike
    if not shapes and any(guest.simulated for guest in guests):
        chosen = list(map(cut_to_fit, chosen))
    wanted = [dtype for dtype in dtypes or guests[0].dtypes[:1] if dtype in op.dtypes]
    return list(
        dict.fromkeys(replace(w, dtype=d, backward=backward) for w in chosen for d in wanted)
    )
