"""Draw operands, and compare results. Both are 64-bit words, filled with lanes of one type.

A kind is a PTX type, such as `s32` or `f16x2`, and then it has any value, with the awkward ones
more often. It may be narrowed: `u32:0..31`, or for floats `whole` (small whole numbers, whose sums
are exact), `normal`, and `positive` (0.05 to 3, where approximations hold their stated error).
"""

import numpy as np
import torch

from instructions.case import Case, bits_of

FLOATS = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "f32": torch.float32,
    "f64": torch.float64,
}


def draw(kind: str, words: int, random: np.random.Generator) -> np.ndarray:
    name, _, manner = kind.partition(":")
    name, bits = name.removesuffix("x2"), max(bits_of(name), 8)
    lanes, unsigned = words * 64 // bits, np.dtype(f"u{bits // 8}")
    any_bits = np.frombuffer(random.bytes(8 * words), unsigned)
    if name in FLOATS:
        numbers = _floats(manner, FLOATS[name], lanes, random)
        if name == "e4m3":  # PyTorch's releases differ on what an overflow becomes.
            numbers = np.where(abs(numbers) > 464, np.copysign(np.nan, numbers), numbers)
        values = torch.from_numpy(numbers).to(FLOATS[name])
        chosen = values.view(torch.uint8).numpy().view(unsigned)
    else:
        chosen = _integers(manner, bits, lanes, random).astype(unsigned)
    return np.where(random.random(lanes) < (0 if manner else 0.4), any_bits, chosen).view(np.uint64)


def _floats(manner: str, dtype: torch.dtype, count: int, random: np.random.Generator) -> np.ndarray:
    if manner == "whole":
        return random.integers(-4, 5, count).astype(float)
    if manner:
        return random.normal(size=count) if manner == "normal" else random.uniform(0.05, 3, count)
    limits = torch.finfo(dtype)
    edges = [0, 1, np.inf, np.nan, limits.max, limits.tiny, limits.tiny / 4, 2.0**31, 2.0**63]
    choices = [
        random.choice(edges, count) * random.choice([-1, 1], count),
        random.integers(-1200, 1200, count) / 4,  # Half of these are ties, or whole.
        random.normal(size=count) * 2.0 ** random.integers(-20, 20, count),
        random.normal(size=count),
    ]
    return np.choose(random.integers(len(choices), size=count), choices)


def _integers(manner: str, bits: int, count: int, random: np.random.Generator) -> np.ndarray:
    if manner:
        least, most = map(int, manner.split(".."))
        return random.integers(least, most, count, endpoint=True)
    edges = random.choice([0, 1, -1, 2 ** (bits - 1) - 1, -(2 ** (bits - 1))], count)
    return np.where(random.random(count) < 0.4, edges, random.integers(-300, 300, count))


def differing(case: Case, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Tell for each word whether it differs. One NaN is as good as another."""
    if not (dtype := FLOATS.get(case.result.removesuffix("x2"))):
        return ours != theirs
    a, b = (torch.tensor(x.view(np.uint8)).view(dtype).double() for x in (ours, theirs))
    if case.tolerance:
        same = torch.isclose(a, b, case.tolerance, case.tolerance)
    else:
        same = (a == b) & (a.signbit() == b.signbit())
    return ~(same | (a.isnan() & b.isnan())).numpy().reshape(*ours.shape, -1).all(-1)
