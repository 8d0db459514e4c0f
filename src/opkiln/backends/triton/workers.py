"""Long-lived child processes that compile or interpret Triton kernels.

The interpreter must be chosen before Triton is imported, and it patches the language for good. So
it cannot share a process with real kernels. The compiler gets a child too: a crash of it is then
an error, and the user's own Triton settings and cache stay as they are.
"""

import atexit
import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from opkiln.core.errors import OpkilnError

HOW_TO_GET_TRITON = "install a CUDA build of PyTorch, or opkiln's `cuda` extra"
_OLDEST = (3, 6)
_LOG_BYTES = 4000
# Many variables change the code that Triton makes, and each release adds some. The cache's key
# would not show them, so a child inherits only what it needs in order to start.
_INHERITED = re.compile(r"PATH|HOME|USER|LANG|TMPDIR|(LC_|LD_|XDG_|OPKILN_|PYTHON)\w*")
_TOOL = re.compile(r"TRITON_\w+_PATH")


class WorkerFailed(OpkilnError):
    """The request raised, or the child died. The message says how."""


@functools.cache
def triton_version() -> str:
    """Raises if Triton is missing or too old. It is not imported."""
    if importlib.util.find_spec("triton") is None:
        raise OpkilnError(f"backend 'triton' needs Triton, which is missing; {HOW_TO_GET_TRITON}")
    try:
        version = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:  # PyTorch's nightly builds rename it
        version = importlib.metadata.version(
            importlib.metadata.packages_distributions()["triton"][0]
        )
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        raise OpkilnError(f"backend 'triton' needs Triton 3.6 or later, and this is {version}")
    return version


class _Worker:
    def __init__(self, job: str) -> None:
        env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        env |= tool_settings()
        env["PYTHONPATH"] = os.pathsep.join(filter(None, map(str, sys.path)))
        env["TRITON_INTERPRET"] = str(int(job == "interpret"))
        env["OPENBLAS_NUM_THREADS"] = "1"
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        self.child = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).parent / "child" / "main.py", job],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=env,
        )

    def ask(self, request: tuple[Any, ...]) -> tuple[bool, Any]:
        assert self.child.stdin and self.child.stdout
        try:
            pickle.dump(request, self.child.stdin, pickle.HIGHEST_PROTOCOL)
            self.child.stdin.flush()
            return pickle.load(self.child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self.child.wait()
            self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - _LOG_BYTES))
            last_words = self.log.read().decode(errors="replace")
            raise WorkerFailed(f"its process ended with status {status}\n{last_words}") from None

    def close(self) -> None:
        self.child.kill()
        with contextlib.suppress(BrokenPipeError), self.log, self.child:
            pass


def tool_settings() -> dict[str, str]:
    """Return the variables that tell Triton where its tools are, such as TRITON_PTXAS_PATH."""
    return {name: os.environ[name] for name in sorted(os.environ) if _TOOL.fullmatch(name)}


# Each thread that is waiting has a worker to itself. A forked child starts its own.
_idle: dict[tuple[int, str], list[_Worker]] = {}


def ask(job: str, *request: Any) -> Any:
    """`job` is "compile" or "interpret"."""
    idle = _idle.setdefault((os.getpid(), job), [])
    try:
        worker = idle.pop()
    except IndexError:
        worker = _Worker(job)
    try:
        succeeded, answer = worker.ask(request)
    except BaseException:  # after an interruption, its answer would go to the next request
        worker.close()
        raise
    idle.append(worker)
    if not succeeded:
        raise WorkerFailed(answer)
    return answer


@atexit.register
def _close_all() -> None:
    for job in ("compile", "interpret"):
        for worker in _idle.pop((os.getpid(), job), []):
            worker.close()
