"""The variants of trace and its gradient.

CUDA and the CPU take the struct in diagonals.h. In Triton and BANG C, trace is a sum over a view of
the diagonals, and its gradient a copy to that view.
"""

from opkiln.backends.bang import pointwise as bang_pointwise
from opkiln.backends.bang.steps import BangSteps
from opkiln.backends.bang.steps import variant as bang_variant
from opkiln.backends.indexing import INDEX64, Index, ceil_div, power_of_two_from
from opkiln.backends.triton import pointwise as triton_pointwise
from opkiln.backends.triton.steps import TritonSteps
from opkiln.backends.triton.steps import variant as triton_variant
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Buffer, Fill, Launch, Work, instance, struct
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.reduce import bang as bang_reduce
from opkiln.ops.reduce import triton as triton_reduce
from opkiln.ops.trace import TRACE, TRACE_GRAD
from opkiln.ops.trace.diagonals import Diagonals

_source = sources_beside(__file__)
THREADS = 256


def _plan(call: Call) -> Work:
    kernel, on_gpu = call.op.name, call.target.backend == "cuda"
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
        source = _source("trace.cu", kernel, threads, lanes, kind)
        launch = Launch(
            source, arguments, (ceil_div(batch.count, threads // lanes), 1, 1), (threads, 1, 1)
        )
    else:
        source = _source("trace.cpp", kernel, kind)
        launch = Launch(source, arguments)
    return Work(
        (Fill(matrices_slot, matrices.nbytes), launch) if call.op.is_gradient else (launch,)
    )


def _forward_in_triton(steps: TritonSteps) -> None:
    d = Diagonals.of(steps.call)
    triton_reduce.reduce(steps, "Sum", (d.sums_slot, d.matrices_slot), d.batch, d.along, d.start)


def _backward_in_triton(steps: TritonSteps) -> None:
    d = Diagonals.of(steps.call)
    steps.zero(d.matrices_slot)
    if d.length:
        triton_pointwise.copy(steps, d.spreading(steps.call))


def _forward_in_bang(steps: BangSteps) -> None:
    d = Diagonals.of(steps.call)
    views = steps.view(d.sums_slot), steps.view(d.matrices_slot)._replace(start=d.start)
    bang_reduce.reduce(steps, "Sum", views, d.batch, d.along)


def _backward_in_bang(steps: BangSteps) -> None:
    d = Diagonals.of(steps.call)
    steps.zero(d.matrices_slot)
    bang_pointwise.copy(steps, d.spreading(steps.call))


register(TRACE, TRACE_GRAD, cuda=[Variant("diagonal", _plan)], cpu=[Variant("diagonal", _plan)])
register(
    TRACE,
    triton=[triton_variant("diagonal", _forward_in_triton, space=triton_reduce.SPACE)],
    bang=[bang_variant("diagonal", _forward_in_bang)],
)
register(
    TRACE_GRAD,
    triton=[triton_variant("diagonal", _backward_in_triton)],
    bang=[bang_variant("diagonal", _backward_in_bang)],
)
