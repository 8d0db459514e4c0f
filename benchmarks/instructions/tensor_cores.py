"""mma.sync and wgmma. On whole numbers every sum is exact, so the bits must be equal."""

from collections.abc import Iterator
from itertools import product

from instructions.case import Case, bits_of, vector

_SWIZZLE_MODES = {16: 0, 32: 3, 64: 2, 128: 1}  # by the bytes in a row of the swizzle's atom
_COLUMNS = 32


def _kind(type_name: str, manner: str = "whole") -> str:
    if type_name == "s32":
        return "s32:-9999..9999"
    return "b32" if type_name[0] in "su" else f"{type_name}:{manner}"


def _mma(m: int, k: int, total: str, a: str, b: str, manner: str = "whole") -> Case:
    size = "l" if a == "f64" else "r"
    counts = [
        max(elements * min(bits_of(t), 32) // 1024, 1)
        for elements, t in ((m * k, a), (k * 8, b), (m * 8, total))
    ]
    fragments = (vector(size, count, sum(counts[:i])) for i, count in enumerate(counts))
    mnemonic = f"mma.sync.aligned.m{m}n8k{k}.row.col.{total}.{a}.{b}.{total}"
    return Case(
        f"{mnemonic} {manner}",
        f"{mnemonic} {vector(size.upper(), counts[2])}, {', '.join(fragments)};",
        [
            _kind(t, manner)
            for t, count in zip((a, b, total), counts, strict=True)
            for _ in range(count)
        ],
        total,
        tolerance=1e-5 * (manner != "whole"),
    )


def mma() -> Iterator[Case]:
    for t, depths in {"f16": (8, 16), "bf16": (8, 16), "tf32": (4, 8)}.items():
        for k, manner in product(depths, ("whole", "normal")):
            yield _mma(16, k, "f32", t, t, manner)
    yield from (_mma(16, k, "f16", "f16", "f16") for k in (8, 16))
    yield from (_mma(16, 32, "f32", a, b) for a, b in product(("e4m3", "e5m2"), repeat=2))
    for bits, (m, k) in product((8, 4), ((8, 128), (16, 128), (16, 256))):
        for a, b in ("ss", "uu", "su"):
            yield _mma(m, k // bits, "s32", f"{a}{bits}", f"{b}{bits}")
    yield from (_mma(m, k, "f64", "f64", "f64") for m, k in ((8, 4), (16, 4), (16, 8), (16, 16)))


def _descriptor(span: int, is_transposed: bool) -> int:
    """Return a descriptor's strides and swizzle, for atoms that lie one after another."""
    leading, stride = (128, 256) if span == 16 else (16 * span if is_transposed else 16, 8 * span)
    return leading // 16 << 16 | stride // 16 << 32 | _SWIZZLE_MODES[span] << 62


def _wgmma(
    total: str,
    t: str,
    span: int = 128,
    transposed: bool = False,
    from_registers: bool = False,
    flags: str = "1, 1, 1",
) -> Case:
    """`flags` say whether it accumulates, and give the signs of a and b."""
    count, layout = _COLUMNS * bits_of(total) // 64, _descriptor(span, transposed)
    mnemonic = f"wgmma.mma_async.sync.aligned.m64n{_COLUMNS}k{256 // bits_of(t)}.{total}.{t}.{t}"
    accumulates, _, signs = flags.partition(", ")
    rest = [signs] * (total != "s32") + [str(int(transposed))] * (bits_of(t) == 16) * (
        2 - from_registers
    )
    a = vector("r", 4, count) if from_registers else "x"
    operands = ", ".join([vector("R", count), a, "y", "p", *rest])
    start = " ".join(f"mov.b32 $R{i}, $r{i};" for i in range(count))
    # a is the first half of the tile, and b the second.
    multiply = (
        "shr.u32 t, $tile, 4; and.b32 t, t, 0x3fff; cvt.u64.u32 x, t;"
        f"or.b64 x, x, {layout:#x}; add.u64 y, x, 512; setp.ne.u32 p, {accumulates}, 0;"
        f"wgmma.fence.sync.aligned; {mnemonic} {operands};"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    )
    name = f"{mnemonic} ({flags}), span {span}" + ", transposed" * transposed
    return Case(
        name + ", a in registers" * from_registers,
        f"{start}\n{multiply}",
        [_kind(total)] * count + [_kind(t)] * 4,
        total,
        _kind(t),
    )


def wgmma() -> Iterator[Case]:
    for span, transposed in product(_SWIZZLE_MODES, (False, True)):
        yield _wgmma("f32", "bf16", span, transposed)
    yield _wgmma("f32", "bf16", transposed=True, from_registers=True)
    types = [("f16", "f16"), ("s32", "s8"), ("s32", "u8")]
    for total, t in (*types, *product(["f32"], ("f16", "tf32", "e4m3", "e5m2"))):
        yield from (_wgmma(total, t, from_registers=each) for each in (False, True))
    yield from (_wgmma("f32", "f16", flags=flags) for flags in ("0, 1, 1", "1, -1, 1", "1, -1, -1"))
