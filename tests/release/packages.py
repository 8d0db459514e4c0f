"""The packages that `opkiln new` writes. Their users keep them from one release to the next."""

import contextlib
import tempfile
import zipfile
from pathlib import Path

from typer.testing import CliRunner

from opkiln.cli import app

MODELS = ("relu", "trace")


def record_packages(folder):
    with (
        zipfile.ZipFile(folder / "packages.zip", "x", zipfile.ZIP_DEFLATED) as archive,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
    ):
        for like in MODELS:
            CliRunner().invoke(app, ["new", f"old_{like}", "--like", like], catch_exceptions=False)
        for path in sorted(Path().rglob("*.*")):
            archive.write(path)
