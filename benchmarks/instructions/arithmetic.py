"""The instructions that a thread computes alone, from registers."""

from collections.abc import Iterator
from itertools import product

from instructions.case import Case, letter, simple

ROUNDINGS = ("rn", "rz", "rm", "rp")
HALVES = ("f16", "f16x2", "bf16", "bf16x2")
COUNT = "u32:0..70"  # Some shifts and fields go past the register's end.


def integers() -> Iterator[Case]:
    for t in ("s16", "u16", "s32", "u32", "s64", "u64"):
        for opcode in ("add", "sub", "mul.lo", "mul.hi", "min", "max"):
            yield simple(f"{opcode}.{t}", t, t, t)
        for opcode in ("mad.lo", "mad.hi", "sad"):
            yield simple(f"{opcode}.{t}", t, t, t, t)
        for opcode in ("div", "rem"):
            yield simple(f"{opcode}.{t}", t, t, f"{t}:1..3000")
    for t in ("s32", "u32"):
        yield simple(f"mul.wide.{t}", "b64", t, t)
        yield simple(f"mad.wide.{t}", "b64", t, t, "b64")
        for half in ("lo", "hi"):
            yield simple(f"mul24.{half}.{t}", t, t, t)
            yield simple(f"mad24.{half}.{t}", t, t, t, t)
        for opcode, other in product(("dp4a", "dp2a.lo", "dp2a.hi"), ("s32", "u32")):
            yield simple(f"{opcode}.{t}.{other}", t, t, t, t)
    for opcode, t in product(("abs", "neg"), ("s16", "s32", "s64")):
        yield simple(f"{opcode}.{t}", t, t)
    for opcode in ("add.sat", "sub.sat", "min.relu", "max.relu"):
        yield simple(f"{opcode}.s32", "s32", "s32", "s32")
    for opcode, t in product(("add", "min", "max"), ("s16x2", "u16x2")):
        yield simple(f"{opcode}.{t}", t, t, t)
    for first, second in (("add", "addc"), ("sub", "subc")):
        ptx = f"{first}.cc.u32 t, $r0, $r1; {second}.cc.u32 u, $r2, $r3; {second}.u32 $R0, t, u;"
        yield Case(second, ptx, ["u32"] * 4)
    ptx = "mad.lo.cc.u32 t, $r0, $r1, $r2; madc.hi.u32 $R0, $r0, $r1, t;"
    yield Case("madc", ptx, ["u32"] * 3)


def bit_fields() -> Iterator[Case]:
    for t in ("b16", "b32", "b64"):
        yield from (simple(f"{opcode}.{t}", t, t, t) for opcode in ("and", "or", "xor"))
        yield from (simple(f"{opcode}.{t}", t, t) for opcode in ("not", "cnot", "mov"))
        yield simple(f"shl.{t}", t, t, COUNT)
    for t in ("b32", "b64"):
        yield from (simple(f"{opcode}.{t}", "u32", t) for opcode in ("popc", "clz"))
        yield simple(f"brev.{t}", t, t)
        yield simple(f"bfi.{t}", t, t, t, COUNT, COUNT)
    for t in ("s32", "u32", "s64", "u64"):
        yield simple(f"shr.{t}", t, t, COUNT)
        yield simple(f"bfe.{t}", t, t, COUNT, COUNT)
        yield from (simple(f"{opcode}.{t}", "u32", t) for opcode in ("bfind", "bfind.shiftamt"))
    for mode in ("clamp", "wrap"):
        yield from (simple(f"shf.{way}.{mode}.b32", "b32", "b32", "b32", COUNT) for way in "lr")
        yield from (simple(f"szext.{mode}.{t}", t, t, COUNT) for t in ("s32", "u32"))
        yield simple(f"bmsk.{mode}.b32", "b32", COUNT, COUNT)
    for mode in ("", ".f4e", ".b4e", ".rc8", ".ecl", ".ecr", ".rc16"):
        yield simple(f"prmt.b32{mode}", "b32", "b32", "b32", "b32")
    for table in (0xEA, 0x96, 0x1B):
        yield Case(f"lop3 {table:#x}", f"lop3.b32 $R0, $r0, $r1, $r2, {table};", ["b32"] * 3)
    yield simple("fns.b32", "b32", "b32", "u32:0..31", "s32:-8..8")
    yield Case("mov of vectors", "mov.b64 {t, u}, $l0; mov.b64 $L0, {u, t};", ["b64"])


def floats() -> Iterator[Case]:
    arities = {"add": 2, "sub": 2, "mul": 2, "fma": 3, "mad": 3, "div": 2, "rcp": 1, "sqrt": 1}
    for opcode, arity in arities.items():
        for mode, t in product(ROUNDINGS, ("f32", "f64")):
            yield simple(f"{opcode}.{mode}.{t}", t, *[t] * arity)
        yield simple(f"{opcode}.rn.ftz.f32", "f32", *["f32"] * arity)
    for opcode in ("add", "sub", "mul", "fma"):
        yield from (simple(f"{opcode}.rn.{t}", t, *[t] * arities[opcode]) for t in HALVES)
        for flag, t in (("sat", "f32"), ("sat", "f16x2"), ("ftz", "f16x2")):
            yield simple(f"{opcode}.rn.{flag}.{t}", t, *[t] * arities[opcode])
    yield from (simple(f"fma.rn.relu.{t}", t, t, t, t) for t in HALVES)
    for t in ("f32", "f64", *HALVES):
        yield from (simple(f"{opcode}.{t}", t, t) for opcode in ("abs", "neg"))
        for opcode in ("min", "max", *["min.NaN", "max.NaN"] * (t != "f64")):
            yield simple(f"{opcode}.{t}", t, t, t)
    # The sign of a NaN does not pass through a double, so the first operand is a number.
    yield from (simple(f"copysign.{t}", t, f"{t}:normal", t) for t in ("f32", "f64"))


def approximations() -> Iterator[Case]:
    """Each tolerance is a little over the error that the PTX manual allows."""
    x = "f32:positive"
    for opcode in ("rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos"):
        for flag in ("", ".ftz"):
            yield simple(f"{opcode}.approx{flag}.f32", "f32", x, tolerance=2**-19)
    yield from (
        simple(f"div.{way}.f32", "f32", x, x, tolerance=2**-21) for way in ("approx", "full")
    )
    yield simple("tanh.approx.f32", "f32", "f32:normal", tolerance=2**-10)
    for t in HALVES:
        flag, error = (".ftz", 2**-6) if t[0] == "b" else ("", 2**-9)
        yield simple(f"tanh.approx.{t}", t, f"{t}:normal", tolerance=error)
        yield simple(f"ex2.approx{flag}.{t}", t, f"{t}:normal", tolerance=error)
    for mnemonic in ("rcp.approx.ftz.f64", "rsqrt.approx.f64"):
        yield simple(mnemonic, "f64", "f64:positive", tolerance=2**-18)


def _predicate(mnemonic: str, *inputs: str) -> Case:
    operands = ", ".join(f"${letter(kind)}{i}" for i, kind in enumerate(inputs))
    return Case(mnemonic, f"{mnemonic} p, {operands}; selp.u32 $R0, 1, 0, p;", inputs)


def comparisons() -> Iterator[Case]:
    ordered = ("eq", "ne", "lt", "le", "gt", "ge")
    for test, t in product(ordered, ("s32", "u64")):
        yield _predicate(f"setp.{test}.{t}", t, t)
    yield from (_predicate(f"setp.{test}.u32", "u32", "u32") for test in ("lo", "ls", "hi", "hs"))
    for test in (*ordered, *(f"{each}u" for each in ordered), "num", "nan"):
        yield from (_predicate(f"setp.{test}.{t}", t, t) for t in ("f32", "f64", "f16", "bf16"))
        yield simple(f"set.{test}.f16x2.f16x2", "b32", "f16x2", "f16x2")
    yield _predicate("setp.eq.ftz.f32", "f32", "f32")
    yield from (simple(f"set.lt.{to}.f32", to, "f32", "f32") for to in ("u32", "f32"))
    yield simple("set.le.u32.bf16x2", "u32", "bf16x2", "bf16x2")
    both = "selp.u32 $R0, 1, 0, p; selp.u32 $R1, 1, 0, q;"
    yield Case("setp.lt.f16x2", f"setp.lt.f16x2 p|q, $r0, $r1; {both}", ["f16x2"] * 2)
    for logic in ("and", "or", "xor"):
        ptx = f"setp.lt.s32 q, $r2, 0; setp.gt.{logic}.s32 p|q, $r0, $r1, !q; {both}"
        yield Case(f"setp.gt.{logic}", ptx, ["s32"] * 3)
    for test in ("finite", "infinite", "number", "notanumber", "normal", "subnormal"):
        yield from (_predicate(f"testp.{test}.{t}", t) for t in ("f32", "f64"))
    yield from (simple(f"slct.b32.{t}", "b32", "b32", "b32", t) for t in ("s32", "f32"))


def _cvt(flags: str, to: str, source: str, count: int = 1) -> Case:
    return simple(".".join(filter(None, ["cvt", flags, to, source])), to, *[source] * count)


def integer_conversions() -> Iterator[Case]:
    for to, source in product(("s8", "u8", "s16", "u32", "s32"), ("s64", "u64")):
        yield from (_cvt(flag, to, source) for flag in ("", "sat"))
    yield from (_cvt("", "s64", source) for source in ("s8", "u8", "s16", "u32", "s32"))
    for mode, whole in product(ROUNDINGS, ("s32", "u32", "s64", "u64")):
        for real in ("f16", "bf16", "f32", "f64"):
            yield from (_cvt(f"{mode}i", whole, real), _cvt(mode, real, whole))
    yield from (_cvt("rzi", to, "f32") for to in ("s8", "u8", "s16", "u16"))


def float_conversions() -> Iterator[Case]:
    for mode in ROUNDINGS:
        yield from (_cvt(mode, *pair) for pair in product(("f16", "bf16"), ("f32", "f64")))
        yield _cvt(mode, "f32", "f64")
        yield from (_cvt(f"{mode}i", t, t) for t in ("f16", "bf16", "f32", "f64"))
    yield from (_cvt("", *pair) for pair in product(("f32", "f64"), ("f16", "bf16")))
    yield from (_cvt(flag, "f64", "f32") for flag in ("", "ftz"))
    yield from (_cvt(flag, "f32", "f32") for flag in ("sat", "ftz"))
    for flags, to in product(("rn", "rz", "rn.relu", "rn.satfinite"), ("f16x2", "bf16x2")):
        yield _cvt(flags, to, "f32", 2)
    yield from (_cvt(mode, "tf32", "f32") for mode in ("rna", "rn", "rz"))
    for t in ("e4m3x2", "e5m2x2"):
        yield from (_cvt(flags, t, "f32", 2) for flags in ("rn.satfinite", "rn.satfinite.relu"))
        yield from (_cvt("rn.satfinite", t, "f16x2"), _cvt("rn", "f16x2", t))
