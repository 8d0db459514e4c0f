"""These options and output helpers are shared by the commands."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from operator import length_hint
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from opkiln.core.errors import OpkilnError
from opkiln.sim.bang import build as bang_build
from opkiln.sim.cuda import cards
from opkiln.sim.staging import Program, definitions, read_source
from opkiln.workbench.support import pages
from opkiln.workbench.support.printing import console, table

__all__ = ["console", "table"]
T = TypeVar("T")

Ops = Annotated[
    list[str] | None,
    typer.Argument(metavar="OP", help="Operators; all of them by default.", show_default=False),
]
Backends = Annotated[
    list[str] | None,
    typer.Option(
        "--backend",
        metavar="NAME",
        help="cuda, triton, bang or cpu; repeatable. By default, that of the best device present.",
    ),
]
Dtypes = Annotated[
    list[str] | None,
    typer.Option("--dtype", metavar="NAME", help="A dtype, such as float32 or bf16; repeatable."),
]
Sim = Annotated[bool, typer.Option("--sim", help="Use the simulator even if there is a GPU.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]
Defines = Annotated[
    list[str] | None,
    typer.Option("-D", metavar="NAME[=VALUE]", help="Define a macro, overriding the file."),
]
IncludeDirs = Annotated[
    list[Path] | None, typer.Option("-I", metavar="DIR", help="Look for headers here too.")
]
Arch = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The simulated card: sm_75, sm_80 (the default), sm_86, sm_89 or sm_90. "
        "For a .mlu file, mtp_592 or mtp_372.",
    ),
]
Guests = Annotated[
    list[str] | None,
    typer.Option(
        "--with",
        metavar="FILE[:FUNCTION]",
        help="Your own version of the operator; repeatable. Commas join an extension's files.",
    ),
]


def _page_destination(value: Path | None) -> Path | None:
    if value:
        pages.check_destination(value)
    return value


Html = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Also write a stand-alone HTML page.", callback=_page_destination
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="SHAPE",
        help="The input's shape, such as 4096x4096, or a sweep, such as 2^10..2^26; repeatable.",
    ),
]


def positive_seconds(parameter: typer.CallbackParam, value: float) -> float:
    if not 0 < value < 1e9:
        raise OpkilnError(
            f"{parameter.opts[0]} must be a positive number of seconds, got {value:g}"
        )
    return value


Timeout = Annotated[
    float,
    typer.Option(
        metavar="SECONDS", help="Stop the code after this long.", callback=positive_seconds
    ),
]

_SECONDS_BETWEEN_LOG_LINES = 10


def program_of(
    file: Path,
    defines: list[str] | None = None,
    include_dirs: list[Path] | None = None,
    arch: str | None = None,
    python: bool = False,
) -> Program:
    read_source(file)
    if file.suffix.lower() not in (".cu", ".mlu") and not python:
        raise OpkilnError(
            f"cannot run {file}: a program's name ends in .cu (CUDA) or .mlu (BANG C), "
            "and a script's in .py or .ipynb"
        )
    program = configured(file, defines, include_dirs, arch)
    if program.at(file) != program:
        own = "mtp_592 or mtp_372" if program.is_bang else "a card such as sm_90"
        raise OpkilnError(f"--arch {arch} is not for {file.name}, which takes {own}")
    return program


def configured(
    file: Path, defines: list[str] | None, include_dirs: list[Path] | None, arch: str | None
) -> Program:
    for folder in include_dirs or []:
        if not folder.is_dir():
            raise OpkilnError(f"-I {folder}: there is no such folder")
    is_mlu = file.suffix.lower() == ".mlu" and arch and not arch.lower().startswith("sm")
    names = bang_build if is_mlu or (arch or "").lower().startswith(("mtp", "compute")) else cards
    chosen = names.arch_named(arch) if arch else None
    return Program(file, definitions(defines or []), include_dirs or [], chosen)


def card_named(arch: str | None) -> int | None:
    return cards.arch_named(arch) if arch else None


def one_operator(ops: list[str] | None) -> str:
    if len(ops or []) != 1:
        raise OpkilnError("--with needs one operator, as in: opkiln check add --with add.cu")
    return (ops or [])[0]


def print_json(**fields: Any) -> None:
    print(json.dumps({"schema": 1, **fields}, indent=1))


def with_progress(
    items: Iterable[T], label: Callable[[T], str], total: int | None = None
) -> Iterator[T]:
    """Yield the items, and show on stderr which one is being worked on."""
    total = length_hint(items) if total is None else total
    if not sys.stderr.isatty():
        last = time.monotonic()
        for done, item in enumerate(items):
            if time.monotonic() - last > _SECONDS_BETWEEN_LOG_LINES:
                print(f"[{done}/{total}] {label(item)}", file=sys.stderr)
                last = time.monotonic()
            yield item
        return
    columns = SpinnerColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # The bar is drawn only between items, since a drawing thread would disturb the timings.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False
    ) as bar:
        task = bar.add_task("", total=total)
        for done, item in enumerate(items):
            bar.update(task, completed=done, description=label(item), refresh=True)
            yield item
