"""`opkiln examples` gives the repository's examples to someone who has only the package."""

import os
import shutil
from pathlib import Path

from opkiln.core.errors import OpkilnError

_PACKAGE = Path(__file__).parents[2]
# A wheel has the folder inside the package, and a clone has it beside `src`.
_HOME = _PACKAGE if (_PACKAGE / "examples").is_dir() else _PACKAGE.parents[1]
_SUFFIXES = (".py", ".toml", ".cu", ".mlu", ".cc", ".cpp", ".h")


def write_examples(folder: Path) -> tuple[int, int]:
    """Return how many files were written, and how many existing ones were left as they are."""
    examples = _HOME / "examples"
    names = [path.relative_to(examples) for path in examples.rglob("*") if path.suffix in _SUFFIXES]
    missing = [name for name in names if not os.path.lexists(folder / name)]
    try:
        for name in missing:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(examples / name, folder / name)
    except OSError as error:
        raise OpkilnError(f"cannot write to {folder}: {error.strerror}") from error
    return len(missing), len(names) - len(missing)
