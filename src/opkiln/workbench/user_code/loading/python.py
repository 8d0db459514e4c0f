"""Run a user's Python file, written for a GPU, perhaps where there is none."""

import contextlib
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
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


def interpret_triton(reach: int = 1) -> None:
    """Interpret Triton kernels for the rest of this process.

    An access within `reach` bytes of a buffer is an overrun. One further away is taken to be in
    memory that the user's code allocated.
    """
    from opkiln.backends.triton import enter_interpreter

    enter_interpreter()
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    from opkiln.backends.triton.child import corrections

    corrections.lenient_beyond = reach
    turns = iter(range(sys.maxsize))

    def autotune(configs: Sequence[Any], *_: Any, **__: Any) -> Callable[[Any], Any]:
        """Use each configuration in turn, since none can be timed and any might win on a GPU."""

        def decorate(kernel: Any) -> Any:
            def launch(*arguments: Any, **keywords: Any) -> Any:
                config = configs[next(turns) % len(configs)]
                if config.pre_hook:
                    config.pre_hook(
                        {**dict(zip(kernel.arg_names, arguments, strict=False)), **keywords}
                    )
                return kernel.run(*arguments, **keywords, **config.kwargs)

            tuned = triton.runtime.KernelInterface()
            tuned.run, tuned.fn, tuned.arg_names = launch, kernel, kernel.arg_names
            return tuned

        return decorate

    triton.autotune = autotune
    # The interpreter has no libdevice.
    for module in (libdevice, tl.extra.cuda.libdevice):
        for name in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "erf", "sin", "cos", "abs"):
            setattr(module, name, getattr(tl.math, name))
        module.fast_expf, module.tanh = tl.math.exp, lambda x: 1 - 2 / (tl.exp(2 * x) + 1)


def count_triton_launches() -> list[str]:
    """Return a list to which the name of each Triton kernel is added whenever it is launched."""
    from triton.runtime.jit import KernelInterface

    launched, subscript = [], KernelInterface.__getitem__

    def counting(kernel: Any, grid: Any) -> Any:
        launched.append(getattr(kernel.fn, "__name__", "kernel"))
        return subscript(kernel, grid)

    KernelInterface.__getitem__ = counting
    return launched
