"""`opkiln examples` gives the repository's examples to someone who has only the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
# A wheel has the folder inside the package, and a clone has it beside `src`.
_FOLDER = (
    _PACKAGE / "examples" if (_PACKAGE / "examples").is_dir() else _PACKAGE.parents[1] / "examples"
)


def files() -> dict[str, str]:
    """Return the text of each example's file, by its path."""
    return {
        str(path.relative_to(_FOLDER)): path.read_text("utf-8")
        for path in sorted(_FOLDER.rglob("*"))
        if path.suffix in (".py", ".toml", ".cu", ".mlu", ".cc", ".cpp", ".h")
    }
