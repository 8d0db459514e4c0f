"""The table of commands. Only the one that runs is imported, since most of them need PyTorch."""

import functools
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import typer
from typer.core import TyperGroup

# For each command: its module in this package and its name there, and its summary.
_COMMANDS = {
    "list": ("listing:list_kernels", "List the kernels, each operator's best variant first."),
    "doctor": ("doctor:doctor", "Say what this machine can run, and how to get the rest."),
    "check": (
        "check:check",
        "Check every variant, or your own, against the float64 reference, forward and backward.",
    ),
    "bench": (
        "bench:bench",
        "Verify each workload, then time it beside the peers and the hardware's limit.",
    ),
    "tune": ("tune:tune", "Search each kernel's parameters, and save the winners for later calls."),
    "warm": (
        "cache:warm",
        "Compile the default kernels ahead of time, forward and backward, in parallel.",
    ),
    "judge": (
        "judge:judge",
        "Check a solution, on a GPU or in a simulator; on a GPU, time it too.",
    ),
    "problems": (
        "problems:problems",
        "List the judge's problems, or print one's statement or starter.",
    ),
    "explain": ("explain:explain", "Say why a kernel is wrong or slow, by source line."),
    "run": (
        "run:run",
        "Run a CUDA or BANG C program, or Python: on the hardware, or else in the simulator.",
    ),
    "examples": ("examples:examples", "Write the examples that the docs use into a folder."),
    "new": ("authoring:new", "Start an operator of your own, in a new folder."),
    "export": ("authoring:export", "Write a stand-alone PyTorch extension, which needs no opkiln."),
    "cncc": (
        "cncc:install_cncc",
        "Install a stand-in for cncc, so that build scripts make simulated programs.",
    ),
    "cache": ("cache:cache", "Show or clear the cache of compiled kernels."),
}


@functools.cache
def _command(name: str) -> Any:
    where, summary = _COMMANDS[name]
    module, _, attribute = where.partition(":")
    names = vars(importlib.import_module(f"opkiln.cli.{module}"))
    found = names[attribute]
    parent = typer.Typer(rich_markup_mode=None)
    if isinstance(found, typer.Typer):
        parent.add_typer(found, name=name, help=summary)
    else:
        # A command such as `run` may have a class of its own, which is then called RunCommand.
        parent.command(name, help=summary, cls=names.get(f"{name.title()}Command"))(found)
    return typer.main.get_group(parent).commands[name]


class _Commands(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return _command(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


class LazyGroup(TyperGroup):
    """A group that lists its commands without importing them."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands: Any = _Commands()

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])
