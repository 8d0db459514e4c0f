"""Turn the names that a user types into operators, dtypes, shapes, backends and devices."""

import re
from collections.abc import Sequence

import torch

from opkiln.backends import BACKENDS, HARDWARE
from opkiln.core import registry
from opkiln.core.contract import Operator
from opkiln.core.dtypes import EVERY_DTYPE, dtype_name
from opkiln.core.errors import OpkilnError, unknown_name
from opkiln.core.tensors import MAX_RANK, Shape

_SHORT_DTYPES = {
    **dict.fromkeys(("f16", "fp16", "half"), "float16"),
    **dict.fromkeys(("f32", "fp32", "float"), "float32"),
    **dict.fromkeys(("f64", "fp64", "double"), "float64"),
    "bf16": "bfloat16",
}
_SIZE = re.compile(r"([0-9]{1,19})(?:\^([0-9]{1,2})|([km]))?")


def operators_named(names: Sequence[str]) -> list[Operator]:
    """Return the overloads of these operators that have a reference; with no names, all of them.

    A gradient's name stands for its forward operator.
    """
    bases = [name.lower().removesuffix("_grad") for name in names]
    found = [op for base in bases or [None] for op in registry.operators(base)]  # type: ignore[list-item]
    return [op for op in dict.fromkeys(found) if op.reference is not None]


def dtype_named(name: str) -> torch.dtype:
    known = {dtype_name(dtype): dtype for dtype in EVERY_DTYPE}
    plain = name.lower().removeprefix("torch.")
    if (dtype := known.get(_SHORT_DTYPES.get(plain, plain))) is None:
        raise unknown_name("dtype", name, known)
    return dtype


def shape_named(text: str) -> Shape:
    """Parse sizes that are joined by x or commas, such as 4096x4096, 2^27 or 25M."""
    matches = [
        _SIZE.fullmatch(word.strip())
        for word in re.split("[x,\u00d7]", text.lower().strip("()[], "))
    ]
    sizes = tuple(
        int(m[1]) ** int(m[2] or 1) * {"k": 1000, "m": 10**6}.get(m[3], 1) for m in matches if m
    )
    if not all(matches) or not all(sizes) or len(sizes) > MAX_RANK:
        raise OpkilnError(
            f"cannot read the shape {text!r}; write up to {MAX_RANK} positive sizes, "
            "as in 4096x4096, 2^27 or 25M"
        )
    return sizes


def shapes_named(texts: Sequence[str]) -> list[Shape]:
    """Parse shapes, and expand each sweep, such as 4x2^10..2^20, into the shapes that it covers."""
    shapes: list[Shape] = []
    for text in texts:
        if ".." not in text:
            shapes.append(shape_named(text))
            continue
        sizes = [
            _sizes(word, text) for word in re.split("[x,\u00d7]", text.lower().strip("()[], "))
        ]
        if len({len(each) for each in sizes} - {1}) > 1 or len(sizes) > MAX_RANK:
            raise OpkilnError(
                f"the ranges of {text!r} advance together, so they need equal lengths"
            )
        steps = range(max(map(len, sizes)))
        shapes += [tuple(each[step % len(each)] for each in sizes) for step in steps]
    return shapes


def _sizes(word: str, text: str) -> list[int]:
    """Expand one size of a sweep: FIRST..LAST doubles, and FIRST..LAST:FACTOR grows by FACTOR."""
    first, _, rest = word.partition("..")
    last, _, factor = (rest or first).partition(":")
    (size,), (limit,), (growth,) = (shape_named(each) for each in (first, last, factor or "2"))
    if size > limit or growth < 2 or (".." in word and not rest) or limit >= 2**63:
        raise OpkilnError(f"cannot read the sweep {text!r}; write 2^10..2^20, or 1k..1M:10")
    return [size * growth**step for step in range(64) if size * growth**step <= limit]


def backends_named(names: Sequence[str]) -> list[str]:
    """Return these backends or, if none is named, the backend of the best device present."""
    for name in names:
        if name.lower() not in BACKENDS:
            raise unknown_name("backend", name, BACKENDS)
    best = "cuda" if torch.cuda.is_available() else "cpu"
    return list(dict.fromkeys(name.lower() for name in names)) or [best]


def by_hardware(backends: Sequence[str]) -> list[list[str]]:
    """Group the backends by the kind of device that they run on."""
    kinds = dict.fromkeys(HARDWARE[backend] for backend in backends)
    return [[backend for backend in backends if HARDWARE[backend] == kind] for kind in kinds]


def device_for(backend: str, simulate: bool) -> torch.device:
    """Return the backend's hardware if it is present, or else the CPU, where it is simulated."""
    on_gpu = HARDWARE[backend] == "cuda" and torch.cuda.is_available() and not simulate
    return hardware_for(backend if on_gpu else "cpu")


def hardware_for(backend: str) -> torch.device:
    """Return the device on which a backend's tensors live when it is not simulated."""
    if HARDWARE[backend] != "cuda":  # An MLU is handed tensors that live on the CPU.
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise OpkilnError(
            f"backend {backend!r} needs a GPU and PyTorch sees none; see `opkiln doctor`"
        )
    return torch.device("cuda", torch.cuda.current_device())
