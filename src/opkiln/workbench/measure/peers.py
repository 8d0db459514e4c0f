"""Find the other implementations of an operator, which are timed beside ours."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch

from opkiln.core import torch_private
from opkiln.core.contract import Operator
from opkiln.workbench.support.machine import LIBRARIES

_OF_PYTORCH = {"torch.fft": "torch.fft", "torch.nn.attention.flex_attention": "FlexAttention"}


def pytorch_peers(op: Operator, compiled: bool) -> dict[str, Callable[..., Any]]:
    """Return the operator in eager PyTorch and then, if asked for, under torch.compile."""
    assert op.reference is not None
    found = {"PyTorch": op.reference}
    if compiled:
        found["torch.compile"] = _compiled(op.reference)
    return found


def library_peers(op: Operator, device: torch.device) -> dict[str, Callable[..., Any]]:
    """Return PyTorch's other ways, and the versions of installed libraries that use the device."""
    found: dict[str, Callable[..., Any]] = {}
    for module, adapter in op.peers.items():
        package = module.partition(".")[0]
        if module in _OF_PYTORCH:
            found[_OF_PYTORCH[module]] = functools.partial(_through, module, adapter)
        elif device.type == "cuda" and importlib.util.find_spec(package):
            found[LIBRARIES[package]] = functools.partial(_through, module, adapter)
    return found


def _compiled(reference: Callable[..., Any]) -> Callable[..., Any]:
    torch_private.aot_config.donated_buffer = False
    torch.compiler.reset()  # Each workload must be compiled for its own shapes.
    return torch.compile(lambda *arguments: reference(*arguments), dynamic=False, fullgraph=True)


def _through(module: str, adapter: Callable[..., Any], *arguments: Any) -> Any:
    return adapter(_imported(module), *arguments)


@functools.cache
def _imported(module: str) -> Any:
    with contextlib.redirect_stdout(sys.stderr):  # stdout may be carrying JSON.
        return importlib.import_module(module)
