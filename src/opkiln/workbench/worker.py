"""Call functions in a child process that may crash, hang or flood its output.

It lives from call to call, so that PyTorch is imported once. This is not a security sandbox.
"""

import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar

from opkiln.core.errors import OpkilnError
from opkiln.workbench.child import MOST_OUTPUT, Ending, Watch

T = TypeVar("T")
_SECONDS_TO_START = 300


class Stopped(OpkilnError):
    """The child ended, or was ended, without an answer."""

    def __init__(self, ending: Ending, seconds: float) -> None:
        self.ending = ending
        if ending.limit:
            reason = {
                "time": f"it ran past the time limit of {seconds:g} s (see --timeout)",
                "memory": "it used over half of the machine's memory",
                "output": f"it printed more than {MOST_OUTPUT >> 20} MiB",
            }[ending.limit]
        elif ending.status < 0:
            reason = f"it crashed: {signal.strsignal(-ending.status)}"
        else:
            reason = f"it ended its process, with status {ending.status}"
        super().__init__(reason)


class Worker:
    """It starts at once, and imports while the caller does something else."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._channel, theirs = Pipe()
        path = os.pathsep.join(filter(None, map(str, sys.path)))
        with theirs:
            self._child = child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": path, **(environment or {})},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        assert child.stdout and child.stderr
        self._watch = Watch(child.pid, child.poll, child.stdout.fileno(), child.stderr.fileno())
        self._is_ready = False
        self.is_alive = True

    def ask(self, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        """`function` travels by name. An `OpkilnError` that it raises is raised here."""
        if not self._is_ready:
            self._is_ready = self._answer(_SECONDS_TO_START)
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            self._channel.send_bytes(pickle.dumps((function, arguments)))
        return self._answer(seconds)

    def _answer(self, seconds: float) -> Any:
        if self._watch.wait(seconds, self._channel.fileno()):
            with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
                succeeded, value = pickle.loads(self._channel.recv_bytes())
                if not succeeded:
                    raise value
                return value
            self._watch.wait(1)
        self.close()
        raise Stopped(self.printed(), seconds)

    def printed(self) -> Ending:
        return self._watch.ending(self._child.returncode or 0)

    def close(self) -> None:
        if self.is_alive:
            self.is_alive = False
            self._watch.signal(signal.SIGKILL)
            with self._channel, self._child:
                pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve(channel: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent = os.getppid()

    def end_with_parent() -> None:
        while os.getppid() == parent:
            threading.Event().wait(1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True, name="opkiln-watch").start()
    answer: tuple[bool, Any] = True, True
    while True:
        channel.send_bytes(pickle.dumps(answer))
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


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
