"""The `opkiln` command: argument parsing and printing only."""

import sys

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
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("list")(list_kernels)
app.command()(doctor)
app.command()(check)
app.command()(bench)
app.command()(tune)
app.command()(warm)
app.add_typer(cache, name="cache")
app.command()(judge)
app.command()(problems)
app.command()(explain)
app.command()(run)
app.command()(new)
app.command()(export)
app.command("cncc")(install_cncc)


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
