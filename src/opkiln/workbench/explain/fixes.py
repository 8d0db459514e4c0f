"""Find what could be changed in a CUDA kernel. A fix says how the kernel's counts would change."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from opkiln.sim.cuda.cards import Card
from opkiln.sim.cuda.effort import Effort, Geometry, Resources, Series, Spot, WarpAccess
from opkiln.sim.lines import Line
from opkiln.workbench.explain import banks
from opkiln.workbench.explain.advice import WORTH_TELLING

Change = Callable[[Effort, Geometry], tuple[Effort, Geometry]]

# The caches can supply this many bytes for each flop without slowing the arithmetic.
_BYTES_PER_FLOP = 0.15
# The smooth maximum overstates what a fix saves if the same bytes must still come from DRAM.
_LEAST_FOR_THE_SAME_BYTES = 0.2
_REGISTERS = 65536  # of an SM
_ACCESSES = ("requests", "lines", "sectors", "needed_sectors", "l2_reads", "l2_writes")
_WAITS = ("l2_waits", "dram_waits", "round_trips")
_SHARED = ("shared_requests", "shared_passes")
_INSTRUCTIONS = ("float_instructions", "double_instructions", "other_instructions")


@dataclass(frozen=True)
class Facts:
    """What is known of a kernel apart from its counts."""

    card: Card
    resources: Resources | None = None
    doubles: Sequence[Line] = ()  # A line is listed once for each promotion to double.
    arrays: Mapping[str, banks.Array] = field(default_factory=dict)  # in shared memory, by name
    needed: tuple[float, float] | None = None  # this kernel's part of the least bytes and flops


@dataclass(frozen=True)
class Fix:
    kind: str
    at: Line
    message: str
    hint: str
    change: Change
    warp: WarpAccess | None = None
    least_share: float = WORTH_TELLING  # It is told if it saves this much of its kernel's time.


def fixes_for(series: Series, facts: Facts) -> list[Fix]:
    rules = (_uncoalesced, _conflicts, _contention, _divergence, _doubles, _redundant, _narrow)
    return [fix for rule in (*rules, _occupancy, _spill) for fix in rule(series, facts)]


def as_compiled(series: Series, facts: Facts) -> tuple[Effort, Geometry]:
    """Add what only the real compiler knows: registers that limit blocks, and local memory."""
    geometry = series.geometry
    if facts.resources:
        fitting = _REGISTERS // (max(facts.resources.registers, 1) * 32 * geometry.warps)
        geometry = geometry._replace(resident=max(1, min(geometry.resident, fitting)))
    return Effort.sum([series.effort, _local_traffic(series, facts)]), geometry


def moved_bytes(effort: Effort, width: int) -> float:
    """Return the bytes that requests bring to an SM. Lanes that share an address count once."""
    return 32 * min(effort.needed_sectors, width * effort.requests)


def _saving(saved: Effort) -> Change:
    return lambda e, g: (Effort(*(max(0, a - b) for a, b in zip(e, saved, strict=True))), g)


def _part(effort: Effort, names: Sequence[str], share: float) -> Effort:
    return Effort(**{name: getattr(effort, name) * share for name in names})


def _by_line(spots: Sequence[Spot]) -> Iterator[tuple[Line, Effort, WarpAccess]]:
    """Yield each line's loads, stores or atomics in one space, with the heaviest one's warp."""
    groups = defaultdict(list)
    for spot in spots:
        if spot.warp:
            groups[spot.path[0], spot.warp.space, spot.warp.access].append(spot)
    for (at, *_), own in groups.items():
        worst = max(own, key=lambda spot: spot.effort.sectors + spot.effort.conflict_passes).warp
        assert worst
        yield at, Effort.sum(spot.effort for spot in own), worst


def _is_scattered(e: Effort) -> bool:
    return e.sectors > 1.5 * e.needed_sectors


def _uncoalesced(series: Series, facts: Facts) -> Iterator[Fix]:
    for at, e, warp in _by_line([spot for spot in series.spots if _is_scattered(spot.effort)]):
        if warp.access == "atomic":
            continue  # Where a histogram's updates land is no choice of the kernel's.
        kept, used = e.needed_sectors / e.sectors, e.dram_bytes_used / 32
        saved = Effort(
            lines=max(0, e.lines - max(e.requests, e.needed_sectors / 4)),
            l2_reads=e.l2_reads - min(e.l2_reads, max(used, kept * e.l2_reads)),
            l2_writes=(1 - kept) * e.l2_writes,
            dram_sectors=e.dram_sectors - used,
            partial_writes=e.partial_writes,
        )
        message = (
            f"a warp's {warp.access} touches {e.sectors / e.requests:.1f} 32-byte sectors, "
            f"where {e.needed_sectors / e.requests:.1f} would hold its data"
        )
        hint = "let neighbouring threads touch neighbouring addresses; where the two sides run "
        hint += "different ways, turn a tile round in shared memory"
        if series.is_triton:
            hint = "give the block of pointers a dimension of stride 1, as a 2-D tile has"
        least = _LEAST_FOR_THE_SAME_BYTES if warp.access == "load" else WORTH_TELLING
        if used < 0.75 * e.dram_sectors:
            least = WORTH_TELLING
            message += f"; only {used / e.dram_sectors:.0%} of what it moves in DRAM is used"
            hint = "store the elements that are used next to each other, as a struct of arrays "
            hint += "does, or use the rest of each sector while it is in the cache"
        yield Fix("uncoalesced", at, message, hint, _saving(saved), warp, least)


def _conflicts(series: Series, facts: Facts) -> Iterator[Fix]:
    for at, e, warp in _by_line([spot for spot in series.spots if spot.effort.conflict_passes]):
        extra = e.conflict_passes / e.shared_requests
        array = facts.arrays.get(warp.variable.split()[-1])
        if extra >= 0.5 and (remedy := banks.remedy(warp, array)):
            message = f"a warp's shared {warp.access} takes {extra:.3g} extra passes, "
            message += "since its lanes meet in the same banks"
            saved = Effort(conflict_passes=e.conflict_passes * remedy.share_saved)
            yield Fix("bank-conflict", at, message, remedy.hint, _saving(saved), warp)


def _contention(series: Series, facts: Facts) -> Iterator[Fix]:
    blocks = series.geometry.blocks
    for at, e, warp in _by_line(series.spots):
        if e.queued_atomics > 2 * blocks:
            message = f"{e.queued_atomics:,.0f} atomic updates of one address take their turns"
            hint = "combine a block's values first, with shuffles or in shared memory, and let "
            hint += "one thread update each address"
            if series.is_triton:
                hint = "combine a program's values first, as with tl.sum, and update once"
            saved = _part(e, ("queued_atomics", "atomics"), 1 - blocks / e.queued_atomics)
            yield Fix("atomic-contention", at, message, hint, _saving(saved), warp)
        elif e.repeated_passes > e.shared_requests:
            alike = 1 + e.repeated_passes / e.shared_requests
            message = f"{alike:.0f} lanes of a warp update one shared address, and take their turns"
            hint = "combine the warp's values with shuffles first, and let one lane update it"
            saved = Effort(repeated_passes=e.repeated_passes)
            yield Fix("atomic-contention", at, message, hint, _saving(saved), warp)


def _divergence(series: Series, _: Facts) -> Iterator[Fix]:
    on_line = defaultdict(list)
    for spot in series.spots:
        on_line[spot.path[0]].append(spot.effort)
    saved, shares = {}, {}
    for at, efforts in on_line.items():
        idle = [e for e in efforts if e.divergent_instructions > 0.25 * e.instructions]
        if idle:
            e = Effort.sum(idle)
            shares[at] = share = e.divergent_instructions / e.instructions
            accesses = _part(Effort.sum(efforts), ("requests", *_SHARED), share)
            # The line's accesses lie in the branch only if most of its instructions do.
            is_in_branch = e.instructions > 0.5 * Effort.sum(efforts).instructions
            saved[at] = Effort.sum([_part(e, _INSTRUCTIONS, share), *[accesses] * is_in_branch])
    if saved:
        at = max(saved, key=lambda line: saved[line].instructions + saved[line].shared_requests)
        message = "a warp's lanes take different paths, so it runs each path in turn; "
        message += f"{shares[at]:.0%} of what it issues there would go if they kept together"
        hint = "give threads that take the same path neighbouring indices, so that whole warps "
        hint += "branch alike"
        yield Fix("divergence", at, message, hint, _saving(Effort.sum(saved.values())))


def _doubles(series: Series, facts: Facts) -> Iterator[Fix]:
    for at in dict.fromkeys(facts.doubles):
        count = facts.doubles.count(at)
        # A basic block is charged to its first line, which may come before the promotion.
        share = count / len(facts.doubles)
        if not (doubles := series.effort.double_instructions * share):
            continue
        message = f"{count} float operand{'s are' if count > 1 else ' is'} widened to double here"
        message += "; double runs at half of float's rate on an H100, and at 1/64 on a GeForce"
        hint = "end each constant with f, as in 0.5f, and call expf and not a double function"
        saved = Effort(float_instructions=-doubles, double_instructions=doubles)
        yield Fix("double-math", at, message, hint, _saving(saved))


def _needed(series: Series, facts: Facts) -> tuple[float, float]:
    """Return the bytes and flops that the work needs. A program's own counts must stand in."""
    e = series.effort
    flops = 64 * (e.float_instructions + e.double_instructions) + 2 * e.tensor_products
    return facts.needed or (e.dram_bytes_used, flops)


def _is_streaming(series: Series, facts: Facts) -> bool:
    """Tell whether the work is bound by memory, and not by arithmetic."""
    least, flops = _needed(series, facts)
    return flops * _BYTES_PER_FLOP < least


def _in_global(series: Series) -> list[tuple[Line, Effort, WarpAccess]]:
    lines = _by_line(series.spots)
    return [each for each in lines if each[2].space == "global" and each[2].access != "atomic"]


def _redundant(series: Series, facts: Facts) -> Iterator[Fix]:
    least, flops = _needed(series, facts)
    lines = {(at, warp.access): moved_bytes(e, warp.width) for at, e, warp in _in_global(series)}
    total, fair = sum(lines.values()), max(least, flops * _BYTES_PER_FLOP)
    if not least or total <= 1.75 * fair:
        return
    at, access = max(lines, key=lambda key: (lines[key], key[1] == "load", key[0].number))

    def change(e: Effort, geometry: Geometry) -> tuple[Effort, Geometry]:
        fewer = {name: getattr(e, name) * fair / total for name in (*_ACCESSES, *_WAITS)}
        # What the work needs must still come through L2 and DRAM.
        for name in ("l2_reads", "l2_writes", "dram_sectors"):
            fewer[name] = min(getattr(e, name), fair / 32)
        return e._replace(**fewer), geometry

    message = f"it moves {total / least:.1f} times the {least:,.0f} bytes that its work needs, "
    message += f"and {lines[at, access] / total:.0%} of that here"
    hint = "keep what is used again in registers or shared memory, and merge passes over the data"
    if series.is_triton:
        hint = "use larger blocks, keep what is used again in one, and merge passes over the data"
    yield Fix("redundant-traffic", at, message, hint, change)


def _narrow(series: Series, facts: Facts) -> Iterator[Fix]:
    lines = _in_global(series)
    narrow = [
        (at, e, warp)
        for at, e, warp in lines
        if warp.width <= 4 and not _is_scattered(e) and banks.is_one_run(warp)
    ]
    e = Effort.sum(e for _, e, _ in narrow)
    if not narrow or e.sectors <= 0.6 * series.effort.sectors or not _is_streaming(series, facts):
        return
    at, first, warp = max(narrow, key=lambda line: (line[1].sectors, line[2].access == "load"))
    kept = warp.width / 16
    saved = _saving(_part(e, ("requests", *_WAITS), 1 - kept))
    # A thread that had one element gets several, so there are fewer threads.
    blocks = series.geometry.blocks
    shrinks = first.requests <= 2 * blocks * series.geometry.warps
    if shrinks and blocks * kept < facts.card.processors:
        return

    def change(effort: Effort, g: Geometry) -> tuple[Effort, Geometry]:
        effort = saved(effort, g)[0]
        if not shrinks:
            return effort, g
        fewer = {name: getattr(effort, name) * kept for name in ("other_instructions", "barriers")}
        return effort._replace(**fewer), g._replace(blocks=math.ceil(g.blocks * kept))

    message = f"{e.sectors / series.effort.sectors:.0%} of its bytes move {warp.width} at a time "
    message += "for each thread, which keeps too few in flight to fill the bus"
    hint = "move 16 bytes at a time, as a float4 or uint4, and leave a scalar loop for the tail"
    if series.is_triton:
        hint = "give each thread 16 bytes: use a larger block or fewer warps, and keep sizes and "
        hint += "strides multiples of 16, so that the compiler can widen the accesses"
    yield Fix("narrow-access", at, message, hint, change, warp, _LEAST_FOR_THE_SAME_BYTES)


def _occupancy(series: Series, facts: Facts) -> Iterator[Fix]:
    card, threads, compiled = facts.card, series.threads, as_compiled(series, facts)[1]
    at = series.at if series.at.file else next((s.path[0] for s in series.spots), series.at)
    blocks, most_warps = compiled.blocks, card.threads_per_processor // 32
    requests_each = series.effort.requests / blocks / compiled.warps
    if blocks < card.processors / 8 and requests_each >= 64 and _is_streaming(series, facts):
        more = min(card.processors * compiled.resident, blocks * requests_each // 8)
        message = f"{blocks:.0f} block(s) do all of the work, on {card.processors} SMs"
        hint = "spread it over many blocks"
        yield Fix("occupancy", at, message, hint, lambda e, g: (e, g._replace(blocks=more)))
    elif threads <= 128 and blocks * threads > 256 * card.processors:

        def regroup(e: Effort, g: Geometry) -> tuple[Effort, Geometry]:
            idle = _part(e, ("requests", *_INSTRUCTIONS, *_WAITS), 1 - threads / 32 / g.warps)
            resident = min(most_warps // 8, max(1, g.resident * threads // 256))
            if g.resident == card.blocks_per_processor:
                resident = most_warps // 8
            fewer = math.ceil(g.blocks * threads / 256)
            e = _saving(idle)(e, g)[0]._replace(barriers=e.barriers * threads / 256)
            return e, Geometry(fewer, 8, resident, g.imbalance)

        message = f"it has {blocks:,.0f} blocks of only {threads} threads; an SM takes time to "
        message += f"start each, and holds at most {card.blocks_per_processor}"
        hint = "give each program more elements" if series.is_triton else "use 256 threads a block"
        if requests_each <= 16 or threads < 64:
            yield Fix("occupancy", at, message, hint, regroup)
    full = min(card.blocks_per_processor, most_warps // compiled.warps)
    if compiled.resident <= full / 2 and blocks > card.processors and _is_streaming(series, facts):
        limit = f"{series.shared_bytes:,} bytes of shared memory a block"
        if facts.resources and compiled.resident < series.geometry.resident:
            limit = f"{facts.resources.registers} registers a thread"
        message = f"with {limit}, its warps fill only "
        message += f"{compiled.resident * compiled.warps / most_warps:.0%} of an SM"
        hint = "use less of that, so that more blocks hide each other's waits"
        yield Fix("occupancy", at, message, hint, lambda e, g: (e, g._replace(resident=full)))


def _local_traffic(series: Series, facts: Facts) -> Effort:
    """Each word of a thread's local memory is taken to be written once and read once."""
    if not (r := facts.resources) or not (r.spilled_bytes or r.stack_bytes > 64):
        return Effort()
    words = r.stack_bytes / 4 * series.geometry.blocks * series.geometry.warps
    return Effort(requests=2 * words, lines=2 * words, l2_writes=4 * words)


def _spill(series: Series, facts: Facts) -> Iterator[Fix]:
    if (r := facts.resources) and any(local := _local_traffic(series, facts)):
        at = series.at if series.at.file else series.spots[0].path[0]
        message = f"each thread has {r.stack_bytes} bytes in local memory, which is DRAM; "
        message += f"{r.spilled_bytes} are spills from its {r.registers} registers"
        hint = "index local arrays only by constants (unroll their loops), or hold fewer values"
        yield Fix("spill", at, message, hint, _saving(local))
