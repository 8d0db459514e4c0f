"""The variants of transpose, and of any other copy."""

from collections.abc import Callable
from dataclasses import replace

from opkiln.backends.bang import pointwise as bang
from opkiln.backends.pointwise import Loop, moving, operands
from opkiln.core.call import Call
from opkiln.core.registry import Variant
from opkiln.core.tensors import last_two_swapped
from opkiln.dispatch import register
from opkiln.ops.common.pointwise_variants import cpp_variants, variant
from opkiln.ops.transpose import TRANSPOSE, cpu, cuda, triton
from opkiln.ops.transpose.matrices import is_worth_tiling


def copy_variants(describe: Callable[[Call], Loop]) -> dict[str, list[Variant]]:
    """Return the pointwise ladders of a loop that only moves data, with tiled kernels in front."""

    def suits(call: Call) -> bool:
        return is_worth_tiling(describe(call))

    pointwise = cpp_variants(describe)
    swizzled = variant(
        "swizzled",
        cuda.swizzled,
        describe,
        suits=lambda call: cuda.is_worth_staging(describe(call)),
        space=cuda.SPACE,
    )
    return {
        "cuda": [swizzled, *pointwise["cuda"]],
        "cpu": [variant("blocked", cpu.blocked, describe, suits=suits), *pointwise["cpu"]],
        "triton": triton.copy_variants(describe),
        "bang": [bang.over(describe, bits=True)],  # Its tiles are turned round in NRAM.
    }


def _loop(call: Call) -> Loop:
    y, x = operands(call, bits=True)
    return moving(y.info.shape, y, replace(x, strides=last_two_swapped(x.strides)))


# On CUDA the two lowest rungs are transposes of their own, to be read as a lesson.
_LADDERS = copy_variants(_loop)
_LADDERS["cuda"][-1:] = [variant("tiled", cuda.tiled, _loop), variant("naive", cuda.naive, _loop)]
register(TRANSPOSE, **_LADDERS)
