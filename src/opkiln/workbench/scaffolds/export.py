"""`opkiln export` writes a PyTorch extension around a CUDA file, which needs no opkiln."""

import keyword
import re
from typing import Any

import jinja2
import torch

from opkiln.core.errors import OpkilnError
from opkiln.sim.staging import Program, flattened
from opkiln.workbench.scaffolds.new import TEMPLATES
from opkiln.workbench.user_code.loading.functions import callable_in
from opkiln.workbench.user_code.loading.signatures import FunctionDefinition, Parameter

_SCALAR_TYPES = {
    torch.float32: "kFloat",
    torch.float64: "kDouble",
    torch.float16: "kHalf",
    torch.bfloat16: "kBFloat16",
    torch.bool: "kBool",
}
_NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32)
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES / "export"),
    keep_trailing_newline=True,
    trim_blocks=True,
    lstrip_blocks=True,
)


def files_of(program: Program) -> tuple[str, dict[str, str]]:
    """Return the extension's module name, and the text of each file by its path."""
    if program.is_bang:
        raise OpkilnError(f"export writes a CUDA extension, and {program.path} is BANG C")
    functions, refused = callable_in(program)
    if not functions:
        why = "".join(f"; {name}: {reason}" for name, reason in refused.items())
        raise OpkilnError(f"{program.path} has no host function or kernel to export{why}")
    name = re.sub("[^a-z0-9]+", "_", program.path.stem.lower()).strip("_")
    name = (
        name
        if name.isidentifier() and not keyword.iskeyword(name)
        else f"kernels_{name}".rstrip("_")
    )
    source = re.sub(
        r'(?m)^\s*#\s*include\s*"solve\.h"', "", flattened(program, program.path, False)
    )
    context = {
        "name": name,
        "source": source.strip(),
        "functions": list(map(_described, functions)),
    }
    return name, {
        template.removesuffix(".jinja"): _ENVIRONMENT.get_template(template).render(context)
        for template in _ENVIRONMENT.list_templates()
    }


def _described(function: FunctionDefinition) -> dict[str, Any]:
    parameters = [_parameter(at, each) for at, each in enumerate(function.parameters)]
    is_kernel = function.kind == "kernel"
    launch = [("int64_t", f"{size}_{axis}") for size in ("grid", "block") for axis in "xyz"]
    launch = [*launch, ("int64_t", "shared_bytes")] if is_kernel else []
    result = function.result and ("double" if function.result.is_floating_point else "int64_t")

    def listed(kind: str) -> str:
        pairs = [*launch, *((each[kind], each["name"]) for each in parameters)]
        return ", ".join(f"{spelled} {name}" for spelled, name in pairs)

    return {
        "name": function.name,
        "scope": function.scope,
        "is_kernel": is_kernel,
        "result": result or "void",
        "parameters": parameters,
        "tensors": [each for each in parameters if each["bound"] == "torch::Tensor"],
        "plain": listed("plain"),
        "bound": listed("bound"),
        "passed": ", ".join([name for _, name in launch] + [each["passed"] for each in parameters]),
    }


def _parameter(at: int, parameter: Parameter) -> dict[str, Any]:
    name, dtype = f"{parameter.name or f'argument{at}'}_", parameter.dtype
    number = "double" if dtype and dtype.is_floating_point else "int64_t"
    has_limits = not parameter.pointer and dtype in _NARROW_INTEGERS
    return {
        "name": name,
        "shown": parameter.name or f"argument {at}",
        "cast": parameter.cast,
        "plain": "void*" if parameter.pointer else number,
        "bound": "torch::Tensor" if parameter.pointer else number,
        "passed": f"{name}.data_ptr()" if parameter.pointer else name,
        "scalar_type": dtype and _SCALAR_TYPES.get(dtype),
        "itemsize": dtype and dtype.itemsize,
        "limits": torch.iinfo(dtype) if dtype and has_limits else None,
    }
