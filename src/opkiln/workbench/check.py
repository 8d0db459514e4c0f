"""Run every variant on its contract's cases, forward and backward, under the accuracy rule."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opkiln.backends import runtime_for
from opkiln.backends.checking import checking
from opkiln.core import registry
from opkiln.core.contract import Case, Operator
from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import CompileError, NoKernelError, OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.signature import Arguments, as_tuple
from opkiln.core.tuning import Hardware
from opkiln.dispatch.direct import allocating_with
from opkiln.dispatch.routes import call, run
from opkiln.sim.report import KernelFault
from opkiln.workbench.support.cards import simulating
from opkiln.workbench.support.workloads import takes
from opkiln.workbench.user_code.guests.attach import attach
from opkiln.workbench.user_code.guests.guest import Guest
from opkiln.workbench.user_code.guests.setup import What, device_for, operator_for
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import (
    Expected,
    first_mismatch,
    in_float64,
    is_inexact,
    mismatch,
    same_bits,
    worse_than_pytorch,
)
from opkiln.workbench.verify.guards import Guards

_MOST_WORKERS = 8


@dataclass(frozen=True)
class Subject:
    """What is checked: one variant or guest of an operator, in one dtype on one device."""

    op: Operator
    backend: str
    variant: str | None  # None stands for the default.
    dtype: torch.dtype
    device: torch.device
    guest: Guest | None = None  # A user's function takes the place of the variant.

    def __call__(self, *arguments: Any) -> Any:
        if self.guest:
            return self.guest.function(*arguments)
        return run(self.op, arguments, self.backend, self.variant)

    @property
    def simulated(self) -> bool:
        if self.guest:
            return self.guest.simulated
        return not isinstance(runtime_for(self.backend, self.device).target, Hardware)

    @property
    def is_compared_with_pytorch(self) -> bool:
        """Tell whether the RMS error is checked too, as it is for a default on real hardware."""
        return self.variant is None and not self.simulated


@dataclass(frozen=True)
class Failure:
    case: str
    direction: str  # "forward" or "backward"
    message: str


@dataclass(frozen=True)
class CheckResult:
    subject: Subject
    passed: int
    skipped: int  # cases that the variant does not cover
    failures: tuple[Failure, ...]
    skip_reason: str = ""
    # PyTorch raised on these cases, so they met the accuracy rule but not the RMS comparison.
    not_compared: tuple[Failure, ...] = ()
    # These results miss the accuracy rule, and agree with the guest's standard, which does too.
    as_standard: tuple[Failure, ...] = ()

    def record(self) -> dict[str, Any]:
        subject = self.subject
        return {
            "op": subject.op.base,
            "overload": subject.op.overload,
            "backend": subject.backend,
            "variant": subject.variant or "default",
            "dtype": dtype_name(subject.dtype),
            "device": str(subject.device),
            "simulated": subject.simulated,
            "passed": self.passed,
            "skipped": self.skipped,
            "skip_reason": self.skip_reason,
            "failures": list(map(asdict, self.failures)),
            "not_compared": list(map(asdict, self.not_compared)),
            "as_in_paddle": list(map(asdict, self.as_standard)),
            "notes": list(subject.guest.notes if subject.guest else ()),
        }


def subjects(
    ops: Sequence[Operator], backend: str, device: torch.device, dtypes: Sequence[torch.dtype] = ()
) -> list[Subject]:
    return [
        Subject(op, backend, variant, dtype, device)
        for op in ops
        if registry.variants(op, backend)
        for variant in (None, *dict.fromkeys(v.name for v in registry.variants(op, backend)))
        for dtype in op.dtypes
        if (dtype in dtypes or not dtypes) and takes(op, backend, dtype)
    ]


def check(all_subjects: Sequence[Subject], workers: int | None = None) -> Iterator[CheckResult]:
    """Yield each subject's result, in order. Compiling dominates, so several run at once."""
    guards = Guards()
    workers = workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    with allocating_with(guards.allocator), ThreadPoolExecutor(workers) as pool:
        yield from pool.map(lambda subject: _check_subject(subject, guards), all_subjects)


def _check_subject(subject: Subject, guards: Guards) -> CheckResult:
    assert subject.op.cases is not None
    passed, skipped, reason, failures = 0, 0, "", []
    not_compared: list[Failure] = []
    as_standard: list[Failure] = []
    for case in subject.op.cases(Samples.seeded(subject.dtype)):
        if subject.guest and subject.guest.small_integers and not is_inexact(subject.dtype):
            case = case._replace(arguments=oracle.map_tensors(subject.op, case.arguments, _small))
        try:
            # The guards belong to this thread, so the backward pass must stay on it.
            with torch.autograd.set_multithreading_enabled(False), checking():
                failure = _check_case(subject, case, guards, not_compared, as_standard)
        except NoKernelError as error:
            skipped, reason = skipped + 1, str(error)
            continue
        except KernelFault as fault:
            failure = Failure(case.label, "forward", f"in place, {fault}")
        except CompileError as error:
            failures.append(Failure(case.label, "forward", str(error)))
            break
        if failure:
            failures.append(failure)
        passed += failure is None
    remarks = tuple(not_compared), tuple(as_standard)
    return CheckResult(subject, passed, skipped, tuple(failures), reason, *remarks)


def _small(x: Tensor) -> Tensor:
    """Shrink integers so that their sums fit their own dtype."""
    return x if x.dtype == torch.bool or x.itemsize == 1 else x % 100


def _check_case(
    subject: Subject,
    case: Case,
    guards: Guards,
    not_compared: list[Failure],
    as_standard: list[Failure],
) -> Failure | None:
    """Return the case's first failure, and add to `not_compared` wherever PyTorch raises."""
    op = subject.op
    assert op.reference is not None
    reference = op.reference

    def fresh(writable: bool = False) -> Arguments:
        return oracle.map_tensors(
            op, case.arguments, lambda x: guards.copy_of(x, subject.device, writable)
        )

    def judge(
        direction: str,
        compute: Callable[[Any], Sequence[Tensor]],
        expected: list[Expected],
        repeats: bool = True,
    ) -> str | None:
        """Say what is wrong with one direction, which `compute` runs on a function it is given."""
        try:
            got = compute(subject)
        except KernelFault as fault:
            return str(fault)
        if problem := guards.damage():
            return problem
        if problem := first_mismatch(got, expected):
            standard = subject.guest and subject.guest.standard
            if not standard or not _agree(got, lambda: compute(standard), expected):
                return problem
            as_standard.append(Failure(case.label, direction, problem))
        if repeats and subject.variant is None and not all(map(same_bits, got, compute(subject))):
            return "a second run gave different bits"
        if not subject.is_compared_with_pytorch or not any(each.terms for each in expected):
            return None
        try:
            theirs = compute(reference)
        except RuntimeError as error:  # On a GPU, its attention refuses some strides and sizes.
            not_compared.append(Failure(case.label, direction, str(error).partition("\n")[0]))
            return None
        return next(filter(None, map(worse_than_pytorch, got, theirs, expected)), None)

    guards.damage()  # This forgets what an earlier case left.
    outputs = oracle.expected_outputs(op, fresh(), case.exact)
    if problem := judge("forward", lambda f: as_tuple(f(*fresh())), outputs):
        return Failure(case.label, "forward", problem)

    tensors, scalars, options = op.signature.split(fresh(writable=True))
    x = tensors[0]
    fits = (x.shape, x.dtype) == (outputs[0].value.shape, outputs[0].dtype)
    if op.in_place and fits and not subject.guest and x.is_contiguous():
        call(op, tensors, scalars, options, subject.backend, subject.variant, x)
        if problem := guards.damage() or mismatch(x, outputs[0]):
            return Failure(case.label, "forward", f"in place, {problem}")

    if oracle.is_differentiable(op, case.arguments) and (
        not subject.guest or subject.guest.has_gradient
    ):
        grads = oracle.incoming_gradients(outputs)
        gradients = oracle.expected_gradients(op, fresh(), grads)
        guarded = [guards.copy_of(grad, subject.device) for grad in grads]
        repeats = not (op.gradient and subject.backend in op.gradient.varies_on)
        if problem := judge(
            "backward", lambda f: oracle.backward_of(op, f, fresh(), guarded)(), gradients, repeats
        ):
            return Failure(case.label, "backward", problem)
    return None


def _agree(
    got: Sequence[Tensor], standard: Callable[[], Sequence[Tensor]], expected: list[Expected]
) -> bool:
    """Tell whether the standard misses the rule, and `got` meets it against the standard."""
    try:
        theirs = [each.detach() for each in standard()]
    except OpkilnError:
        return False
    against_theirs = [
        replace(each, value=in_float64(value) if each.terms else value)
        for each, value in zip(expected, theirs, strict=True)
    ]
    return bool(first_mismatch(theirs, expected)) and not first_mismatch(got, against_theirs)


def check_guest(
    name: str,
    what: What,
    dtypes: Sequence[torch.dtype],
    simulate: bool,
    include_dirs: Sequence[Path] = (),
    arch: int | None = None,
) -> list[dict[str, Any]]:
    """Check a user's function, and return its records. The command calls this in a child."""
    op, device = operator_for(name, [what]), device_for([what], simulate)
    with simulating(arch):
        guest = attach(op, what, device, include_dirs)
    subjects = [
        Subject(op, each.language, each.name, dtype, device, each)
        for each in ([guest, guest.sibling()] if guest.sibling else [guest])
        for dtype in dtypes or each.dtypes
        if dtype in op.dtypes
    ]
    results = list(check(subjects, workers=1))
    if not any(result.passed or result.failures for result in results):
        reason = results[0].skip_reason if results else f"{op.base} takes none of these dtypes"
        raise OpkilnError(f"no case of {op.base} suits {guest.name}: {reason}")
    return [result.record() for result in results]
