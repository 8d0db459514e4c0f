"""Call functions in a child process that may crash, hang or flood its output.

The child is forked from a server that has imported PyTorch and touched no device, so it starts at
once and shares nothing with its caller. This is not a security sandbox.
"""

import contextlib
import multiprocessing
import os
import pickle
import resource
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import forkserver
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar

from opkiln.backends import use_threads_again
from opkiln.core.errors import OpkilnError
from opkiln.workbench.process.supervisor import Ending, Stopped, Supervisor

T = TypeVar("T")
_SECONDS_TO_START, _SECONDS_TO_BUILD = 300, 900
_CONTEXT = multiprocessing.get_context("forkserver")
_BUILDING, _BUILT = b"building", b"built"
_to_parent: list[Connection] = []  # This is empty outside a child.


def start_server() -> None:
    """Start the fork server without waiting, so that it imports PyTorch while we do other work."""
    _CONTEXT.set_forkserver_preload(["torch", "opkiln"])
    previous = os.environ.get("PYTHONSAFEPATH", "")
    os.environ["PYTHONSAFEPATH"] = "1"  # A user's numpy.py in this folder must not be imported.
    try:
        forkserver.ensure_running()
    finally:
        os.environ["PYTHONSAFEPATH"] = previous


@contextlib.contextmanager
def without_the_script() -> Iterator[None]:
    """Keep workers that start here from running the caller's script again, as they would."""
    script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


@contextlib.contextmanager
def off_the_clock() -> Iterator[None]:
    """Stop a child's time limit for the length of a slow build. Outside a child, do nothing."""
    channels, _to_parent[:] = list(_to_parent), []  # A build inside this one finds it stopped.
    for channel in channels:
        channel.send_bytes(_BUILDING)
    try:
        yield
    finally:
        for channel in channels:
            channel.send_bytes(_BUILT)
            _to_parent.append(channel)


class Worker:
    """A child process in which functions are called, one at a time."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        start_server()
        pipes = Pipe(), Pipe(duplex=False), Pipe(duplex=False)
        self._pipes, theirs = zip(*pipes, strict=True)
        self._channel, stdout, stderr = self._pipes
        everything = {**os.environ, **(environment or {})}
        self._child = child = _CONTEXT.Process(target=_serve, args=(*theirs, everything))
        child.start()
        for pipe in theirs:
            pipe.close()
        assert child.pid
        self._supervisor = Supervisor(
            child.pid, lambda: child.exitcode, stdout.fileno(), stderr.fileno()
        )
        self.is_alive, self.now = True, self._supervisor.now
        self._answer(_SECONDS_TO_START)

    def ask(self, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function in the child, and return its result or raise its `OpkilnError`.

        The function is pickled, so it must be importable by name. This raises `Stopped` if the
        child dies or passes a limit.
        """
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            self._channel.send_bytes(pickle.dumps((function, arguments)))
        return self._answer(seconds)

    def _answer(self, seconds: float) -> Any:
        end = self.now() + seconds
        while (message := self._message(end - self.now())) == _BUILDING:
            left = end - self.now()
            if self._message(_SECONDS_TO_BUILD) != _BUILT:
                message, seconds = b"", _SECONDS_TO_BUILD
                break
            end = self.now() + left
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            succeeded, value = pickle.loads(message)
            if not succeeded:
                raise value
            return value
        self.close()
        raise Stopped(self.printed(), seconds)

    def _message(self, seconds: float) -> bytes:
        """Return the child's next message, or no bytes if it has ended or passed a limit."""
        if self._supervisor.wait(seconds, self._channel.fileno()):
            with contextlib.suppress(EOFError, OSError):
                return self._channel.recv_bytes()
            self._supervisor.wait(1)
        return b""

    def printed(self) -> Ending:
        return self._supervisor.ending(self._child.exitcode or 0)

    def close(self) -> None:
        if self.is_alive:
            self.is_alive = False
            self._supervisor.signal(signal.SIGKILL)
            self._child.kill()
            self._child.join()
            for pipe in self._pipes:
                pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve(
    channel: Connection, stdout: Connection, stderr: Connection, environment: Mapping[str, str]
) -> None:
    os.setsid()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.stdout, sys.stderr = (
        os.fdopen(os.dup2(pipe.fileno(), number), "w", 1, "utf-8", "replace", closefd=False)
        for pipe, number in ((stdout, 1), (stderr, 2))
    )
    os.environ.clear()
    os.environ.update(environment)
    use_threads_again()
    # Otherwise each lock that a library makes has a name, and is reported as leaked at the end.
    multiprocessing.set_start_method("fork", force=True)
    _to_parent[:] = [channel]

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    answer: tuple[bool, Any] = True, True
    while True:
        channel.send_bytes(pickle.dumps(answer, protocol=5))  # It copies arrays less often.
        try:
            function, arguments = pickle.loads(channel.recv_bytes())
        except EOFError:
            return
        try:
            answer = True, function(*arguments)
        except OpkilnError as error:
            answer = False, error
        except Exception:
            answer = False, OpkilnError(traceback.format_exc())
