"""The variants of trace and its gradient, which build the struct in diagonals.h."""

from functools import partial
from pathlib import Path

from opkiln.backends.indexing import INDEX64, Index, ceil_div, power_of_two_from
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Buffer, Fill, Launch, Source, Work, instance, struct
from opkiln.core.registry import Call, Variant
from opkiln.ops.trace.diagonals import Diagonals

THREADS = 256


def _plan(kernel: str, call: Call) -> Work:
    backward, on_gpu = kernel == "trace_grad", call.target.backend == "cuda"
    sums_slot, matrices_slot, batch, length, start, step = Diagonals.of(call)
    sums, matrices = call.tensors[sums_slot], call.tensors[matrices_slot]

    index = Index.covering(call.tensors) if on_gpu else INDEX64
    batch_type, batch_argument = batch.encode(index)
    kind = instance("Diagonals", cpp_type(sums.dtype), cpp_type(matrices.dtype), batch_type)
    pointers = Buffer(sums_slot), Buffer(matrices_slot)
    arguments = (struct(*pointers, batch_argument, index(length, start, step)),)
    if on_gpu:
        # Matrices that lie side by side do coalesce, if neighbouring threads take one each.
        side_by_side = batch.inner.strides[1] == 1 and batch.count >= 2**14
        lanes = 1 if side_by_side else min(1024, power_of_two_from(length))
        threads = max(THREADS, lanes)
        source = Source(
            (Path(__file__).with_name("trace.cu"),), instance(kernel, threads, lanes, kind)
        )
        launch = Launch(
            source, arguments, (ceil_div(batch.count, threads // lanes), 1, 1), (threads, 1, 1)
        )
    else:
        source = Source((Path(__file__).with_name("trace.cpp"),), instance(kernel, kind))
        launch = Launch(source, arguments)
    return Work((Fill(matrices_slot, matrices.nbytes), launch) if backward else (launch,))


FORWARD, BACKWARD = (
    {backend: [Variant("diagonal", partial(_plan, kernel))] for backend in ("cuda", "cpu")}
    for kernel in ("trace", "trace_grad")
)
