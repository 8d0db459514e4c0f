"""The table from a PTX mnemonic to its model, which include/opkiln_sim/ptx.h declares.

A mnemonic matches a row only if the row lists every one of its words, so a form that the model does
not know is refused, and never run as if it were another.
"""

import functools
from typing import NamedTuple

from opkiln.sim.cuda.ptx.syntax import NotModelled


class Row(NamedTuple):
    """`operands` has a letter for each operand. Those after a space may be left out.

    d  a result, which may be `value|predicate`      D  a vector of results
    a  a value                                       A  a vector of values
    m  an address in brackets                        R  a vector that is updated in place
    t  a tensor map with its coordinates
    """

    starts: str  # the mnemonic's first word or words; several choices stand apart
    words: str  # the other words that it may have
    model: str
    operands: str
    arch: int = 0


_INTEGERS = "b8 b16 b32 b64 u8 u16 u32 u64 s8 s16 s32 s64"
_FLOATS = "f16 f16x2 bf16 bf16x2 f32 f64"
_NUMBERS = f"{_INTEGERS} {_FLOATS}"
_PAIRS = "u16x2 s16x2"
_ROUNDING = "rn rz rm rp ftz sat"
_COMPARISONS = "eq ne lt le gt ge lo ls hi hs equ neu ltu leu gtu geu num nan and or xor ftz"
_SHARED = "shared shared::cta shared::cluster"
_SPACES = f"global local const param {_SHARED}"
_ORDER = "weak relaxed acquire release acq_rel cta cluster gpu sys"
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last")
_HINTS = "L1::no_allocate L2::cache_hint L2::64B L2::128B L2::256B " + " ".join(
    f"{level}::{eviction}" for level in ("L1", "L2") for eviction in _EVICTIONS
)
_ACCESS = f"{_NUMBERS} {_SPACES} {_ORDER} {_HINTS} volatile mmio v2 v4"
_UPDATES = "add min max inc dec and or xor noftz"
_ATOMIC = f"{_NUMBERS} {_SPACES} {_ORDER} {_UPDATES} L2::cache_hint v2 v4 v8"
_BYTES = "mbarrier::complete_tx::bytes"
_BULK = f"global {_SHARED} L2::cache_hint"
_RANKS = "1d 2d 3d 4d 5d tile"
_MBARRIER = f"b64 {_SHARED} {_ORDER}"
_MATRIX = "sync aligned m8n8 x1 x2 x4 trans b16 shared shared::cta"
_MMA_TYPES = "f16 bf16 tf32 e4m3 e5m2 s8 u8 f32 s32 satfinite sync aligned"
_MMA_SHAPES = "m16n8k4 m16n8k8 m16n8k16 m16n8k32 m16n8k64 m8n8k16 m8n8k32"
_WGMMA_SHAPES = " ".join(f"m64n{n}k{k}" for n in range(8, 257, 8) for k in (8, 16, 32))
_BARRIER = "cta aligned"

ROWS = (
    # Moves. `lower` writes mov out itself.
    Row("mov", f"{_NUMBERS} pred", "", "da"),
    Row("cvta", f"to u32 u64 {_SPACES}", "cvta", "da"),
    Row("isspacep", f"global local {_SHARED}", "isspacep", "da"),
    Row("mapa", "shared::cluster u32 u64", "mapa", "daa", 90),
    Row("getctarank", "shared::cluster u32 u64", "getctarank", "da", 90),
    # Arithmetic.
    Row("add sub addc subc", f"{_INTEGERS} {_PAIRS} sat cc", "integer", "daa"),
    Row("mul mul24", f"{_INTEGERS} lo hi wide", "integer", "daa"),
    Row("mad madc mad24", f"{_INTEGERS} lo hi wide cc", "integer", "daaa"),
    Row("div rem min max", f"{_INTEGERS} {_PAIRS} relu", "integer", "daa"),
    Row("abs neg", _INTEGERS, "integer", "da"),
    Row("sad dp4a dp2a", f"{_INTEGERS} lo hi", "integer", "daaa"),
    Row("not cnot popc clz brev bfind", f"{_INTEGERS} pred shiftamt", "bitwise", "da"),
    Row("and or xor shl shr bmsk szext", f"{_INTEGERS} pred clamp wrap", "bitwise", "daa"),
    Row("bfe shf fns", f"{_INTEGERS} l r clamp wrap", "bitwise", "daaa"),
    Row("prmt", "b32 f4e b4e rc8 ecl ecr rc16", "bitwise", "daaa"),
    Row("bfi lop3", "b32 b64", "bitwise", "daaaa"),
    Row("add sub mul div", f"{_FLOATS} {_ROUNDING} approx full", "floating", "daa"),
    Row("fma mad", f"{_FLOATS} {_ROUNDING} relu", "floating", "daaa"),
    Row("min max copysign", f"{_FLOATS} ftz NaN", "floating", "daa"),
    Row("abs neg rcp sqrt rsqrt", f"{_FLOATS} {_ROUNDING} approx", "floating", "da"),
    Row("ex2 lg2 sin cos tanh", f"{_FLOATS} ftz approx", "floating", "da"),
    Row("testp", "f32 f64 finite infinite number notanumber normal subnormal", "testp", "da"),
    Row("set setp", f"{_NUMBERS} {_COMPARISONS}", "compare", "daa a"),
    Row("selp slct", _NUMBERS, "select", "daaa"),
    Row(
        "cvt",
        f"{_NUMBERS} {_ROUNDING} tf32 e4m3x2 e5m2x2 rna rni rzi rmi rpi relu satfinite",
        "cvt",
        "da a",
    ),
    # Memory.
    Row("ld ldu", f"{_ACCESS} nc ca cg cs lu cv", "load", "Dm a"),
    Row("st", f"{_ACCESS} wb cg cs wt", "store", "mA a"),
    Row("atom", f"{_ATOMIC} exch cas", "atom", "DmA aa"),
    Row("red", _ATOMIC, "red", "mA a"),
    Row("membar", "cta gl sys", "fence", ""),
    Row("fence.proxy.async", f"global {_SHARED}", "fence_proxy", "", 90),
    Row("fence.mbarrier_init", "release cluster", "nothing", "", 90),
    Row("fence", f"sc {_ORDER}", "fence", ""),
    Row("prefetch prefetchu", f"{_SPACES} {_HINTS} L1 L2 tensormap", "nothing", "m"),
    Row("createpolicy.fractional", f"{_HINTS} b64", "nothing", "d a", 80),
    # Warps. The word sync may stand anywhere, and the old forms without it lack the last operand.
    Row("shfl", "sync up down bfly idx b32", "shfl", "daaaa"),
    Row("vote", "sync all any uni ballot pred b32", "vote", "daa"),
    Row("match", "sync any all b32 b64", "match", "daa"),
    Row("redux", "sync add min max and or xor u32 s32 b32", "redux", "daa", 80),
    Row("activemask", "b32", "activemask", "d"),
    Row("elect.sync", "", "elect", "da", 90),
    # Barriers and control.
    Row("bar.warp.sync", "", "bar_warp", "a"),
    Row("barrier.cluster", f"arrive wait aligned {_ORDER}", "barrier_cluster", "", 90),
    Row("bar barrier", f"{_BARRIER} sync arrive", "bar", "a a"),
    Row("bar barrier", f"{_BARRIER} red popc and or u32 pred", "bar_red", "daa a"),
    Row("mbarrier.init", _MBARRIER, "mbarrier_init", "ma", 80),
    Row("mbarrier.inval", _MBARRIER, "mbarrier_inval", "m", 80),
    Row(
        "mbarrier.arrive mbarrier.arrive_drop",
        f"{_MBARRIER} expect_tx noComplete",
        "mbarrier_arrive",
        "dm a",
        80,
    ),
    Row("mbarrier.expect_tx mbarrier.complete_tx", _MBARRIER, "mbarrier_bytes", "ma", 90),
    Row("mbarrier.test_wait", f"{_MBARRIER} parity", "mbarrier_wait", "dma", 80),
    Row("mbarrier.try_wait", f"{_MBARRIER} parity", "mbarrier_wait", "dma a", 90),
    Row("mbarrier.pending_count", "b64", "mbarrier_pending_count", "da", 80),
    Row("bra", "uni", "", "a"),
    Row("nanosleep", "u32", "nanosleep", "a"),
    Row("exit", "", "exit", ""),
    Row("trap brkpt", "", "trap", ""),
    Row("setmaxnreg", "inc dec sync aligned u32", "nothing", "a", 90),
    Row("griddepcontrol", "launch_dependents wait", "nothing", "", 90),
    # Copies in the background.
    Row("cp.async.ca cp.async.cg", f"global {_SHARED} {_HINTS}", "cp_async", "mma aa", 80),
    Row("cp.async.commit_group", "", "cp_async_commit", "", 80),
    Row("cp.async.wait_group cp.async.wait_all", "", "cp_async_wait", " a", 80),
    Row("cp.async.mbarrier.arrive", f"{_MBARRIER} noinc", "cp_async_arrive", "m", 80),
    Row("st.async", f"{_NUMBERS} {_SHARED} {_BYTES} weak v2 v4", "st_async", "mAm", 90),
    Row("cp.async.bulk.commit_group", "", "bulk_commit", "", 90),
    Row("cp.async.bulk.wait_group", "read", "bulk_wait", "a", 90),
    Row("cp.async.bulk.prefetch.tensor", f"{_BULK} {_RANKS} L2", "nothing", "t a", 90),
    Row("cp.async.bulk.prefetch", f"{_BULK} L2", "nothing", "ma a", 90),
    Row(
        "cp.async.bulk.tensor cp.reduce.async.bulk.tensor",
        f"{_BULK} {_RANKS} {_UPDATES} bulk_group",
        "tensor_store",
        "tm a",
        90,
    ),
    Row(
        "cp.async.bulk.tensor",
        f"{_BULK} {_RANKS} {_BYTES} multicast::cluster",
        "tensor_load",
        "mtm aa",
        90,
    ),
    Row(
        "cp.async.bulk cp.reduce.async.bulk",
        f"{_BULK} {_NUMBERS} {_UPDATES} bulk_group",
        "bulk_store",
        "mma a",
        90,
    ),
    Row("cp.async.bulk", f"{_BULK} {_BYTES} multicast::cluster", "bulk_load", "mmam aa", 90),
    # Tensor cores.
    Row("ldmatrix", _MATRIX, "ldmatrix", "Dm"),
    Row("stmatrix", _MATRIX, "stmatrix", "mA", 90),
    Row("movmatrix", _MATRIX, "movmatrix", "da"),
    Row("mma", f"{_MMA_TYPES} {_MMA_SHAPES} row col s4 u4 f64", "mma", "DAAA"),
    Row("mma", "sync aligned m8n8k4 row col f64", "mma", "DAAA"),
    Row("wgmma.fence", "sync aligned", "wgmma_fence", "", 90),
    Row("wgmma.commit_group", "sync aligned", "wgmma_commit", "", 90),
    Row("wgmma.wait_group", "sync aligned", "wgmma_wait", "a", 90),
    Row("wgmma.mma_async", f"{_MMA_TYPES} {_WGMMA_SHAPES}", "wgmma", "RAaa aaaa", 90),
)

# Some words need a newer card than their instruction does.
_ARCH_OF_WORDS = {
    80: "bf16 bf16x2 tf32 NaN relu m16n8k4 m16n8k16 m16n8k32 m16n8k64 m8n8k4",
    89: "e4m3 e5m2 e4m3x2 e5m2x2",
    90: f"shared::cluster cluster expect_tx tensormap {_PAIRS}",
}

SPECIAL_REGISTERS = frozenset(
    f"%{name}{axis}"
    for names, axes in (
        ("tid ntid ctaid nctaid clusterid nclusterid cluster_ctaid cluster_nctaid", ".x .y .z"),
        ("lanemask", "_eq _lt _le _gt _ge"),
        ("laneid warpid nwarpid smid nsmid cluster_ctarank cluster_nctarank", ""),
        ("clock clock64 globaltimer globaltimer_lo globaltimer_hi is_explicit_cluster", ""),
        ("dynamic_smem_size total_smem_size reserved_smem_offset_1 envreg1 envreg2", ""),
    )
    for name in names.split()
    for axis in axes.split() or [""]
)


@functools.cache
def row_of(mnemonic: str) -> Row:
    """Return the first row that has the mnemonic, with the oldest architecture that runs it."""
    for row in _rows_by_opcode().get(mnemonic.partition(".")[0], ()):
        for start in row.starts.split():
            words = {*mnemonic.removeprefix(start).split(".")[1:]}
            if f"{mnemonic}.".startswith(f"{start}.") and words <= _words_in(row.words):
                newer = (arch for arch, text in _ARCH_OF_WORDS.items() if words & _words_in(text))
                return row._replace(arch=max([row.arch, *newer]))
    raise NotModelled(f"the PTX instruction {mnemonic}, which the simulator does not model")


@functools.cache
def _words_in(text: str) -> frozenset[str]:
    return frozenset(text.split())


@functools.cache
def _rows_by_opcode() -> dict[str, list[Row]]:
    rows: dict[str, list[Row]] = {}
    for row in ROWS:
        for opcode in {start.partition(".")[0] for start in row.starts.split()}:
            rows.setdefault(opcode, []).append(row)
    return rows
