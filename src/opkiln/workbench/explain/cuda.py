"""Advise on CUDA kernels, from the simulator's counts and the compiler's reports.

Every cost is given as the bytes that an H100's DRAM would move in the same time.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from opkiln.sim.cuda.journal import Event
from opkiln.sim.lines import Line
from opkiln.sim.report import Traffic
from opkiln.workbench.explain.advice import Advice

_SECTOR = 32
# A scattered load may find its sector in L1, so only this share of its waste counts.
_CACHED_LOAD = 0.5
# One pass over shared memory takes a cycle, in which an SM's share of DRAM moves this many bytes.
_BYTES_PER_PASS = 12
# The caches can supply this many bytes for each flop without slowing the arithmetic.
_BYTES_PER_FLOP = 0.15
_BYTES_PER_WAIT = 30e6  # The GPU idles for about 10 us when the host waits for it.
# A memory-bound kernel loses this share of its time to accesses of 1, 2 or 4 bytes.
_NARROW_LOSS = {1: 0.5, 2: 0.4, 4: 0.15}
# An H100 has this many SMs, and each has these limits.
_SMS, _THREADS, _BLOCKS, _REGISTERS, _SHARED = 132, 2048, 32, 65536, 228 << 10


@dataclass(frozen=True)
class Resources:
    registers: int
    spilled_bytes: int
    stack_bytes: int


@dataclass(frozen=True)
class Evidence:
    traffic: Sequence[Traffic]
    events: Sequence[Event]
    resources: Mapping[str, Resources] = field(default_factory=dict)
    doubles: Sequence[Line] = ()  # A line is listed once for each promotion to double.
    least: tuple[int, int] | None = None  # the bytes and flops that the work needs
    # One call moves this many bytes at its usual size. A whole program has None.
    call_bytes: float | None = None


def cost_of(row: Traffic) -> float:
    if row.space == "shared":
        return _BYTES_PER_PASS * (row.requests * max(1, row.width // 4) + row.bank_conflicts)
    return _SECTOR * row.sectors - _wasted(row) * (1 - _CACHED_LOAD) * (row.access == "load")


def _wasted(row: Traffic) -> int:
    """Return the bytes that were moved but not used. Each request is allowed one whole sector."""
    return max(0, _SECTOR * row.sectors - max(row.bytes, _SECTOR * row.requests))


def advise(evidence: Evidence) -> list[Advice]:
    total = sum(map(cost_of, evidence.traffic)) or 1.0
    found = [*_by_line(evidence.traffic, total), *_redundant(evidence), *_host(evidence)]
    for kernel in dict.fromkeys(row.kernel for row in evidence.traffic):
        rows = [row for row in evidence.traffic if row.kernel == kernel]
        share = sum(map(cost_of, rows)) / total
        found += [*_narrow(rows, share, evidence), *_occupancy(rows, share, evidence)]
    for place, count in Counter(evidence.doubles).items():
        message = f"{count} float operand{'s are' if count > 1 else ' is'} widened to double here"
        message += "; double runs at half of float's rate on an H100, and at 1/64 on a GeForce"
        hint = "end each constant with f, as in 0.5f, and call expf and not a double function"
        found.append(Advice("double-math", "warning", *place, message, hint, 0.3))
    return found


def _advice(kind: str, row: Traffic, message: str, hint: str, cost: float) -> Advice:
    return Advice(kind, "warning", row.file, row.line, f"{row.kernel}: {message}", hint, cost)


def _by_line(traffic: Sequence[Traffic], total: float) -> Iterator[Advice]:
    for row in traffic:
        # Loads are allowed more waste, since a thread's next loads often use the rest.
        if row.space == "global" and _wasted(row) > row.bytes * (
            2.5 if row.access == "load" else 0.75
        ):
            yield _advice(
                "uncoalesced",
                row,
                f"a warp's {row.access} touches {row.sectors / row.requests:.1f} 32-byte sectors, "
                f"where {row.bytes / row.requests / _SECTOR:.1f} would hold its data",
                "let neighbouring threads touch neighbouring addresses; where the two sides run "
                "different ways, turn a tile round in shared memory",
                _wasted(row) * (_CACHED_LOAD if row.access == "load" else 1) / total,
            )
        if row.bank_conflicts >= row.requests:
            yield _advice(
                "bank-conflict",
                row,
                f"a warp's shared {row.access} takes {row.bank_conflicts / row.requests:.0f} extra "
                "passes, since its lanes meet in the same banks",
                "pad each row of the tile by one element, as in tile[32][33], or swizzle it",
                _BYTES_PER_PASS * row.bank_conflicts / total,
            )


def _is_streaming(evidence: Evidence) -> bool:
    """Tell whether the work is bound by memory, and not by arithmetic."""
    return not evidence.least or evidence.least[1] * _BYTES_PER_FLOP < evidence.least[0]


def _narrow(rows: Sequence[Traffic], share: float, evidence: Evidence) -> Iterator[Advice]:
    in_global = [row for row in rows if row.space == "global" and row.access != "atomic"]
    narrow = [
        row for row in in_global if row.width in _NARROW_LOSS and _wasted(row) < row.bytes / 2
    ]
    part = sum(map(cost_of, narrow)) / (sum(map(cost_of, rows)) or 1)
    if part > 0.5 and _is_streaming(evidence):
        row = max(narrow, key=lambda row: (row.bytes, row.access == "load"))
        narrow_share = sum(r.bytes for r in narrow) / sum(r.bytes for r in in_global)
        yield _advice(
            "narrow-access",
            row,
            f"{narrow_share:.0%} of its bytes move "
            f"{row.width} at a time for each thread, which keeps too few in flight to fill the bus",
            "move 16 bytes at a time, as a float4 or uint4, and leave a scalar loop for the tail",
            _NARROW_LOSS[row.width] * part * share,
        )


def _redundant(evidence: Evidence) -> Iterator[Advice]:
    in_global = [row for row in evidence.traffic if row.space == "global"]
    if not evidence.least or not in_global:
        return
    least, flops = evidence.least

    def moved(row: Traffic) -> int:
        return min(row.bytes, _SECTOR * row.sectors)

    total, fair = sum(map(moved, in_global)), max(least, flops * _BYTES_PER_FLOP)
    if total > 1.75 * fair:
        row = max(in_global, key=lambda row: (moved(row), row.access == "load", row.line))
        yield _advice(
            "redundant-traffic",
            row,
            f"the kernels move {total / least:.1f} times the {least:,} bytes that the work needs, "
            f"and {moved(row) / total:.0%} of that here",
            "keep what is used again in registers or shared memory, and merge passes over the data",
            _CACHED_LOAD * (1 - fair / total),
        )


def _occupancy(rows: Sequence[Traffic], share: float, evidence: Evidence) -> Iterator[Advice]:
    kernel = rows[0].kernel
    launches = [e for e in evidence.events if e.event == "launch" and e.kernel == kernel]
    if not launches:
        return
    launch = max(launches, key=lambda event: event.blocks * event.threads)
    threads, resources = launch.threads, evidence.resources.get(kernel)
    at = launch.at if launch.at.file else Line(rows[0].file, rows[0].line)
    each = sum(row.bytes for row in rows) / sum(e.blocks * e.threads for e in launches)
    cooperates = any(row.space == "shared" for row in rows)

    def advice(kind: str, message: str, hint: str, loss: float) -> Advice:
        return Advice(kind, "warning", *at, f"{kernel}: {message}", hint, loss * share)

    if launch.blocks < _SMS / 8 and each * threads > 1 << 19 and _is_streaming(evidence):
        message = f"{launch.blocks} block(s) do all of the work, on {_SMS} processors"
        yield advice("occupancy", message, "spread it over many blocks", 1 - launch.blocks / _SMS)
    elif threads == 1024 and not cooperates and each <= 64:
        yield advice(
            "occupancy",
            "blocks of 1024 threads fit a processor only twice (once, on a GeForce), and each "
            "holds its place until its slowest warp ends",
            "use 128 or 256 threads a block",
            0.06,
        )
    limits = {
        "the limit of 32 blocks": _BLOCKS,
        "shared memory": _SHARED // (launch.shared_bytes + 1024),
    }
    if resources:
        limits[f"{resources.registers} registers a thread"] = _REGISTERS // (
            max(resources.registers, 1) * threads
        )
    limit = min(limits, key=lambda name: limits[name])
    resident = limits[limit] * threads / _THREADS
    widest = max(row.width for row in rows)
    if resident <= 0.5 and launch.blocks > _SMS and widest < 16 and _is_streaming(evidence):
        message = (
            f"with {threads} threads a block, {limit} fills only {resident:.0%} of a processor"
        )
        hint = "use 128 or 256 threads a block" if limits[limit] == _BLOCKS else "use less of it"
        yield advice("occupancy", message, hint, 0.75 - resident)
    if resources and (resources.spilled_bytes or resources.stack_bytes > 64):
        yield advice(
            "spill",
            f"each thread has {resources.stack_bytes} bytes in local memory, which is DRAM; "
            f"{resources.spilled_bytes} are spills from its {resources.registers} registers",
            "index local arrays only by constants (unroll their loops), or hold fewer values",
            min(0.5, max(resources.spilled_bytes, resources.stack_bytes) / 1000),
        )


def _host(evidence: Evidence) -> Iterator[Advice]:
    """Advise on host code that waits for the GPU.

    In one call of an operator every wait counts. In a whole program, only a repeated one does.
    """
    what = {
        "wait": ("waits for the device", "drop it: the stream already orders the work"),
        "download": ("copies to the host, which waits", "finish the work in a kernel"),
        "allocation": (
            "allocates device memory, which waits",
            "keep the scratch from call to call",
        ),
    }
    launches = sum(event.event == "launch" for event in evidence.events)
    one_launch = sum(map(cost_of, evidence.traffic)) / max(launches, 1)
    for (event, at), count in Counter((e.event, e.at) for e in evidence.events).items():
        if event in what and (evidence.call_bytes or count >= 8):
            waits = _BYTES_PER_WAIT * (count if evidence.call_bytes else 1)
            when = "in every call" if evidence.call_bytes else f"{count} times"
            message = f"the host {what[event][0]} {when}; the device then idles for about 10 us"
            message += " until the next launch arrives, where PyTorch and Triton queue ahead"
            cost = max(0.05, waits / (waits + (evidence.call_bytes or one_launch)))
            yield Advice("host-sync", "warning", *at, message, what[event][1], cost)
