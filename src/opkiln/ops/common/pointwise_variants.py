"""The variants of a pointwise operator, on every backend."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from opkiln.backends.bang import pointwise as bang_pointwise
from opkiln.backends.cpu import pointwise as cpu
from opkiln.backends.cuda import pointwise as cuda
from opkiln.backends.pointwise import Loop, operands
from opkiln.backends.triton import pointwise as triton_pointwise
from opkiln.backends.triton.steps import Function
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Launch, Work, instance, struct
from opkiln.core.registry import Variant


def variant(
    name: str, launch: Callable[..., Launch], describe: Callable[[Call], Loop], **rest: Any
) -> Variant:
    """Make a variant of one launch. The names in a `space` are keywords of `launch`."""

    def plan(call: Call) -> Work:
        tuned = {name: call.tuned[name] for name in rest.get("space", ()) if name in call.tuned}
        return Work((launch(describe(call), **tuned),))

    return Variant(name, plan, **rest)


def cpp_variants(describe: Callable[[Call], Loop]) -> dict[str, list[Variant]]:
    """Return the CUDA and CPU ladders for the loop that `describe` makes of a call."""
    return {
        "cuda": [
            variant("vectorized", cuda.vectorized, describe, space=cuda.SPACE),
            variant("naive", cuda.naive, describe),
        ],
        "cpu": [variant("simd", cpu.simd, describe), variant("naive", cpu.naive, describe)],
    }


def elementwise(
    cpp: tuple[Path, str],
    triton: tuple[Path, str] | None = None,
    bang: tuple[Path, str] | None = None,
) -> dict[str, list[Variant]]:
    """Make the variants for `declare`, from a file and a formula's name for each language.

    `cpp` is a functor template that serves CUDA and the CPU, and its members are the call's
    scalars. The shared loops bring vectors, tails, strides and broadcasting.
    """

    def describe(call: Call) -> Loop:
        result = call.outputs[0]
        scalars = (call.scalar(name, result.dtype) for name in call.op.signature.scalar_names)
        functor = instance(cpp[1], cpp_type(result.dtype))
        return Loop(cpp[0], functor, result.shape, operands(call, result.shape), struct(*scalars))

    variants = cpp_variants(describe)
    if triton:
        variants["triton"] = triton_pointwise.elementwise(Function(*triton))
    if bang:
        variants["bang"] = [bang_pointwise.elementwise(*bang)]
    return variants


def formulas_in(stem: Path, name: str) -> dict[str, list[Variant]]:
    """`elementwise`, for a folder that follows the library's naming.

    For `leaky_relu`, that is the functor `LeakyRelu` in both `stem`.h and `stem`.mlu, and the
    function `leaky_relu` in triton_kernels.py.
    """
    functor = name.title().replace("_", "")
    return elementwise(
        (stem.with_suffix(".h"), functor),
        (stem.with_name("triton_kernels.py"), name),
        (stem.with_suffix(".mlu"), functor),
    )
