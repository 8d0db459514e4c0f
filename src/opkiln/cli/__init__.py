"""The `opkiln` command only parses arguments and prints; the workbench does the work."""

import sys

import typer

from opkiln.cli.commands import LazyGroup
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.workbench.process.supervisor import Stopped

app = typer.Typer(
    cls=LazyGroup,
    callback=lambda: None,  # Typer makes a group only of an app with commands or a callback.
    help="Check and time tensor operators. Exit status: 0 fine, 1 a kernel failed, 2 bad usage.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Typer's boxed help shows each flag as if it took a <bool>.
    context_settings={"help_option_names": ["-h", "--help"]},
)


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
