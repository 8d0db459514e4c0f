"""Count a Triton launch for the cost model: its accesses as interpreted, and its code as compiled.

The compiler lays a block out along its most contiguous dimension. So an access is taken to touch
each of its sectors once, with the width that the PTX has on that line.
"""

import contextlib
import ctypes
import functools
import math
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy
import triton
from triton.runtime.cache import get_cache_manager

from opkiln.sim.cuda import cost
from opkiln.sim.cuda.cards import Card
from opkiln.sim.cuda.effort import Effort, Geometry, Resources, Series, Spot, WarpAccess
from opkiln.sim.lines import Line
from opkiln.workbench.user_code.gpu.triton.accesses import is_users, kernel_line
from opkiln.workbench.user_code.gpu.triton.ptx import LineCode, code_by_line

_L2, _DRAM = 1, 2  # levels in caches.h


@functools.cache
def _compiled(key: str, name: str, path: str) -> tuple[dict[Line, LineCode], Resources]:
    files = (get_cache_manager(key).get_file(f"{name[:150]}.{kind}") for kind in ("ptx", "cubin"))
    ptx, cubin = (Path(file).read_bytes() for file in files)
    _, _, registers, spills, _ = triton.runtime.driver.active.utils.load_binary(name, cubin)
    return code_by_line(ptx.decode(errors="replace"), path), Resources(
        registers, 4 * spills, 4 * spills
    )


class Counts:
    def __init__(self, card: Card, source: Any, metadata: Any, grid: Sequence[int]) -> None:
        self._metadata = metadata
        self._at = Line(source.fn.fn.__code__.co_filename, source.fn.fn.__code__.co_firstlineno)
        self._code, self._resources = _compiled(metadata.hash, source.name, self._at.file)
        resident = min(
            card.blocks_per_processor,
            card.threads_per_processor // (32 * metadata.num_warps),
            card.shared_kib_per_processor * 1024 // (metadata.shared + 1024),
        )
        self._geometry = Geometry(math.prod(grid), metadata.num_warps, max(resident, 1))
        sizes = (card.processors, card.shared_kib_per_processor, metadata.shared, card.l2_mib)
        cost.library().oksim_begin_launch(cost.doubles(self._geometry), cost.doubles(sizes))
        # The caches add to each access's array of counts.
        self._efforts: dict[tuple[Line, str], Any] = defaultdict(lambda: cost.doubles(Effort()))
        self._warps: dict[tuple[Line, str], WarpAccess] = {}
        self._updates: dict[Line, Counter[int]] = defaultdict(Counter)
        self._products: dict[Line, float] = defaultdict(float)
        self._steps: Counter[tuple[Line, int]] = Counter()
        self._program, self._clock, self._is_loading = 0, ctypes.c_uint(), False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Count how often each line of the user's kernels runs."""

        def on_line(frame: types.FrameType, event: str, _: Any) -> Any:
            if event == "line":
                self._steps[Line(frame.f_code.co_filename, frame.f_lineno), frame.f_lasti] += 1
            return on_line

        previous = sys.gettrace()
        sys.settrace(lambda frame, *_: on_line if is_users(frame.f_code) else None)
        try:
            yield
        finally:
            sys.settrace(previous)

    def begin_program(self) -> None:
        self._program, self._clock, self._is_loading = self._program + 1, ctypes.c_uint(), False

    def product(self, products: int, bits: int) -> None:
        self._products[kernel_line()] += products * bits / 16

    def access(self, kind: str, name: str, start: int, offsets: Any, itemsize: int) -> None:
        at = kernel_line()
        width = max(itemsize, self._code.get(at, LineCode()).widths.get(kind, 0))
        addresses = numpy.unique(offsets) + start
        counts = self._efforts[at, kind]
        sectors, lines = (len(numpy.unique(addresses // n)) for n in (32, 128))
        level = cost.library().oksim_touch(
            self._program,
            ctypes.byref(self._clock),
            ctypes.c_void_p(addresses.ctypes.data),
            len(addresses),
            itemsize,
            kind != "load",
            counts,
        )
        requests = math.ceil(len(offsets) * itemsize / width / 32)
        misses = kind == "load" and level >= _L2
        more = Effort(
            requests=requests,
            lines=max(requests, lines),
            sectors=sectors,
            needed_sectors=math.ceil(len(addresses) * itemsize / 32),
            l2_waits=requests * misses,
            dram_waits=requests * (misses and level == _DRAM),
            round_trips=min(requests, self._geometry.warps) * (misses and not self._is_loading),
            atomics=sectors * (kind == "atomic"),
        )
        counts[:] = Effort.sum([Effort(*counts), more])
        self._is_loading = kind == "load" and (misses or self._is_loading)
        if kind == "atomic":
            self._updates[at].update((offsets + start).tolist())
        if (at, kind) not in self._warps:
            lanes = [*(addresses[:: width // itemsize][:32] - start).tolist(), *[None] * 32]
            self._warps[at, kind] = WarpAccess("global", kind, width, name, tuple(lanes[:32]))

    def series(self) -> Series:
        spots = []
        for (at, kind), counts in self._efforts.items():
            queued = max(self._updates[at].values()) if kind == "atomic" else 0
            effort = Effort(*counts)._replace(queued_atomics=queued)
            spots.append(Spot((at,), effort, self._warps[at, kind]))
        runs: Counter[Line] = Counter()
        for (at, _), count in self._steps.items():
            runs[at] = max(runs[at], count)
        for at, code in self._code.items():
            times = runs[at] or self._geometry.blocks
            own = {name: n * times * self._geometry.warps for name, n in code.counts.items()}
            own["barriers"] = code.counts["barriers"] * times
            own["tensor_products"] = self._products[at] * bool(code.counts["tensor_products"])
            spots.append(Spot((at,), Effort(**own)))
        longest = max((spot.effort.queued_atomics for spot in spots), default=0)
        whole = Effort.sum(spot.effort for spot in spots)._replace(queued_atomics=longest)
        metadata = self._metadata
        shape = 32 * metadata.num_warps, metadata.shared, self._geometry
        return Series(metadata.name, self._at, 1, *shape, whole, tuple(spots), self._resources)
