"""Plan the BANG C row loop, in backends/bang/include/row_loop.h."""

import torch

from opkiln.backends.bang.steps import INCLUDE, BangSteps, Tiles, View, variant
from opkiln.backends.indexing import Axis, Space
from opkiln.core.plan import NULL, Buffer, Source, constant, instance, struct
from opkiln.core.registry import Variant
from opkiln.ops.common.rows import Describe, RowLoop, add_each
from opkiln.ops.reduce.bang import reduce


def variants(describe: Describe) -> list[Variant]:
    return [variant("tiled", lambda steps: add(steps, describe(steps)), also=(torch.int64,))]


def add(steps: BangSteps, loop: RowLoop) -> None:
    add_each(steps, loop, _launch)


def _launch(steps: BangSteps, loop: RowLoop) -> None:
    rows, sums = loop.rows, len(loop.column_sums)
    outputs, inputs = len(rows.group("outputs")), len(rows.group("inputs"))
    tile, parts = steps.tile(outputs + inputs + sums + 2), min(rows.space.count, steps.cores)
    # An absent tensor borrows the first input's address, which is never followed.
    slots = (rows.slots[outputs if m.is_absent else at] for at, m in enumerate(rows.members))
    views = [View(s, m.info.dtype, m.view.start) for s, m in zip(slots, rows.members, strict=True)]
    tiles = Tiles.of([Axis(rows.length, rows.steps), *rows.space.axes], views, tile, 1)
    partials = steps.scratch(sums * parts * rows.length) if sums else None
    if partials:
        steps.zero(partials.slot)

    counts = tile, outputs, inputs, sums, len(views), loop.rule.summarizes
    rule = instance(loop.rule.name, *loop.flags.values()) if loop.flags else loop.rule.name
    files = INCLUDE / "row_loop.h", loop.rule.folder / "rules.mlu"
    argument = struct(
        tiles.encoded,
        Buffer(partials.slot) if partials else NULL,
        constant("q", parts),
        constant("i", *(m.view.default if m.is_absent else -1 for m in rows.members)),
        struct(*loop.members.values()),
    )
    steps.launch(Source(files, instance("by_rows", *counts, rule)), argument, parts)

    columns, terms = Space((Axis(rows.length, (1, 1)),)), Space((Axis(parts, (rows.length,)),))
    for at, slot in enumerate(loop.column_sums):
        assert partials is not None
        own = partials._replace(start=at * parts * rows.length)
        reduce(steps, "Sum", (steps.view(slot), own), columns, terms)
