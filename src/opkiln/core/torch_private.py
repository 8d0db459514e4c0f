"""Every private name of PyTorch's that opkiln uses. No other module may spell one.

Each is looked up on first use, so a release that drops one breaks only what needs it.
"""

import functools
import importlib
import sys
from typing import Any

import torch

from opkiln.core.errors import OpkilnError

# Our name for each, and where it lives, as "module:attribute".
NAMES = {
    # Schemas and the dispatcher.
    "parse_schema": "torch:_C.parse_schema",
    "has_kernel_for": "torch:_C._dispatch_has_kernel_for_dispatch_key",
    "operator_names": "torch:_C._dispatch_get_all_op_names",
    "dispatch_keys": "torch:_C._dispatch_keys",
    "parse_dispatch_key": "torch:_C._dispatch_key_parse",
    "DispatchKeySet": "torch:_C.DispatchKeySet",
    "below_autograd": "torch:_C._AutoDispatchBelowAutograd",
    "disabled_torch_function": "torch:_C._disabled_torch_function_impl",
    # What may be watching a call.
    "is_torch_function_mode_enabled": "torch:_C._is_torch_function_mode_enabled",
    "torch_function_modes": "torch:_C._len_torch_function_stack",
    "current_function_mode": "torch.overrides:_get_current_function_mode",
    "pop_function_mode": "torch:_C._pop_torch_function_stack",
    "push_function_mode": "torch:_C._push_on_torch_function_stack",
    "dispatch_modes": "torch:_C._len_torch_dispatch_stack",
    "is_jit_tracing": "torch:_C._is_tracing",
    "are_transforms_active": "torch:_C._are_functorch_transforms_active",
    "is_any_autocast_enabled": "torch:_C._is_any_autocast_enabled",
    "RecordFunction": "torch:_C._profiler._RecordFunctionFast",
    # Autograd.
    "SingleLevelFunction": "torch.autograd.function:_SingleLevelFunction",
    "single_level_functions": "torch._functorch.utils:enable_single_level_autograd_function",
    "is_view": "torch:Tensor._is_view",
    "is_graph_retained": "torch:_C._autograd._get_current_graph_task_keep_graph",
    "increment_versions": "torch:_C._increment_version",
    "saved_tensors_hooks": "torch:_C._autograd._top_saved_tensors_default_hooks",
    # What torch.compile's own wrappers use, which is cheaper than the public ways.
    "TensorGuards": "torch:_C._dynamo.guards.TensorGuards",
    "empty_strided_cpu": "torch:_C._dynamo.guards._empty_strided_cpu",
    "empty_strided_cuda": "torch:_C._dynamo.guards._empty_strided_cuda",
    # Modules and tensors, as `accelerate` finds them.
    "has_global_hooks": "torch.nn.modules.module:_has_any_global_hook",
    "call_with_hooks": "torch:nn.Module._call_impl",
    "version": "torch:Tensor._version.__get__",
    "base": "torch:Tensor._base.__get__",
    "tensor_hooks": "torch:Tensor._backward_hooks.__get__",
    "is_alias_of": "torch:_C._is_alias_of",
    "matmul_precision": "torch:_C._get_fp32_precision_getter",
    "allows_flash_attention": "torch:_C._get_flash_sdp_enabled",
    "allows_efficient_attention": "torch:_C._get_mem_efficient_sdp_enabled",
    "is_deterministic": "torch:_C._get_deterministic_algorithms",
    "InductorBackend": "torch:_TorchCompileInductorWrapper",
    "FakeTensor": "torch._subclasses:FakeTensor",
    # Nested arguments.
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    # Recording a model's step, and setting up its cache.
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "DeviceContext": "torch.utils._device:DeviceContext",
    "hooks_after_every_forward": "torch.nn.modules.module:_global_forward_hooks",
    "hooks_before_every_forward": "torch.nn.modules.module:_global_forward_pre_hooks",
    "zero_each": "torch:_foreach_zero_",
    "copy_each": "torch:_foreach_copy_",
    # Devices and libraries.
    "cuda_device": "torch:_C._cuda_getDevice",
    "cuda_stream": "torch:_C._cuda_getCurrentRawStream",
    "cuda_synchronize": "torch:_C._cuda_synchronize",
    "cuda_leave_pool": "torch:_C._cuda_endAllocateToPool",
    "cuda_release_pool": "torch:_C._cuda_releasePool",
    "cuda_sleep": "torch.cuda:_sleep",
    "cuda_exchange_device": "torch.cuda:_exchange_device",
    "cuda_maybe_exchange_device": "torch.cuda:_maybe_exchange_device",
    "generator_address": "torch:Generator._cdata",
    "build_extension": "torch.utils.cpp_extension:_jit_compile",
    "extension_file": "torch:_C.__file__",
    "has_bfloat16_units": "torch:ops.mkldnn._is_mkldnn_bf16_supported",
    "aot_config": "torch._functorch:config",
}
# Attributes of a torch.nn.Module. A call goes to CALL_IMPL if that is set, and a pickle omits it.
CALL_IMPL, REPLICATE = "_compiled_call_impl", "_replicate_for_data_parallel"
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
# Variables of modules, which change and so must be read each time.
VARIABLES = {
    "forward_ad_level": "torch.autograd.forward_ad:_current_level",
    "cuda_is_initialized": "torch.cuda:_initialized",
    "is_profiling": "torch.autograd.profiler:_is_profiler_enabled",
}


def has_hooks(m: Any) -> bool:
    return bool(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
    )


def forward_hooks(m: Any) -> tuple[Any, ...]:
    return (*m._forward_hooks.values(), *m._forward_pre_hooks.values())


def __getattr__(name: str) -> Any:
    if name in VARIABLES:
        variables, key = variable(name)
        return variables[key]
    if name not in NAMES:
        raise AttributeError(name)
    globals()[name] = _find(NAMES[name])
    return globals()[name]


@functools.cache
def variable(name: str) -> tuple[dict[str, Any], str]:
    """Return the dictionary that holds one of VARIABLES, and its key there."""
    _find(VARIABLES[name])
    module, key = VARIABLES[name].split(":")
    return vars(importlib.import_module(module)), sys.intern(key)


def replace(name: str, value: Any) -> None:
    """Give one of the names another value, for PyTorch and for us."""
    module, path = (NAMES | VARIABLES)[name].split(":")
    *owners, last = path.split(".")
    setattr(functools.reduce(getattr, owners, importlib.import_module(module)), last, value)
    globals().pop(name, None)


def _find(place: str) -> Any:
    module, path = place.split(":")
    try:
        __import__(module, fromlist=[path.partition(".")[0]])
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (AttributeError, ImportError) as error:
        raise OpkilnError(
            f"opkiln needs {module}.{path}, which PyTorch {torch.__version__} does not have; "
            "upgrade opkiln, or install an earlier PyTorch"
        ) from error
