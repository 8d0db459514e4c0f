"""`opkiln new` fills in templates, in which opname, OpName and OPNAME stand for the name."""

import keyword
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from opkiln.core import registry
from opkiln.core.errors import OpkilnError, unknown_name

TEMPLATES = Path(__file__).with_name("templates")
# For each style, --like may name these operators. The first is the default.
_LIKE = {"opkiln": ("relu", "trace"), "phi": ("trace", "reshape")}
_TAKEN = ("opkiln", "torch", "triton", "numpy", "call", "declare", "dense", "struct", "constant")


def files_of(name: str, like: str | None = None, style: str = "opkiln") -> dict[str, str]:
    """Return the text of each file of a new project, by its path."""
    if not re.fullmatch("[a-z][a-z0-9_]{0,63}", name) or keyword.iskeyword(name):
        raise OpkilnError(
            f"{name!r} is no name for an operator: use a lower-case identifier, as my_op"
        )
    if style not in _LIKE:
        raise unknown_name("style", style, _LIKE)
    like = like or (name if name in _LIKE[style] else _LIKE[style][0])
    if like not in _LIKE[style]:
        raise unknown_name("model", like, _LIKE[style], "--like")
    exists = name in {op.base for op in registry.operators()}
    if style == "opkiln" and (exists or name in _TAKEN or name in sys.stdlib_module_names):
        raise OpkilnError(f"the name {name} is taken by an operator or a module; choose another")
    spellings = {"opname": name, "OpName": name.title().replace("_", ""), "OPNAME": name.upper()}

    def named(text: str) -> str:
        return re.sub("|".join(spellings), lambda match: spellings[match[0]], text)

    files = {
        named(str(path.relative_to(folder).with_suffix(""))): named(path.read_text("utf-8"))
        for folder in (TEMPLATES / style, TEMPLATES / f"{style}-{like}")
        for path in sorted(folder.rglob("*.in"))
    }
    return {path: text for path, text in files.items() if not (exists and path == "contract.py")}


def write(folder: Path, files: Mapping[str, str]) -> None:
    """Write the files into a folder, which must be new or empty."""
    try:
        if folder.is_symlink() or (folder.exists() and (folder.is_file() or any(folder.iterdir()))):
            raise OpkilnError(f"{folder} exists and is not an empty folder; nothing is overwritten")
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise OpkilnError(f"cannot write to {folder}: {error.strerror}") from error
