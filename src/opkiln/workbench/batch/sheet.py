"""Read a list of solutions as a spreadsheet saves it."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from opkiln.core.errors import OpkilnError
from opkiln.core.text import read_text

_MOST_BYTES = 64 << 20
_MOST_TITLE_LINES = 50
_NEEDED = ("problem", "file")


@dataclass(frozen=True)
class Submission:
    """One row of the sheet. `number` is the line of the file on which it starts."""

    number: int
    problem: str
    file: str
    columns: dict[str, str]  # These are the other cells, such as a student's name.


class Sheet:
    """Iterates over a CSV file's submissions. It reads them all first, so a fault shows early."""

    def __init__(self, path: Path) -> None:
        self.path, self._text = path, read_text(path, "CSV", _MOST_BYTES)
        self._titles, self._delimiter, self._names = self._header()
        self.count = sum(1 for _ in self)
        if not self.count:
            raise OpkilnError(f"{path} has a header and no solutions")

    def _header(self) -> tuple[int, str, list[str]]:
        """Return how many lines come before the rows, the delimiter, and the columns' names."""
        lines = self._text.split("\n", _MOST_TITLE_LINES)[:_MOST_TITLE_LINES]
        for number, line in enumerate(lines, start=1):
            for delimiter in ",;\t|\uff0c":
                cells = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True))
                names = [cell.strip() for cell in cells]
                names = [name.lower() if name.lower() in _NEEDED else name for name in names]
                if twice := [name for name in _NEEDED if names.count(name) > 1]:
                    raise OpkilnError(f"{self.path}:{number}: two columns are named {twice[0]}")
                if all(name in names for name in _NEEDED):
                    return number, delimiter, names
        first = next((line[:80] for line in lines if line.strip()), "")
        raise OpkilnError(
            f"{self.path} needs a header with the columns problem and file; it begins {first!r}"
        )

    def __iter__(self) -> Iterator[Submission]:
        body = "".join(self._text.split("\n", self._titles)[self._titles :])
        reader = csv.reader(
            io.StringIO(body), delimiter=self._delimiter, skipinitialspace=True, strict=True
        )
        number = self._titles + 1
        try:
            for cells in reader:
                named = {n: c.strip() for n, c in zip(self._names, cells, strict=False) if n}
                problem, file = (named.pop(name, "") for name in _NEEDED)
                is_header_again = (problem.lower(), file.lower()) == _NEEDED
                if any(map(str.strip, cells)) and not is_header_again:
                    yield Submission(number, problem, file, named)
                number = self._titles + reader.line_num + 1
        except csv.Error as error:
            raise OpkilnError(f"{self.path}:{number}: the quotes do not match ({error})") from None

    def path_of(self, cell: str, column: str) -> Path:
        """Return the path in a cell, which is relative to the CSV file and may use backslashes."""
        if not cell:
            raise OpkilnError(f"the {column}'s cell is empty")
        written = self.path.absolute().parent / cell
        try:
            return written if written.exists() else Path(str(written).replace("\\", "/"))
        except OSError as error:
            raise OpkilnError(f"cannot read {cell[:200]}: {error.strerror}") from error
