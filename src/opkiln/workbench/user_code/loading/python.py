"""Run a user's Python file, written for a GPU, perhaps where there is none."""

import contextlib
import re
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from opkiln.workbench.user_code.scripts import import_file  # noqa: F401


def causes(error: BaseException | None) -> list[BaseException]:
    """Return the error, followed by the chain of its causes."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__
    return chain


def line_in(path: Path, frames: Iterable[traceback.FrameSummary]) -> int:
    """Return the line of the innermost frame that lies in this file, or 0 if none does."""
    lines = [frame.lineno for frame in frames if frame.filename == str(path.absolute())]
    return (lines[-1] or 0) if lines else 0


def line_of(path: Path, error: BaseException) -> int:
    return line_in(
        path, (f for each in causes(error) for f in traceback.extract_tb(each.__traceback__))
    )


def is_compile_error(error: BaseException) -> bool:
    """Tell whether Triton or PyTorch's builder of extensions refused some source."""
    return any(
        "CompilationError" in (kind.__name__ for kind in type(each).__mro__)
        or str(each).startswith("Error building extension")
        for each in causes(error)
    )


class _CudaIsTheCpu(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        if getattr(function, "__self__", None) is torch.Tensor.is_cuda:
            return True
        if function is torch.Tensor.to:
            args = [_on_cpu(each) for each in args]
        return function(*args, **{name: _on_cpu(each) for name, each in (kwargs or {}).items()})


def _on_cpu(value: Any) -> Any:
    is_device = isinstance(value, (str, torch.device))
    return "cpu" if is_device and str(value).startswith("cuda") else value


@contextlib.contextmanager
def cuda_on_cpu() -> Iterator[None]:
    """Make `device="cuda"`, `.cuda()` and the like mean the CPU, inside this context."""
    names = ("_lazy_init", "synchronize", "empty_cache")
    nothing: dict[str, Any] = dict.fromkeys(names, lambda *_, **__: None)
    with mock.patch.multiple(torch.cuda, device=contextlib.nullcontext, **nothing), _CudaIsTheCpu():
        yield


def language_of(text: str) -> str:
    return "triton" if re.search(r"^\s*@(triton\.)?jit\b", text, re.MULTILINE) else "pytorch"


def count_triton_launches(launches: Counter[str]) -> None:
    """From now on, count each launch of a Triton kernel under the kernel's name."""
    from triton.runtime.jit import KernelInterface

    subscript = KernelInterface.__getitem__

    def counting(kernel: Any, grid: Any) -> Any:
        launches[getattr(kernel.fn, "__name__", "kernel")] += 1
        return subscript(kernel, grid)

    KernelInterface.__getitem__ = counting
