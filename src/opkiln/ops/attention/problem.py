"""See a call of any attention operator as a set of heads. This builds the struct in problem.h."""

import ctypes
from dataclasses import dataclass, replace

import torch

from opkiln.backends.indexing import INDEX64, Space, are_aligned, ceil_div
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import NULL, Buffer, Struct, constant, instance, struct
from opkiln.core.tensors import Shape, TensorInfo, broadcast_strides, dense
from opkiln.ops.attention.heads import leading_shapes

# The matrices of `Head` in problem.h, in its order.
NAMES = ("q", "k", "v", "mask", "out", "stats", "dout", "dq", "dk", "dv", "dmask", "backward_stats")
_SCHEMA_NAMES = {"mask": "attn_mask"}
_OF_KEYS = ("k", "v", "dk", "dv")
_COMPILED_HEADS = (32, 64, 96, 128, 192, 256)
_PADDED_QUERIES = 128  # The backward statistics of a head are padded to a multiple of this.


@dataclass(frozen=True)
class View:
    """A tensor as (*batch, heads of k and v, group, rows, columns), with stride 0 if shared."""

    slot: int
    info: TensorInfo

    @property
    def is_aligned(self) -> bool:
        """Whether its rows are dense, and start and end on 16 bytes."""
        *sizes, width = self.info.shape
        *strides, step = self.info.strides
        starts = (stride for size, stride in zip(sizes, strides, strict=True) if size > 1)
        offsets = (each * self.info.dtype.itemsize for each in (width, *starts))
        return step == 1 and are_aligned(self.info.misalignment, *offsets)


@dataclass(frozen=True)
class Problem:
    views: dict[str, View]  # those of NAMES that the call has
    heads: Shape  # (*batch, heads of k and v, group)
    is_causal: bool
    scale: float

    @staticmethod
    def of(call: Call, plan: PlanBuilder | None = None) -> "Problem":
        """With `plan`, also reserve scratch there for the backward statistics."""
        q, k, v = map(call.tensor, "qkv")
        leading = leading_shapes(q, k, v, call.option("enable_gqa"))
        of_queries, of_keys = (shape or (1,) for shape in leading)
        heads = (*of_keys, of_queries[-1] // max(of_keys[-1], 1))
        tensors = {
            name: (call.slot(given), call.tensor(given))
            for name in NAMES
            if call.has(given := _SCHEMA_NAMES.get(name, name))
        }
        if plan:
            padded = ceil_div(q.shape[-2], _PADDED_QUERIES) * _PADDED_QUERIES
            stats = dense((*of_queries, padded, 3), widened(q.dtype))
            tensors["backward_stats"] = (plan.reserve(stats.numel, stats.dtype).slot, stats)

        def view(name: str, slot: int, info: TensorInfo) -> View:
            matrix = (q.shape[-2], k.shape[-2]) if "mask" in name else info.shape[-2:]
            leading = of_keys if name in _OF_KEYS else of_queries
            *batch, head, row, column = broadcast_strides(info, (*leading, *matrix))
            steps = (head, 0) if name in _OF_KEYS else (head * heads[-1], head)
            strides = (*batch, *steps, row, column)
            return View(slot, TensorInfo((*heads, *matrix), strides, info.dtype, info.misalignment))

        views = {name: view(name, *placed) for name, placed in tensors.items()}
        scale = q.shape[-1] ** -0.5 if call.option("scale") is None else call.option("scale")
        return Problem(views, heads, call.option("is_causal"), scale)

    def with_group_as_queries(self) -> "Problem":
        """If each head has one query, treat the heads of a group as the rows of one head.

        They then share one pass over their keys.
        """
        if self.queries != 1 or self.is_causal:
            return self
        *outer, group = self.heads

        def turned(name: str, view: View) -> View:
            *steps, member, row, column = view.info.strides
            rows, row = (view.info.shape[-2], row) if name in _OF_KEYS else (group, member)
            shape, strides = (*outer, 1, rows, view.info.shape[-1]), (*steps, 0, row, column)
            return View(
                view.slot, TensorInfo(shape, strides, view.info.dtype, view.info.misalignment)
            )

        views = {name: turned(name, view) for name, view in self.views.items()}
        return replace(self, views=views, heads=(*outer, 1))

    @property
    def dtype(self) -> torch.dtype:
        return self.views["q"].info.dtype

    @property
    def queries(self) -> int:
        return self.views["q"].info.shape[-2]

    @property
    def keys(self) -> int:
        return self.views["k"].info.shape[-2]

    @property
    def keys_seen(self) -> int:
        return min(self.keys, self.queries) if self.is_causal else self.keys

    @property
    def head_size(self) -> int:
        """The size that kernels pad the rows of q, k and v to."""
        widest = max(self.views[name].info.shape[-1] for name in "qv")
        return next(size for size in _COMPILED_HEADS if size >= widest)

    @property
    def is_aligned(self) -> bool:
        rows = (self.views.get(name) for name in ("q", "out", "dout", "dq", *_OF_KEYS))
        return all(view.is_aligned for view in rows if view)

    @property
    def scoring(self) -> str:
        """The cheapest `Scoring` of problem.h that serves a GPU's kernels."""
        if mask := self.views.get("mask"):
            return "KeyMask" if mask.info.strides[-2] == 0 or self.queries == 1 else "FullMask"
        return "Raw" if self.dtype.itemsize == 2 and 1e-30 < self.scale < 1e30 else "Scaled"

    @property
    def spaces(self) -> tuple[Space, Space]:
        """The heads as outer x inner, where the inner ones add to the same gradient.

        That is the mask's gradient if there is one, and else those of k and v.
        """
        if "dmask" in self.views:
            inner = [stride == 0 for stride in self.views["dmask"].info.strides[:-2]]
        else:
            inner = [False] * (len(self.heads) - 1) + [True]
        strides = [
            self.views[name].info.strides[:-2] if name in self.views else (0,) * len(self.heads)
            for name in NAMES
        ]

        def space(is_inner: bool) -> Space:
            sizes = [n if own == is_inner else 1 for n, own in zip(self.heads, inner, strict=True)]
            return Space.of(sizes, *strides, by=NAMES.index("out"))

        return space(False), space(True)

    def encode(self, scoring: str = "", head_size: int = 0) -> tuple[str, Struct]:
        views, wide = self.views, widened(self.dtype)
        (outer_type, outer), (inner_type, inner) = (s.encode(INDEX64) for s in self.spaces)
        mask = views.get("mask")
        kind = instance(
            "Attention",
            cpp_type(self.dtype),
            cpp_type(mask.info.dtype if mask else torch.bool),
            f"Scoring::k{scoring or ('FullMask' if mask else 'Scaled')}",
            head_size or self.head_size,
            outer_type,
            inner_type,
        )
        matrices = (
            struct(Buffer(view.slot), INDEX64(*view.info.strides[-2:]))
            if (view := views.get(name))
            else struct(NULL, INDEX64(0, 0))
            for name in NAMES
        )
        sizes = (self.queries, self.keys, *(views[name].info.shape[-1] for name in "qv"))
        scale = self.scale if wide == torch.float64 else ctypes.c_float(self.scale).value
        return kind, struct(
            *matrices,
            outer,
            inner,
            constant("d" if wide == torch.float64 else "f", scale),
            constant("i", *sizes, self.is_causal),
        )
