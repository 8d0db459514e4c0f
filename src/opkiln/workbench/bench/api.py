"""`opkiln.bench` makes the command's table from Python."""

import contextlib
import html
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

import opkiln
from opkiln.workbench.bench import guests as guest_rows
from opkiln.workbench.bench import runner, table
from opkiln.workbench.bench.records import Row
from opkiln.workbench.process.worker import Worker, without_the_script
from opkiln.workbench.support import machine, selection


@dataclass(frozen=True, repr=False)
class BenchResults:
    """The results of `opkiln.bench`, which print as a table, in a notebook too."""

    _rows: list[Row]
    _device: str

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Return the rows in the form of `results` in `opkiln bench --json`."""
        return list(map(asdict, self._rows))

    def __repr__(self) -> str:
        return table.rendered(self._rows, self._device)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def compared(
    name: str,
    guests: Sequence[Any],
    settings: Sequence[Any],
    options: Sequence[bool],
    seconds: float,
) -> tuple[list[Row], str]:
    """Time users' functions beside ours, and return the rows and the device's name.

    Files run in a child process. A Python callable cannot be sent to one, so if there is any, all
    run in this process.
    """
    if not all(isinstance(each, str) for each in guests):
        count, backend = guest_rows.compare(name, guests, *settings)
        rows = [guest_rows.row(at, *options) for at in range(count)]
    else:
        # The child needs the caller's script only if that may be what declares the operator.
        with without_the_script() if name in opkiln.__all__ else contextlib.nullcontext():
            worker = Worker()
        with worker:
            count, backend = worker.ask(seconds, guest_rows.compare, name, guests, *settings)
            rows = [worker.ask(seconds, guest_rows.row, at, *options) for at in range(count)]
    return rows, machine.backend_device_name(backend)


def bench(
    op: str | Callable[..., Any],
    *functions: Callable[..., Any] | str | os.PathLike[str],
    shapes: Sequence[str | int | Sequence[int]] | str = (),
    dtypes: Sequence[torch.dtype | str] = (),
    backends: Sequence[str] = (),
    variants: bool = False,
    backward: bool = False,
    compile: bool = False,
    timeout: float = 60,
) -> BenchResults:
    """Verify and time an operator, your own `functions` for it, and its peers.

    A function is a callable, or `"FILE[:FUNCTION]"` as for `opkiln bench --with`.
    """
    name = op if isinstance(op, str) else op.__name__
    texts = (
        "x".join(map(str, s)) if isinstance(s, (tuple, list)) else str(s) for s in _listed(shapes)
    )
    sizes = selection.shapes_named(list(texts))
    choice = sizes, [selection.dtype_named(str(each)) for each in _listed(dtypes)], backward
    named = selection.backends_named(_listed(backends))
    if functions:
        guests = [each if callable(each) else os.fspath(each) for each in functions]
        settings = (named if backends else [], *choice)
        return BenchResults(*compared(name, guests, settings, (variants, compile), timeout))
    rows = [runner.bench(*each, variants, compile) for each in runner.work([name], named, *choice)]
    return BenchResults(rows, ", ".join(dict.fromkeys(map(machine.backend_device_name, named))))


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, (str, int, torch.dtype)) else list(values)
