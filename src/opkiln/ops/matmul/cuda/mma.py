"""The launches of mma.cu and mma_staged.cu, with tiles that fit the card."""

from dataclasses import replace
from typing import NamedTuple

import torch

from opkiln.backends.cuda.limits import WARP, most_shared_bytes
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Struct, instance
from opkiln.ops.matmul.cuda.staging import GemmBuilder
from opkiln.ops.matmul.product import Matrices, Product, has_whole_vectors, is_aligned

# Warps down and across, for each tile. A warp takes up to 64 x 64.
WARPS = {(128, 256): (2, 4), (128, 128): (2, 2), (64, 128): (1, 4), (64, 64): (2, 2)}
WARPS |= {(32, 128): (1, 4), (32, 64): (1, 4), (64, 32): (4, 1), (32, 32): (2, 2)}
SPACE = {"height": (32, 64, 128), "width": (64, 128, 256), "depth": (32, 64), "stages": (3, 4, 5)}
STAGED_SPACE = {"height": (32, 64, 128), "width": (32, 64, 128), "depth": (32, 64)}


class Tile(NamedTuple):
    height: int
    width: int
    depth: int
    stages: int = 2

    @property
    def shared_bytes(self) -> int:
        """The epilogue uses the stages' memory again."""
        of_stages = self.stages * (self.height + self.width) * self.depth
        return 2 * max(of_stages, self.height * (self.width + 8))

    def fits(self, call: Call) -> bool:
        return self[:2] in WARPS and self.shared_bytes <= most_shared_bytes(call.target)

    def launch(self, plan: GemmBuilder, name: str, warps: tuple[int, int], mode: object) -> None:
        product = plan.product
        tiles, threads = plan.tile(self.height, self.width), warps[0] * warps[1] * WARP
        layouts = product.a.is_k_major, product.b.is_k_major, has_whole_vectors(product.c, True)

        def launch(kind: str, argument: Struct, splits: int) -> Launch:
            parameters = (self.shared_bytes, instance("MmaTile", *self[:3], *warps), mode, *layouts)
            source = sources_beside(__file__)(f"{name}.cu", f"matmul_{name}", *parameters, kind)
            grid, block = (tiles, splits, 1), (threads, 1, 1)
            return Launch(source, (argument,), grid, block, shared_bytes=self.shared_bytes)

        plan.add_split_k(plan.splits_to_fill(tiles), self.depth, launch)


def _pipelined_tile(call: Call) -> Tile:
    """Take the largest tile that leaves no SM idle, in stages that let an SM hold two blocks."""
    product, whole = Product.of(call), most_shared_bytes(call.target)
    m, sms, room = product.sizes[0], call.target.processors, most_shared_bytes(call.target, 2)
    large = Tile(128, 256, 64, 3)
    if m > 64 and product.tiles(128, 256) >= 3 * sms and large.shared_bytes <= whole:
        return large._replace(**call.tuned)  # It has the SM to itself.
    if m <= 32:
        tile = Tile(32, 128 if product.tiles(32, 128) >= sms else 64, 64, 4)
    elif m > 64 and product.tiles(128, 128) >= sms:
        tile = Tile(128, 128, 64, 3)
    else:
        tile = Tile(64, 128 if product.tiles(64, 128) >= sms else 64, 64, 4)
    shallow = tile._replace(depth=32, stages=4)
    fitting = (each for each in (tile, shallow) if each.shared_bytes <= room)
    return next(fitting, shallow._replace(stages=3))._replace(**call.tuned)


def needs(call: Call) -> str | None:
    fits = _pipelined_tile(call).fits(call)
    return None if fits else "one of the tiles in mma.py, in stages that fit in shared memory"


def pipelined(plan: GemmBuilder) -> None:
    plan.align_operands()
    tile = _pipelined_tile(plan.call)
    tile.launch(plan, "mma", WARPS[tile.height, tile.width], tile.stages)


def _is_dense(x: Matrices) -> bool:
    along = -1 if x.is_k_major else -2
    return x.info.strides[along] == 1 or x.info.shape[along] <= 1


def _are_aligned(product: Product) -> bool:
    return all(is_aligned(x, x.is_k_major) for x in (product.a, product.b))


def _staged_tile(call: Call) -> Tile:
    product = Product.of(call)
    m, n, k = product.sizes
    sms, aligned = call.target.processors, _are_aligned(product)
    if aligned and min(m, n) > 64 and product.tiles(128, 128) >= sms:
        tile = Tile(128, 128, 32)
    elif product.tiles(64, 64) < 2 * sms and max(m, n, k) <= 1024:
        tile = Tile(32, 32, 64)
    else:
        tile = Tile(32 if m <= 32 else 64, 32 if n <= 32 else 64, 64 if aligned and k > 32 else 32)
    return tile._replace(**call.tuned)


def needs_staged(call: Call) -> str | None:
    if call.target.arch < 80 and call.inputs[0].dtype == torch.bfloat16:
        return "sm_80 or later for bfloat16"
    return None if _staged_tile(call).fits(call) else "one of the tiles in mma.py"


def staged_suits(call: Call) -> bool:
    """Repacking an operand costs a launch and a pass, which only a large product repays.

    Many tiny matrices are done soonest by many small blocks on each SM.
    """
    product = Product.of(call)
    m, n, k = product.sizes
    if _are_aligned(product):
        suits = max(m, n) <= 64 and product.batch.count >= 2 * call.target.processors
    else:
        suits = product.c.info.numel * k < 3 * 2**27
    return suits or call.target.arch < 80


def staged(plan: GemmBuilder) -> None:
    a, b = (x if _is_dense(x) else plan.aligned(x) for x in (plan.product.a, plan.product.b))
    plan.product = replace(plan.product, a=a, b=b)
    tile, aligned = _staged_tile(plan.call), all(has_whole_vectors(x, x.is_k_major) for x in (a, b))
    # The tiles in flight take registers too, so large tiles have twice the warps.
    warps = (2, 4) if tile[:2] == (128, 128) else WARPS[tile.height, tile.width]
    tile.launch(plan, "mma_staged", warps, aligned)
