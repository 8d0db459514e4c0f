"""Compile one specialisation of a kernel, for a GPU that need not be there."""

import json
import tempfile
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import ASTFunction

from opkiln.backends.triton.child.requests import (
    Node,
    Position,
    constant_of,
    is_constant,
    kernel_of,
    rebuilt,
)


def _mend_nested_tuples() -> None:
    """Triton 3.6 fills in a tuple argument without updating the types of the tuples around it, and
    after the first loop a constant that is nested in it has become None."""
    deserialize = ASTFunction.deserialize

    def retyped(value: Any) -> Any:
        if not isinstance(value, tl.tuple):
            return value
        items = list(map(retyped, value))
        return tl.tuple(items, tl.core.tuple_type([each.type for each in items], value.type.fields))

    ASTFunction.deserialize = lambda self, function: retyped(deserialize(self, function))


if triton.__version__.startswith(("3.6.", "3.7.")):
    _mend_nested_tuples()


def serve(text: str, arch: int) -> tuple[dict[str, Any], bytes]:
    """Compile a kernel, and return the fields of a `Binary` and its cubin."""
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
