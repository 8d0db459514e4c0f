"""`opkiln cncc`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from opkiln.sim.bang import stand_in


def install_cncc(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder that gets bin/cncc and lib64/.")
    ],
) -> None:
    script = stand_in.install(folder)
    print(f"Wrote {script}. To use it:", file=sys.stderr)
    print(f'export PATH={shlex.quote(str(script.parent))}:"$PATH"')
