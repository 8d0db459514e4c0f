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

from opkiln.core.errors import OpkilnError

MOST_OUTPUT = 16 << 20
_PAGE = os.sysconf("SC_PAGE_SIZE")
_GRACE_SECONDS = 1.0  # A program that is told to stop has this long to say where it was.
_LOOK_EVERY_SECONDS = 0.05


@dataclass(frozen=True)
class Ending:
    """How a child process ended, and what it printed."""

    status: int  # If a signal ended the child, this is minus the signal's number.
    limit: str | None  # This is "time", "memory" or "output" if that limit ended the child.
    stdout: str
    stderr: str


class Stopped(OpkilnError):
    """The child ended, or was ended, without an answer."""

    def __init__(self, ending: Ending, seconds: float) -> None:
        self.ending = ending
        if ending.limit:
            reason = limit_in_words(ending.limit, seconds)
        elif ending.status < 0:
            reason = f"it crashed: {signal.strsignal(-ending.status)}"
        else:
            reason = f"it ended its process, with status {ending.status}"
        super().__init__(reason)


def limit_in_words(limit: str, seconds: float) -> str:
    return {
        "time": f"it ran past the time limit of {seconds:g} s (see --timeout)",
        "memory": "it used over half of the machine's memory",
        "output": f"it printed more than {MOST_OUTPUT >> 20} MiB",
    }[limit]


def most_memory() -> int:
    """Return how many bytes a child may use, which is half of the machine's memory."""
    return os.sysconf("SC_PHYS_PAGES") * _PAGE // 2


def run_child(
    command: Sequence[str | Path], environment: Mapping[str, str], seconds: float, echo: bool
) -> Ending:
    """Run a program to its end or to a limit. With `echo`, pass its output on as it comes."""
    pipe, env = subprocess.PIPE, {**os.environ, **environment}
    with subprocess.Popen(
        command, stdout=pipe, stderr=pipe, env=env, start_new_session=True
    ) as child:
        assert child.stdout and child.stderr
        supervisor = Supervisor(
            child.pid, child.poll, child.stdout.fileno(), child.stderr.fileno(), echo
        )
        try:
            with contextlib.suppress(OSError, ValueError, OverflowError):
                resource.prlimit(child.pid, resource.RLIMIT_CORE, (0, 0))
                # If this process is killed, the child still does not run for ever.
                cpu_seconds = math.ceil(seconds + 5) * (os.cpu_count() or 1)
                resource.prlimit(child.pid, resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
            supervisor.wait(seconds)
        finally:
            supervisor.signal(signal.SIGKILL)
    return supervisor.ending(child.returncode)


class Supervisor:
    """Collects a child's output, and holds the child to the limits of time, memory and output."""

    def __init__(
        self, pid: int, poll: Callable[[], int | None], stdout: int, stderr: int, echo: bool = False
    ) -> None:
        self._pid, self._poll, self._echo = pid, poll, echo
        self._outputs = bytearray(), bytearray()
        self._open = {stdout: 0, stderr: 1}
        self._limit: str | None = None
        self._queued = 0.0

    def now(self) -> float:
        """Read a clock that stands still while the child waits for a core, so load is no cost."""
        with contextlib.suppress(OSError, IndexError):
            self._queued = int(Path(f"/proc/{self._pid}/schedstat").read_text().split()[1]) / 1e9
        return time.monotonic() - self._queued

    def wait(self, seconds: float, channel: int | None = None) -> bool:
        """Return True once `channel` can be read, or False once the child ends or hits a limit."""
        deadline = self.now() + seconds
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
            if self.now() > deadline:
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
    """Wait up to `seconds` for descriptors that have data or are closed, and return them."""
    with selectors.PollSelector() as selector:
        for descriptor in descriptors:
            selector.register(descriptor, selectors.EVENT_READ)
        return [key.fd for key, _ in selector.select(seconds)]


def _resident_bytes(pid: int) -> int:
    """Return a process's resident memory.

    Its address space would be no measure, since CUDA and the simulator each reserve terabytes.
    """
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * _PAGE
    except (OSError, IndexError):
        return 0
