"""Tell how far a simulated program has come, from the page that native/progress.h keeps up."""

import contextlib
import struct
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

SECONDS_BETWEEN_LINES = 10.0
_PAGE = struct.Struct("=3Q104s")


@contextlib.contextmanager
def showing_progress(page: Path) -> Iterator[None]:
    """Make the file that the program will write to, and print a line from it now and then."""
    page.write_bytes(bytes(_PAGE.size))
    started, is_over = time.monotonic(), threading.Event()

    def show() -> None:
        while not is_over.wait(SECONDS_BETWEEN_LINES):
            launches, dealt, total, name = _PAGE.unpack(page.read_bytes())
            kernel = name.partition(b"\0")[0].decode(errors="replace")
            state = (
                f"launch {launches}, {kernel}, is at {dealt / total:.0%}"
                if dealt < total
                else f"{launches} launches so far"
            )
            print(f"opkiln: after {time.monotonic() - started:.0f} s, {state}", file=sys.stderr)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
