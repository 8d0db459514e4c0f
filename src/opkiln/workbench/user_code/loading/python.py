"""Run a user's Python file, written for a GPU, perhaps where there is none."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode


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
