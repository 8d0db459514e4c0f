"""`opkiln examples`."""

from pathlib import Path
from typing import Annotated

import typer

from opkiln.workbench.scaffolds.examples import write_examples


def examples(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="Files that are there already are kept.")
    ] = Path("examples"),
) -> None:
    written, kept = write_examples(folder)
    print(f"Wrote {written} files to {folder}" + (f"; {kept} were there" if kept else ""))
