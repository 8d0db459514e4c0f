"""These are the judge's problems. Each module holds one family."""

import re

from opkiln.core.errors import unknown_name
from opkiln.workbench.judge.problem import Problem
from opkiln.workbench.judge.problems import (
    attention,
    blocks,
    convolutions,
    geometry,
    losses,
    norms,
    pointwise,
    products,
    reductions,
    scans,
    selection,
    solvers,
)

_FAMILIES = (
    *(pointwise, reductions, losses, norms, convolutions, products),
    *(attention, scans, selection, geometry, solvers, blocks),
)
# A starter file's name holds its problem's number, so these keep their places at the front.
_FIRST = """
    vector-add matrix-add matrix-copy color-inversion rgb-to-grayscale relu leaky-relu sigmoid silu
    value-clipping swiglu geglu reverse-array interleave conv1d matmul transpose rainbow-table
    simple-inference reduction dot-product prefix-sum softmax max-pool-2d gemm-fp16
    softmax-attention causal-attention multi-head-attention
    """
_OWN_NAMES = {problem.name: problem for family in _FAMILIES for problem in family.PROBLEMS}
PROBLEMS = tuple(_OWN_NAMES[name] for name in dict.fromkeys([*_FIRST.split(), *_OWN_NAMES]))
_NAMES = {alias: problem for problem in PROBLEMS for alias in problem.aliases.split()} | _OWN_NAMES


def find(name: str) -> Problem | None:
    """Return the problem of this name, ignoring case, separators and a leading number or level."""
    words = re.sub(r"[\W_]+", "-", name.lower()).strip("-")
    return _NAMES.get(re.sub(r"^((\d+|easy|medium|hard)-)+", "", words))


def named(name: str) -> Problem:
    if problem := find(name):
        return problem
    refusal = unknown_name("problem", name, _OWN_NAMES)
    raise type(refusal)(str(refusal).replace(", ".join(_OWN_NAMES), "those of `opkiln problems`"))
