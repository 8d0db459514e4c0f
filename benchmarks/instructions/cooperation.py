"""The instructions that involve memory or other threads."""

from collections.abc import Iterator
from itertools import product

from instructions.case import Case, letter, vector

_FIRST = "setp.eq.u32 q, $thread, 0;"  # It makes q true in the block's first thread.
_WAIT = "again: mbarrier.try_wait.parity.shared.b64 p, [$barrier], 0; @!p bra again;"
_BYTES = "mbarrier::complete_tx::bytes"
_AS_NUMBER = "selp.u32 $R1, 1, 0, p;"


def _expecting(count: int) -> str:
    """Every thread arrives at the mbarrier, and the first makes it expect this many bytes."""
    return (
        f"{_FIRST} @q mbarrier.arrive.expect_tx.shared.b64 x, [$barrier], {count};"
        "@!q mbarrier.arrive.shared.b64 x, [$barrier];"
    )


def warps() -> Iterator[Case]:
    for mode, segment in product(("up", "down", "bfly", "idx"), (0, 0x1800)):
        bounds = segment | (0 if mode == "up" else 31)
        ptx = f"shfl.sync.{mode}.b32 $R0|p, $r0, $r1, {bounds}, -1; {_AS_NUMBER}"
        yield Case(f"shfl.{mode} {bounds:#x}", ptx, ["b32", "u32:0..31"])
    for mode, sign in product(("all", "any", "uni"), ("", "!")):
        ptx = f"setp.ne.u32 q, $r0, 0; vote.sync.{mode}.pred p, {sign}q, -1; selp.u32 $R0, 1, 0, p;"
        yield Case(f"vote.{mode} {sign}q", ptx, ["u32:0..40"])
    yield Case("vote.ballot", "setp.lt.s32 q, $r0, 0; vote.sync.ballot.b32 $R0, q, -1;", ["s32"])
    yield Case("match.any", "match.any.sync.b64 $R0, $l0, -1;", ["u64:0..5"])
    ptx = f"shr.u32 t, $r0, 6; match.all.sync.b32 $R0|p, t, -1; {_AS_NUMBER}"
    yield Case("match.all", ptx, ["u32:0..64"])
    for form in (
        "add.s32",
        "min.s32",
        "min.u32",
        "max.s32",
        "max.u32",
        "and.b32",
        "or.b32",
        "xor.b32",
    ):
        # Over 32 lanes, any bits would always give all zeros or all ones.
        kind = {"and.b32": "s32:-2000..-1", "or.b32": "u32:0..2000"}.get(form, form[-3:])
        yield Case(f"redux.{form}", f"redux.sync.{form} $R0, $r0, -1;", [kind])
    yield Case("activemask", "bar.warp.sync -1; activemask.b32 $R0;")
    yield Case("elect", f"elect.sync $R0|p, -1; {_AS_NUMBER}")
    yield Case("movmatrix", "movmatrix.sync.aligned.m8n8.trans.b16 $R0, $r0;", ["b32"])
    masks = (f"lanemask_{test}" for test in ("eq", "lt", "le", "gt", "ge"))
    for name in ("tid.x", "ntid.x", "ctaid.x", "nctaid.x", "laneid", *masks):
        yield Case(f"%{name}", f"mov.u32 $R0, %{name};")


def loads_and_stores() -> Iterator[Case]:
    for space, t in product(("global", "shared"), ("s8", "u8", "s16", "u32", "s32", "b64")):
        yield Case(f"ld.{space}.{t}", f"ld.{space}.{t} $L0, [${space}+8];")
        yield Case(f"st.{space}.{t}", f"st.{space}.{t} [${space}+8], $l0;", ["b64"])
    for hint in ("nc", "cg", "cs", "lu", "cv", "nc.L1::no_allocate.L2::128B", "acquire.gpu"):
        yield Case(f"ld.{hint}", f"ld.global.{hint}.v4.b32 {vector('R', 4)}, [$global+16];")
    for hint in ("wb", "cg", "cs", "wt", "release.gpu"):
        yield Case(f"st.{hint}", f"st.global.{hint}.v2.b64 [$global], {{$l0, $l1}};", ["b64"] * 2)
    ptx = (
        "createpolicy.fractional.L2::evict_last.b64 x, 1.0; prefetch.global.L2 [$global];"
        "membar.gl; nanosleep.u32 1; ld.global.L2::cache_hint.b64 $L0, [$global], x;"
    )
    yield Case("cache policy", ptx)
    yield Case("cvta.shared", "cvt.u64.u32 x, $shared; cvta.shared.u64 y, x; ld.b64 $L0, [y];")
    yield Case("cvta.to.shared", "cvta.to.shared.u64 x, $generic; ld.shared.b64 $L0, [x];")
    for space, place in product(("global", "shared", "local"), ("global", "generic")):
        yield Case(
            f"isspacep.{space} {place}", f"isspacep.{space} p, ${place}; selp.u32 $R0, 1, 0, p;"
        )
    for count, flag in product((1, 2, 4), ("", ".trans")):
        form = f"sync.aligned.m8n8.x{count}{flag}.shared.b16"
        yield Case(f"ldmatrix.{form}", f"ldmatrix.{form} {vector('R', count)}, [$shared+16];")
        yield Case(
            f"stmatrix.{form}", f"stmatrix.{form} [$shared], {vector('r', count)};", ["b32"] * count
        )


def atomics() -> Iterator[Case]:
    forms = [
        *product(("add", "min", "max"), ("u32", "s32", "u64")),
        *product(("and", "or", "xor", "exch"), ("b32", "b64")),
        *product(("inc", "dec"), ("u32",)),
        *product(("add",), ("f32", "f64")),
        *product(("add.noftz",), ("f16", "f16x2", "bf16", "bf16x2")),
    ]
    for space, (update, t) in product(("global", "shared"), forms):
        form, size = f"{space}.{update}.{t}", letter(t)
        yield Case(
            f"atom.{form}", f"atom.{form} ${size.upper()}0, [${space}], ${size}0;", [t], t, t
        )
        if update != "exch" and space == "global":
            yield Case(f"red.{form}", f"red.{form} [$global], ${size}0;", [t], t, t)
    for t in ("b16", "b32", "b64"):
        size, few = letter(t), f"{t}:0..2"
        ptx = f"atom.global.cas.{t} ${size.upper()}0, [$global], ${size}0, ${size}1;"
        yield Case(f"atom.cas.{t}", ptx, [few, t], t, few)
    ptx = f"red.global.add.v4.f32 [$global], {vector('r', 4)};"
    yield Case("red.add.v4.f32", ptx, ["f32"] * 4, "f32", "f32")


def barriers() -> Iterator[Case]:
    put, get = "st.shared.b64 [$shared], $l0;", "ld.shared.b64 $L0, [$tile+8192];"
    yield Case("bar.sync", f"{put} bar.sync 1, 128; {get}", ["b64"])
    ptx = f"{put} setp.lt.u32 p, $thread, 64; @!p bar.arrive 2, 128; @p bar.sync 2, 128; @p {get}"
    yield Case("bar.arrive", ptx, ["b64"])
    yield Case("bar.red.popc", "setp.lt.s32 q, $r0, 0; bar.red.popc.u32 $R0, 0, q;", ["s32"])
    for logic, sign in product(("and", "or"), ("", "!")):
        ptx = f"setp.ne.u32 q, $r0, 0; bar.red.{logic}.pred p, 0, {sign}q; selp.u32 $R0, 1, 0, p;"
        yield Case(f"bar.red.{logic} {sign}q", ptx, ["u32:0..200"])
    for arrive, wait in (("arrive", "test_wait"), ("arrive_drop", "try_wait")):
        ptx = (
            f"{put} mbarrier.{arrive}.shared.b64 x, [$barrier];"
            f"again: mbarrier.{wait}.shared.b64 p, [$barrier], x; @!p bra again; {get}"
        )
        yield Case(f"mbarrier.{arrive} and {wait}", ptx, ["b64"])
    ptx = (
        f"{_FIRST} @q mbarrier.arrive.noComplete.shared.b64 x, [$barrier], $r0;"
        "@q mbarrier.arrive.noComplete.shared.b64 x, [$barrier], 1;"
        "@q mbarrier.pending_count.b64 $R0, x; @q mbarrier.inval.shared.b64 [$barrier];"
    )
    yield Case("mbarrier.pending_count", ptx, ["u32:1..100"])
    ptx = (
        f"{_expecting(64)} @q mbarrier.test_wait.parity.shared.b64 p, [$barrier], 0;"
        f"@q selp.u32 $R0, 1, 2, p; @q mbarrier.complete_tx.shared.b64 [$barrier], 64; {_WAIT}"
    )
    yield Case("mbarrier.complete_tx", ptx)
    remote = "mapa.shared::cluster.u32 t, $shared, $peer;"
    ptx = f"{remote} ld.shared::cluster.b64 $L0, [t]; getctarank.shared::cluster.u32 $R1, t;"
    yield Case("mapa", ptx)
    yield Case("mapa of a pointer", "mapa.u64 x, $generic, $peer; st.b64 [x], $l0;", ["b64"])
    ptx = (
        f"{_expecting(512)} {remote} mapa.shared::cluster.u32 u, $barrier, $peer;"
        f"st.async.shared::cluster.{_BYTES}.b32 [t], $r0, [u]; {_WAIT}"
    )
    yield Case("st.async", ptx, ["b32"])
    for name in (
        "cluster_ctarank",
        "cluster_nctarank",
        "cluster_ctaid.x",
        "clusterid.y",
        "nclusterid.x",
    ):
        yield Case(f"%{name}", f"mov.u32 $R0, %{name};")


def copies() -> Iterator[Case]:
    for level, size in (("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)):
        ptx = (
            f"cp.async.{level}.shared.global [$shared], [$global], {size}, $r0;"
            "cp.async.commit_group; cp.async.wait_group 0;"
        )
        yield Case(f"cp.async.{level} {size}", ptx, [f"u32:0..{size}"])
    ptx = (
        "cp.async.cg.shared.global [$shared], [$global], 16;"
        f"cp.async.mbarrier.arrive.noinc.shared.b64 [$barrier]; {_WAIT}"
    )
    yield Case("cp.async.mbarrier.arrive", ptx)

    load = f"shared::cluster.global.{_BYTES}"
    ptx = f"{_expecting(4112)} @q cp.async.bulk.{load} [$tile+32], [$globals+48], 4112, [$barrier];"
    yield Case("cp.async.bulk to shared", ptx + _WAIT)
    for row in (8, -8, 96):  # The last two boxes lie partly outside the tensor.
        box = f"[$tile+1024], [$map, {{0, {row}, $block}}], [$barrier]"
        ptx = f"{_expecting(8192)} @q cp.async.bulk.tensor.3d.{load} {box}; {_WAIT}"
        yield Case(f"TMA load at row {row}", ptx)
    ptx = (
        f"{_expecting(8192)} setp.eq.and.u32 q, $peer, 1, q; @q cp.async.bulk.tensor.3d.{load}"
        f".multicast::cluster [$tile], [$map, {{0, 8, $block}}], [$barrier], $h0; {_WAIT}"
    )
    yield Case("TMA multicast", ptx, ["u16:3..3"])

    store, done = (
        "global.shared::cta.bulk_group",
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;",
    )
    yield Case("cp.async.bulk to global", f"cp.async.bulk.{store} [$global], [$shared], 48; {done}")
    for update, t in (
        ("add", "u32"),
        ("min", "s32"),
        ("add", "f64"),
        ("add.noftz", "bf16"),
        ("max", "f16"),
    ):
        ptx = f"cp.reduce.async.bulk.{store}.{update}.{t} [$global], [$shared], 64; {done}"
        yield Case(f"cp.reduce.async.bulk.{update}.{t}", ptx, (), t, t)
    for row in (8, 96):
        box = f"[$map, {{0, {row}, $block}}], [$tile]"
        yield Case(
            f"TMA store at row {row}", f"{_FIRST} @q cp.async.bulk.tensor.3d.{store} {box}; {done}"
        )
