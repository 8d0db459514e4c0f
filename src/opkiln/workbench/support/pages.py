"""Write stand-alone HTML pages from templates, with all text escaped."""

import os
from pathlib import Path
from typing import Any

import jinja2

from opkiln.core.cache import write_atomically
from opkiln.core.errors import OpkilnError

_MARK = b'<meta name="generator" content="opkiln">'
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def check_destination(path: Path) -> None:
    """Refuse a path that cannot be written, or that holds anything but a page of ours.

    Commands call this before they start work, so that no long run ends in this error.
    """
    try:
        if not os.access(path.resolve().parent, os.W_OK) or not path.parent.is_dir():
            raise OpkilnError(f"cannot write {path}: {path.parent} is not a writable folder")
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(256)
            if not start or _MARK in start:
                return
        if path.exists():
            raise OpkilnError(f"{path} exists and is no page of opkiln's; it is never overwritten")
    except OSError as error:
        raise OpkilnError(f"cannot write {path}: {error.strerror}") from error


def write(path: Path, template: str, **values: Any) -> None:
    """Fill `template`, a path within the workbench, and write the page atomically."""
    text = _TEMPLATES.get_template(template).render(values)
    check_destination(path)
    try:
        write_atomically(path.resolve(), text.encode(errors="replace"))
    except OSError as error:
        raise OpkilnError(f"cannot write {path}: {error.strerror}") from error
