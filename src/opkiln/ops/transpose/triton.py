"""The Triton variants of transpose, and of any other copy."""

from collections.abc import Callable

from opkiln.backends.pointwise import Loop
from opkiln.backends.triton import pointwise
from opkiln.backends.triton.steps import Pointer, TritonSteps, bits_of, functions_beside, variant
from opkiln.core.call import Call
from opkiln.core.registry import Variant
from opkiln.ops.transpose.matrices import Matrices, is_worth_tiling


def copy_in_tiles(steps: TritonSteps, loop: Loop) -> None:
    m = Matrices.of(loop)
    tile = steps.choice("tile", 128 if m.x.info.dtype.itemsize <= 2 else 64)
    bits = bits_of(m.x.info.dtype)
    y, x = (
        steps.tensor(Pointer(view.slot, bits), m.batch, at, row=row, column=column)
        for at, (view, row, column) in enumerate(
            zip((m.y, m.x), m.rows.strides, m.columns.strides, strict=True)
        )
    )
    kernel, sizes = functions_beside(__file__)("transpose"), (m.rows.size, m.columns.size)
    grid, warps = m.num_tiles(tile, tile), steps.choice("warps", 8)
    steps.launch(kernel, grid, warps, y=y, x=x, rows=sizes[0], columns=sizes[1], TILE=tile)


def copy_variants(describe: Callable[[Call], Loop]) -> list[Variant]:
    tiles = variant(
        "tiled",
        lambda steps: copy_in_tiles(steps, describe(steps.call)),
        needs=lambda call: (
            "one of the dtypes of up to 8 bytes" if call.inputs[0].dtype.itemsize > 8 else None
        ),
        suits=lambda call: is_worth_tiling(describe(call)),
        space={"tile": (16, 32, 64, 128), "warps": (2, 4, 8, 16)},
    )
    return [tiles, *pointwise.over(describe, pointwise.IDENTITY, bits=True)]
