"""See a call of any attention operator as a set of heads. This builds the struct in problem.h."""

import ctypes
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from opkiln.backends.indexing import INDEX64, Space, are_aligned, ceil_div
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import NULL, Argument, Buffer, Struct, constant, instance, struct
from opkiln.core.tensors import Shape, TensorInfo, broadcast_strides, dense
from opkiln.ops.attention.heads import leading_shapes
from opkiln.ops.attention.shapes import NO_WINDOW
from opkiln.ops.common.dropout import drop_threshold, keep_scale

# The matrices of `Head` in problem.h, in its order.
NAMES: tuple[str, ...] = ("q", "k", "v", "mask", "out", "stats", "dout", "dq", "dk", "dv", "dmask")
NAMES += ("backward_stats", "mask_tiles", "key_lengths")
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
    window: Shape
    dropout_p: float
    seed: Argument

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
        if lengths := tensors.get("key_lengths"):  # Kernels see each as a row of 32-bit words.
            words, (size,), (stride,) = (
                lengths[1].dtype.itemsize // 4,
                lengths[1].shape,
                lengths[1].strides,
            )
            shape, zeros = (size, *[1] * len(of_queries), words), [0] * len(of_queries)
            info = TensorInfo(shape, (stride * words, *zeros, words - 1), torch.int32)
            tensors["key_lengths"] = (lengths[0], info)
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
        options = dict(zip(call.op.signature.option_names, call.options, strict=True))
        extras = (
            options.get("window", NO_WINDOW),
            options.get("dropout_p", 0.0),
            call.pointer("seed"),
        )
        return Problem(views, heads, call.option("is_causal"), scale, *extras)

    def with_group_as_queries(self) -> "Problem":
        """If each head has one query, treat the heads of a group as the rows of one head.

        They then share one pass over their keys.
        """
        if self.queries != 1 or self.is_causal or self.window != NO_WINDOW or self.dropout_p:
            return self
        *outer, group = self.heads

        def turned(name: str, view: View) -> View:
            *steps, member, row, column = view.info.strides
            is_shared = name in _OF_KEYS or name == "key_lengths"
            rows, row = (view.info.shape[-2], row) if is_shared else (group, member)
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
    def band(self) -> tuple[int, int]:
        """How far to the left and to the right a query sees; see `Band` in problem.h."""
        left, right = self.window[0], 0 if self.is_causal else self.window[1]
        return (
            self.queries if left < 0 else min(left, self.queries),
            self.keys if right < 0 else min(right, self.keys),
        )

    @property
    def sees_all_keys(self) -> bool:
        """Tell whether every query's band holds every key. A mask may still hide some."""
        return self.band == (self.queries, self.keys)

    @property
    def keys_seen(self) -> int:
        """One past the last key that any query sees."""
        return min(self.keys, self.queries + self.band[1])

    @property
    def is_bounded(self) -> bool:
        return self.window[0] >= 0 or "key_lengths" in self.views

    @property
    def widest(self) -> int:
        return max(self.views[name].info.shape[-1] for name in "qv")

    @property
    def head_size(self) -> int:
        """The size that kernels pad the rows of q, k and v to."""
        return next(size for size in _COMPILED_HEADS if size >= self.widest)

    @property
    def is_aligned(self) -> bool:
        rows = (self.views.get(name) for name in ("q", "out", "dout", "dq", *_OF_KEYS))
        return all(view.is_aligned for view in rows if view)

    @property
    def masking(self) -> str:
        """The `Masking` of problem.h."""
        if not (mask := self.views.get("mask")):
            return "None"
        return "Keys" if mask.info.strides[-2] == 0 or self.queries == 1 else "Full"

    @property
    def scales_late(self) -> bool:
        adds = "mask" in self.views and self.views["mask"].info.dtype != torch.bool
        return self.dtype.itemsize == 2 and 1e-30 < self.scale < 1e30 and not adds

    @cached_property
    def spaces(self) -> tuple[Space, Space]:
        """The heads as outer x inner, where the inner ones add to the same gradient.

        That is the mask's gradient if there is one, and else those of k and v. They have strides
        for each of NAMES, and then for the heads' numbers if dropout needs those.
        """
        if "dmask" in self.views:
            inner = [stride == 0 for stride in self.views["dmask"].info.strides[:-2]]
        else:
            inner = [False] * (len(self.heads) - 1) + [True]
        zeros = (0,) * len(self.heads)
        strides = [self.views[n].info.strides[:-2] if n in self.views else zeros for n in NAMES]
        strides.append(dense(self.heads, torch.int64).strides if self.dropout_p else zeros)

        def space(is_inner: bool) -> Space:
            sizes = [n if own == is_inner else 1 for n, own in zip(self.heads, inner, strict=True)]
            return Space.of(sizes, *strides, by=NAMES.index("out"))

        return space(False), space(True)

    def encode(self, head_size: int = 0, may_scale_late: bool = True) -> tuple[str, Struct]:
        views, real = self.views, "d" if self.dtype == torch.float64 else "f"
        (outer_type, outer), (inner_type, inner) = (s.encode(INDEX64) for s in self.spaces)
        form = (may_scale_late and self.scales_late, self.is_bounded, self.dropout_p > 0)
        kind = instance(
            "Attention",
            cpp_type(self.dtype),
            cpp_type(views["mask"].info.dtype if "mask" in views else torch.bool),
            instance("Form", f"Masking::k{self.masking}", *form),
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
        scale = self.scale if real == "d" else ctypes.c_float(self.scale).value
        return kind, struct(
            *matrices,
            INDEX64(0),
            outer,
            inner,
            self.seed,
            constant(real, scale, keep_scale(self.dropout_p)),
            constant("i", *sizes, *self.band),
            constant("I", drop_threshold(self.dropout_p) << 16),
        )
