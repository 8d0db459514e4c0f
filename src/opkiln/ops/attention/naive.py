"""The launches of naive.h, on the GPU and the CPU alike."""

import math

from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Work, instance
from opkiln.core.registry import Variant
from opkiln.ops.attention.problem import Problem

_source = sources_beside(__file__)
_THREADS = 64


def _plan(call: Call) -> Work:
    problem = Problem.of(call)
    rows = math.prod(problem.heads) * problem.queries
    if "dmask" in problem.views:
        counts = {"mask_gradient": call.tensor("dmask").numel}
    elif "dq" in problem.views:
        counts = {"query_gradient": rows, "key_gradients": problem.spaces[0].count * problem.keys}
    else:
        counts = {"output_row": rows}
    kind, argument = problem.encode(may_scale_late=False)
    launches = (
        Launch(
            _source("naive.h", "attention_naive", kind, instance(item, kind)),
            (argument, INDEX64(count)),
            grid=(ceil_div(count, _THREADS), 1, 1),
            block=(_THREADS, 1, 1),
        )
        for item, count in counts.items()
        if count
    )
    return Work(tuple(launches))


NAIVE = Variant("naive", _plan)
