"""Choose the card that operators and `ok.load` simulate."""

import contextlib
from collections.abc import Iterator

import torch

from opkiln.backends import runtime_for
from opkiln.backends.cuda.simulated import SimulatedCuda, target_of
from opkiln.dispatch.direct import forget_plans


def chosen_arch() -> int | None:
    """Return the architecture that `simulating` has chosen, or None outside it."""
    target = runtime_for("cuda", torch.device("cpu")).target
    return None if target is SimulatedCuda.target else target.arch


@contextlib.contextmanager
def simulating(arch: int | None, processors: int | None = None) -> Iterator[None]:
    """Plan and run CUDA calls on CPU tensors for this card, in every thread. None changes nothing.

    With few `processors`, a block of a persistent kernel meets several tiles even of a small input.
    """
    runtime = runtime_for("cuda", torch.device("cpu"))
    previous = runtime.target
    runtime.target = previous if arch is None else target_of(arch, processors)
    forget_plans()
    try:
        yield
    finally:
        runtime.target = previous
        forget_plans()
