"""The `opkiln` command only parses arguments and prints; the workbench does the work."""

import sys
from collections.abc import Callable

import typer

from opkiln.cli.authoring import export, new
from opkiln.cli.bench import bench
from opkiln.cli.cache import cache, warm
from opkiln.cli.check import check
from opkiln.cli.doctor import doctor
from opkiln.cli.explain import explain
from opkiln.cli.judge import judge, problems
from opkiln.cli.listing import list_kernels
from opkiln.cli.run import install_cncc, run
from opkiln.cli.tune import tune
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.workbench.process.worker import Stopped

app = typer.Typer(
    help="Check and time tensor operators. Exit status: 0 fine, 1 a kernel failed, 2 bad usage.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Typer's boxed help shows each flag as if it took a <bool>.
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "list": list_kernels,
    "doctor": doctor,
    "check": check,
    "bench": bench,
    "tune": tune,
    "warm": warm,
    "judge": judge,
    "problems": problems,
    "explain": explain,
    "run": run,
    "new": new,
    "export": export,
    "cncc": install_cncc,
}
for name, command in _COMMANDS.items():
    # Without `short_help`, the list of commands would cut each summary off at the line's end.
    app.command(name, short_help=command.__doc__)(command)
app.add_typer(cache, name="cache")


def main() -> None:
    try:
        app(prog_name="opkiln")
    except Stopped as error:
        print(
            f"opkiln: your code was stopped: {error}\n{error.ending.stderr[-2000:]}",
            file=sys.stderr,
        )
        sys.exit(1)
    except OpkilnError as error:
        print(f"opkiln: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, CompileError) else 2)
