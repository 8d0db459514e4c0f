"""Keep a batch's results in a file with one JSON object a line, which is only appended to."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

from opkiln.core.errors import OpkilnError

SCHEMA = 1
NOT_JUDGED = "not-judged"
_START = b'{"schema": '


class Result(NamedTuple):
    """What resuming a batch, and summing it up, need of a line."""

    key: str
    verdict: str
    message: str = ""  # It is kept only for a row that was not judged.
    timeout: float = 0
    is_partial: bool = False  # Some cases were left out.
    speedup: float | None = None

    @staticmethod
    def of(record: dict[str, Any]) -> "Result":
        verdict = str(record["verdict"])
        message = record.get("message", "") if verdict == NOT_JUDGED else ""
        is_partial = verdict == "accepted" and bool(record.get("left_out"))
        timeout, speedup = float(record.get("timeout", 0)), record.get("speedup")
        return Result(record["key"], verdict, message, timeout, is_partial, speedup)


class ResultsFile:
    """The open, locked file. `latest` holds each row's last result at the time of opening."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest: dict[str, Result] = {}
        try:
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise OpkilnError(f"cannot write {path}: {error.strerror}; see --results") from error
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._read()
        except BlockingIOError:
            self._file.close()
            raise OpkilnError(f"another batch is writing {path}") from None
        except BaseException:
            self._file.close()
            raise

    def _read(self) -> None:
        with self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                try:
                    record = json.loads(line) if line.strip() else None
                    if record is not None and record["schema"] != SCHEMA:
                        raise OpkilnError(f"{self.path} is from a newer opkiln; see --results")
                    if record is not None:
                        self.latest[record.get("row", record["key"])] = Result.of(record)
                except (ValueError, TypeError, KeyError, RecursionError):
                    if line.endswith(b"\n") or not _START.startswith(line[: len(_START)]):
                        raise OpkilnError(
                            f"{self.path}:{number}: this is no result of a batch, and the file is "
                            "left as it is; repair it, or give another with --results"
                        ) from None
                    self._file.truncate(file.tell() - len(line))  # A kill cut this line short.
                else:
                    if not line.endswith(b"\n"):
                        self._write(b"\n")

    def add(self, record: dict[str, Any]) -> None:
        self._write(json.dumps({"schema": SCHEMA, **record}).encode() + b"\n")

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            raise OpkilnError(
                f"cannot write {self.path}: {error.strerror}; the same command will resume"
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
