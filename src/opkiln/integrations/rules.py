"""Collect the operators' takeovers, and put their rules to a call. Both front ends come here."""

import functools
import importlib
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx.immutable_collections import immutable_list

from opkiln import ops
from opkiln.backends.cuda.limits import OLDEST_ARCH, has_weak_tensor_cores
from opkiln.core import torch_private
from opkiln.core.errors import OpkilnError
from opkiln.core.tensors import TensorInfo
from opkiln.core.tuning import Hardware
from opkiln.ops.common.takeover import UNMEASURED, Request, Situation, Takeover

TAKEOVERS: list[Takeover] = [
    takeover
    for each in pkgutil.iter_modules(ops.__path__, "opkiln.ops.")
    if each.name != "opkiln.ops.common" and importlib.util.find_spec(f"{each.name}.takeover")
    for takeover in importlib.import_module(f"{each.name}.takeover").TAKEOVERS
]
BY_FUNCTION = {function: each for each in TAKEOVERS for function in each.calls}

_MEASURED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# A tensor's shape, strides and dtype. It is quicker to make and to hash than a TensorInfo.
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


def translated(function: Any, args: Any, kwargs: Mapping[str, Any]) -> Request | None:
    """Return None if the call has arguments that its translation lacks, such as `out=`."""
    translation = BY_FUNCTION[function].calls[function]
    return translation(*args, **kwargs) if _binds(translation, len(args), *kwargs) else None


@functools.cache
def _binds(translation: Callable[..., Request], count: int, *names: str) -> bool:
    try:
        inspect.signature(translation).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def switches(device: str) -> tuple[Any, ...]:
    """Return whether autograd records, and then a Situation's fields from `autocast` on."""
    return (
        torch.is_grad_enabled(),
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
        device == "cuda" and torch_private.matmul_precision("cuda", "matmul") == "tf32",
        torch_private.allows_flash_attention() or torch_private.allows_efficient_attention(),
        torch_private.is_deterministic(),
    )


@functools.lru_cache(2**12, typed=True)
def why_not(
    takeover: Takeover,
    device: torch.device,
    layouts: tuple[Layout | None, ...],
    situation: tuple[Any, ...],
    *options: Any,
) -> str | None:
    """Say why PyTorch should keep a call, or return None. `situation` starts at `needs_grad`."""
    if (multiplies_well := _multiplies_well(device)) is None:
        return UNMEASURED
    infos = [each and TensorInfo(tuple(each[0]), *each[1:]) for each in layouts]
    if infos[0] is None or infos[0].dtype not in _MEASURED_DTYPES:
        return "this dtype has not been measured"
    at = Situation(device.type == "cpu", multiplies_well, *situation)
    try:
        return takeover.why_not(at, *infos, *options)
    except OpkilnError as refusal:  # Nothing has run: the operator's contract refused the call.
        return str(refusal)


@functools.cache
def _multiplies_well(device: torch.device) -> bool | None:
    """Return None for a device that we have no kernels for.

    With AVX-512 or 16-bit instructions, PyTorch's products are not known to be slower than ours.
    """
    if device.type == "cpu":
        return torch.backends.cpu.get_cpu_capability() == "AVX2" and not (
            torch.backends.mkldnn.is_available() and torch_private.has_bfloat16_units()
        )
    if device.type != "cuda" or torch.version.hip:
        return None
    facts = torch.cuda.get_device_properties(device)
    target = Hardware("cuda", 10 * facts.major + facts.minor, name=facts.name)
    if target.arch < OLDEST_ARCH:
        return None
    return target.arch == 90 and not has_weak_tensor_cores(target)


def frozen(option: Any) -> Any:
    """Return an option in a form that can be hashed, or NotImplemented if it is no constant."""
    if option is None or type(option) in (bool, int, float, str, torch.dtype):
        return option
    if type(option) in (tuple, list, torch.Size, immutable_list) and NotImplemented not in (
        items := tuple(map(frozen, option))
    ):
        return items
    return NotImplemented
