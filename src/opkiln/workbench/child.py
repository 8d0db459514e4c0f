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
from collections.abc import Mapping, Sequence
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
        try:
            with contextlib.suppress(OSError, ValueError, OverflowError):
                resource.prlimit(child.pid, resource.RLIMIT_CORE, (0, 0))
                # If this process is killed, the child still does not run for ever.
                cpu_seconds = math.ceil(seconds + 5) * (os.cpu_count() or 1)
                resource.prlimit(child.pid, resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
            limit, outputs = _watch(child, time.monotonic() + seconds, echo)
        finally:
            _signal_group(child, signal.SIGKILL)
    stdout, stderr = (output.decode(errors="replace") for output in outputs)
    return Ending(child.returncode, limit, stdout, stderr)


def _watch(
    child: "subprocess.Popen[bytes]", deadline: float, echo: bool
) -> tuple[str | None, list[bytearray]]:
    assert child.stdout and child.stderr
    outputs, limit = [bytearray(), bytearray()], None
    with selectors.DefaultSelector() as pipes:
        pipes.register(child.stdout, selectors.EVENT_READ, (outputs[0], sys.stdout))
        pipes.register(child.stderr, selectors.EVENT_READ, (outputs[1], sys.stderr))
        while True:
            ended = child.poll() is not None
            ready = pipes.select(0 if ended or not pipes.get_map() else _LOOK_EVERY_SECONDS)
            for key, _ in ready:
                kept, ours = key.data
                if not (data := os.read(key.fd, 1 << 16)):
                    pipes.unregister(key.fileobj)
                kept += data
                if echo:
                    ours.buffer.write(data)
                    ours.buffer.flush()
            if ended and not ready:
                return limit, outputs
            if not pipes.get_map():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_LOOK_EVERY_SECONDS)
            if sum(map(len, outputs)) > MOST_OUTPUT:
                return "output", outputs
            if _resident_bytes(child.pid) > most_memory():
                return "memory", outputs
            if time.monotonic() > deadline:
                if limit:
                    return limit, outputs
                limit, deadline = "time", deadline + _GRACE_SECONDS
                _signal_group(child, signal.SIGTERM)


def _resident_bytes(pid: int) -> int:
    """Address space is no measure: both CUDA and the simulator reserve terabytes of it."""
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * _PAGE
    except (OSError, IndexError):
        return 0


def _signal_group(child: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, number)
