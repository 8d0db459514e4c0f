"""Compile one specialisation of a kernel, for a GPU that need not be there."""

import json
import tempfile
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from opkiln.backends.triton.child.requests import (
    Node,
    Position,
    constant_of,
    is_constant,
    kernel_of,
    rebuilt,
)


def serve(text: str, arch: int) -> tuple[dict[str, Any], bytes]:
    """The fields of a `Binary`, and its cubin."""
    request = json.loads(text)
    constants, attributes = {}, {}

    def type_of(leaf: Node, at: Position) -> str:
        if is_constant(leaf):
            constants[at] = constant_of(leaf)
            return "constexpr"
        if leaf.get("multiple", 1) > 1:
            attributes[at] = [["tt.divisibility", leaf["multiple"]]]
        return leaf["type"]

    signature = rebuilt(request["parameters"], type_of)._asdict()
    source = triton.compiler.ASTSource(kernel_of(request), signature, constants, attributes)
    with tempfile.TemporaryDirectory() as folder:  # the parent keeps what is worth keeping
        triton.knobs.cache.dir = folder
        compiled = triton.compile(source, GPUTarget("cuda", arch, 32), request["options"])
    facts = compiled.metadata
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise RuntimeError("it needs scratch memory of Triton's own, which a plan does not have")
    return {
        "symbol": facts.name,
        "warps": facts.num_warps,
        "shared_bytes": facts.shared,
        "ptx": compiled.asm["ptx"],
    }, compiled.asm["cubin"]
