"""A worker: answers pickled requests on stdin until it closes. See workers.py."""

import importlib
import os
import pickle
import signal
import sys
import types
from pathlib import Path


def _hollow_out_the_package() -> None:
    """Let kernels import each other without running any `__init__.py`, which would load PyTorch."""
    root = Path(__file__).parents[3]
    for file in root.rglob("__init__.py"):
        package = types.ModuleType(".".join(file.parent.relative_to(root.parent).parts))
        package.__path__ = [str(file.parent)]
        sys.modules[package.__name__] = package


def _explained(error: BaseException | None) -> str:
    from opkiln.core.errors import OutOfBoundsError  # The package has been hollowed out by now.

    messages = []
    while error is not None:
        plain = type(error) in (RuntimeError, OutOfBoundsError)
        messages.append(str(error) if plain else f"{type(error).__name__}: {error}")
        error = error.__cause__
    return "\n".join(messages)


def main(job: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a kernel prints must not be taken for an answer
    _hollow_out_the_package()
    serve = importlib.import_module(f"opkiln.backends.triton.child.{job}").serve
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr,attr-defined]
        request = pickle.load(sys.stdin.buffer)
        try:
            answer = True, serve(*request)
        except Exception as error:
            answer = False, _explained(error)
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    main(sys.argv[1])
