"""The launch of preprocess.cu, with which every backward pass on CUDA starts."""

import math

from opkiln.core.builder import sources_beside
from opkiln.core.plan import NULL, Argument, Launch, constant
from opkiln.ops.attention.problem import Problem

_THREADS, _LANES_OF_A_QUERY = 256, 8


def preprocess(problem: Problem, dq_sums: Argument = NULL, dq_bytes: int = 0) -> Launch:
    kind, argument = problem.encode()
    padded_queries = problem.views["backward_stats"].info.shape[-2]
    blocks_of_head = padded_queries * _LANES_OF_A_QUERY // _THREADS
    return Launch(
        sources_beside(__file__)("preprocess.cu", "attention_preprocess", problem.is_aligned, kind),
        (argument, dq_sums, constant("q", dq_bytes // 16), constant("I", blocks_of_head)),
        grid=(math.prod(problem.heads) * blocks_of_head, 1, 1),
        block=(_THREADS, 1, 1),
        early=True,
    )
