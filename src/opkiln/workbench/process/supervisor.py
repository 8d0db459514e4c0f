"""Run a user's program in a child process, within limits. This is not a security sandbox."""

import contextlib
import math
import os
import resource
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

MOST_OUTPUT = 16 << 20
_PAGE = os.sysconf("SC_PAGE_SIZE")
_GRACE_SECONDS = 1.0  # for a program that is told to stop to say where it was
_LOOK_EVERY_SECONDS = 0.05


@dataclass(frozen=True)
class Ending:
    status: int  # minus the signal's number, if one ended it
    limit: str | None  # "time", "memory" or "output", if that ended it
    stdout: str
    stderr: str


def most_memory() -> int:
    """Half of the machine's."""
    return os.sysconf("SC_PHYS_PAGES") * _PAGE // 2


def run_child(
    command: Sequence[str | Path], environment: Mapping[str, str], seconds: float, echo: bool
) -> Ending:
    """With `echo`, the program's output also goes to ours as it comes."""
    pipe, env = subprocess.PIPE, {**os.environ, **environment}
    with subprocess.Popen(
        command, stdout=pipe, stderr=pipe, env=env, start_new_session=True
    ) as child:
        assert child.stdout and child.stderr
        watch = Watch(child.pid, child.poll, child.stdout.fileno(), child.stderr.fileno(), echo)
        try:
            with contextlib.suppress(OSError, ValueError, OverflowError):
                resource.prlimit(child.pid, resource.RLIMIT_CORE, (0, 0))
                # If this process is killed, the child still does not run for ever.
                cpu_seconds = math.ceil(seconds + 5) * (os.cpu_count() or 1)
                resource.prlimit(child.pid, resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
            watch.wait(seconds)
        finally:
            watch.signal(signal.SIGKILL)
    return watch.ending(child.returncode)


class Watch:
    """Keeps what the leader of a process group prints, and holds it to the limits."""

    def __init__(
        self, pid: int, poll: Callable[[], int | None], stdout: int, stderr: int, echo: bool = False
    ) -> None:
        self._pid, self._poll, self._echo = pid, poll, echo
        self._outputs = bytearray(), bytearray()
        self._open = {stdout: 0, stderr: 1}
        self._limit: str | None = None

    def wait(self, seconds: float, channel: int | None = None) -> bool:
        """True once `channel` can be read. False once the process ends or passes a limit."""
        deadline = time.monotonic() + seconds
        while True:
            ended = self._poll() is not None
            listened = [] if channel is None or self._limit else [channel]
            pause = _LOOK_EVERY_SECONDS if self._open else _LOOK_EVERY_SECONDS / 10
            ready = readable([*self._open, *listened], 0 if ended else pause)
            for pipe in self._open.keys() & ready:
                self._keep(pipe)
            if sum(map(len, self._outputs)) > MOST_OUTPUT:
                self._limit = "output"
                return False
            if channel in ready or (ended and not ready):
                return channel in ready
            if _resident_bytes(self._pid) > most_memory():
                self._limit = "memory"
                return False
            if time.monotonic() > deadline:
                if self._limit:
                    return False
                self._limit, deadline = "time", deadline + _GRACE_SECONDS
                self.signal(signal.SIGTERM)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, number)

    def ending(self, status: int) -> Ending:
        stdout, stderr = (output.decode(errors="replace") for output in self._outputs)
        return Ending(status, self._limit, stdout, stderr)

    def _keep(self, pipe: int) -> None:
        data, which = os.read(pipe, 1 << 16), self._open[pipe]
        if not data:
            del self._open[pipe]
        self._outputs[which].extend(data)
        if self._echo:
            ours = (sys.stdout, sys.stderr)[which].buffer
            ours.write(data)
            ours.flush()


def readable(descriptors: Sequence[int], seconds: float) -> list[int]:
    """Those that hold data or have been closed, after waiting at most this long for one."""
    with selectors.PollSelector() as selector:
        for descriptor in descriptors:
            selector.register(descriptor, selectors.EVENT_READ)
        return [key.fd for key, _ in selector.select(seconds)]


def _resident_bytes(pid: int) -> int:
    """Address space is no measure: both CUDA and the simulator reserve terabytes of it."""
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * _PAGE
    except (OSError, IndexError):
        return 0
