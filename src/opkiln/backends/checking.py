"""Whether this thread's simulated calls are checked, and what they reported."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from opkiln.sim.report import Report


@dataclass
class Checks:
    """How to check, and the report of each launch so far."""

    count: int  # a `Counting`, or True for every block
    seed: int
    reports: list[Report] = field(default_factory=list)


class _ThisThread(threading.local):
    checks: Checks | None = None


_this_thread = _ThisThread()


def current_checks() -> Checks | None:
    return _this_thread.checks


@contextlib.contextmanager
def checking(count: int = False, seed: int = 0) -> Iterator[list[Report]]:
    """Check the simulated calls that this thread makes. An error raises `KernelFault`."""
    previous, checks = _this_thread.checks, Checks(count, seed)
    _this_thread.checks = checks
    try:
        yield checks.reports
    finally:
        _this_thread.checks = previous
