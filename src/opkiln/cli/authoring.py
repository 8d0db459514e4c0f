"""`opkiln new` and `opkiln export`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from opkiln.cli.common import Defines, IncludeDirs, program_of
from opkiln.workbench.scaffolds import export as exporting
from opkiln.workbench.scaffolds import new as scaffolding


def new(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="The name of the operator and of its folder.")
    ],
    like: Annotated[
        str | None,
        typer.Option(
            metavar="OP",
            help="The operator to start from: relu or trace; for PHI, trace or reshape.",
        ),
    ] = None,
    style: Annotated[
        str,
        typer.Option(
            metavar="opkiln|phi", help="Write an opkiln package, or kernels for Paddle's PHI."
        ),
    ] = "opkiln",
) -> None:
    files = scaffolding.files_of(name, like and like.lower(), style.lower())
    scaffolding.write(Path(name), files)
    print(*(f"{name}/{path}" for path in files), sep="\n")
    if style.lower() == "phi":
        print(f"\nNext: opkiln check {name} --with {name}")
    else:
        print(f"\nNext: pip install -e ./{name} && opkiln check {name}")


def export(
    file: Annotated[
        Path, typer.Argument(metavar="FILE.cu", help="A file of kernels and host functions.")
    ],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    defines: Defines = None,
    include_dirs: IncludeDirs = None,
) -> None:
    name, files = exporting.files_of(program_of(file, defines, include_dirs))
    scaffolding.write(folder, files)
    print(*(folder / path for path in files), sep="\n")
    print(f"\nNext: pip install --no-build-isolation {shlex.quote(str(folder.absolute()))}")
    print(f"and then, after `import torch`: import {name}")
