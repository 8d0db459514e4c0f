"""This is the child process that runs a problem's own reference. No solution runs in it."""

import contextlib
import functools
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from opkiln.core.contract import Terms
from opkiln.core.errors import OpkilnError
from opkiln.core.torch_private import tree_map_only
from opkiln.workbench.judge.clock import Clock
from opkiln.workbench.judge.formats.format import (
    Format,
    Function,
    Plan,
    Trial,
    drawn_inputs,
    is_positive_data,
)
from opkiln.workbench.support.tensors import tensors_in
from opkiln.workbench.user_code.gpu import simulate_gpu
from opkiln.workbench.user_code.scripts import causes
from opkiln.workbench.verify.accuracy import Expected, in_float64, mismatch, same_bits

# A reference does not say how many terms an element has. These shares of an element and of the
# result's RMS allow for a plain loop over very many, and not for TF32.
_SHARES = {torch.float16: 4e-3, torch.bfloat16: 3e-2}
_USUAL_SHARE, _NUDGE, _MOST_NUDGED = 1e-4, 1e-5, 1 << 26


@dataclass(frozen=True)
class Traits:
    """What one call shows of a problem."""

    is_random: bool
    takes_signed_data: bool  # Its data is all positive, and the reference is finite on any.
    changes_inputs: bool


@dataclass(frozen=True)
class Ruling:
    by_rule: str | None  # what the accuracy rule finds wrong
    by_site: str | None
    is_degenerate: bool = False  # The result is a constant but for its rounding errors.
    microseconds: float = 0.0
    nbytes: int = 0


_problems: list[Format] = []
_clock = functools.cache(Clock)


@contextlib.contextmanager
def _blaming_the_problem() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except OpkilnError:
        raise
    except Exception as error:
        own = [str(path.absolute()) for path in _problems[0].files()]
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in own]
        where = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else _problems[0].path
        cause = causes(error)[-1]
        raise OpkilnError(
            f"{where}: the problem's own code fails: {type(cause).__name__}: {cause}"
        ) from None


def start(problem: Format, on_gpu: bool, arch: int | None) -> None:
    if not on_gpu:
        simulate_gpu(arch, check=False)
    torch.backends.cudnn.allow_tf32 = False
    _problems.append(problem)


@_blaming_the_problem()
def plan(most_work: int) -> Plan:
    return _problems[0].plan(most_work)


def _random_state() -> Tensor:
    return torch.cat([torch.get_rng_state(), torch.cuda.get_rng_state()])


@_blaming_the_problem()
def traits(trial: Trial) -> Traits:
    problem = _problems[0]
    reference, inputs = problem.reference(trial), drawn_inputs(problem, trial)
    before, state = [x.clone() for x in tensors_in(inputs)], _random_state()
    reference(*inputs)
    is_random = not torch.equal(state, _random_state())
    changes = not all(map(same_bits, before, tensors_in(inputs)))
    takes_signed = False
    with contextlib.suppress(RuntimeError, AssertionError):  # It may refuse such data.
        if any(map(is_positive_data, before)):
            results = reference(*drawn_inputs(problem, trial._replace(is_signed=True)))
            takes_signed = all(bool(x.isfinite().all()) for x in tensors_in(results))
    return Traits(is_random, takes_signed, changes)


@_blaming_the_problem()
def rule_on(trial: Trial, file: Path) -> Ruling:
    """Judge the result that a solution's process has saved in `file`."""
    problem = _problems[0]
    got = tree_map_only(Tensor, Tensor.cuda, torch.load(file, "cpu", weights_only=True, mmap=True))
    reference, inputs, results = problem.reference(trial), drawn_inputs(problem, trial), []

    clock = _clock(torch.device("cuda" if trial.is_timed else "cpu"))
    reading = clock.around(lambda: results.append(reference(*inputs)))
    wanted, nbytes = tensors_in(results), sum(x.nbytes for x in tensors_in(results))
    inputs = []  # This frees them, since the later runs draw their own.
    # A reference may work in float64 for its own safety, and forget to round its result.
    if {x.dtype for x in tensors_in(got)} == {torch.float32}:
        wanted = [x.float() if x.dtype == torch.float64 else x for x in wanted]
    if unlike := _unlike(tensors_in(got), wanted):
        return Ruling(unlike, unlike)
    by_site = problem.site_complaint(trial, got, results[0])
    exact = _in_float64(problem, trial, reference, in_float64) or wanted
    nudged = _in_float64(problem, trial, reference, _nudged) or exact
    all_expected = list(map(_expected, wanted, exact, nudged))
    # An index may turn on a rounding, and then PyTorch's own is right too.
    pairs = zip(tensors_in(got), wanted, all_expected, strict=True)
    complaints = (mismatch(x, expected) for x, own, expected in pairs if not same_bits(x, own))
    is_degenerate = all(map(_is_constant, all_expected))
    by_rule = by_site if is_degenerate else next(filter(None, complaints), None)
    ruling = Ruling(by_rule, by_site, is_degenerate, reading.microseconds, nbytes)
    torch.cuda.empty_cache()
    return ruling


def _unlike(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> str | None:
    if not wanted:
        raise OpkilnError(f"the reference of {_problems[0].path} returns no tensor")
    mine, theirs = (
        " and ".join(f"{x.dtype} {tuple(x.shape)}".removeprefix("torch.") for x in each)
        for each in (got, wanted)
    )
    return None if mine == theirs else f"got {mine or 'no tensor'}, expected {theirs}"


def _nudged(x: Tensor) -> Tensor:
    x = in_float64(x)
    if x.is_floating_point() and x.numel() <= _MOST_NUDGED:
        x *= 1 + _NUDGE * torch.randn_like(x)
    return x


def _in_float64(
    problem: Format, trial: Trial, reference: Function, widen: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """Run the reference on widened inputs. Return nothing if it is written for only one dtype."""
    if isinstance(reference, torch.nn.Module):
        reference = problem.reference(trial).double()  # type: ignore[attr-defined]
    inputs = tree_map_only(Tensor, widen, drawn_inputs(problem, trial))
    try:
        return tensors_in(reference(*inputs))
    except (RuntimeError, AssertionError, TypeError, ValueError):
        return []


def _finite(x: Tensor) -> Tensor:
    return x.abs().nan_to_num_(0.0, 0.0)


def _expected(own: Tensor, exact: Tensor, nudged: Tensor) -> Expected:
    """Widen the bound by PyTorch's own error, and by how much the result feels its inputs."""
    if not (own.is_floating_point() or own.is_complex()) or not own.numel():
        return Expected(exact.to(own.dtype), own.dtype, None)
    exact, share = in_float64(exact), _SHARES.get(own.dtype, _USUAL_SHARE)
    share = max(share, 2 * torch.finfo(own.dtype).eps)
    rms, felt = (float(_finite(x).norm()) / math.sqrt(x.numel()) for x in (exact, nudged - exact))
    atol = share * rms + 4 * felt + 4 * float(_finite(in_float64(own) - exact).max())
    return Expected(exact, own.dtype, Terms(), tolerance=(atol, share))


def _is_constant(expected: Expected) -> bool:
    value = expected.value
    if not expected.tolerance:
        return False
    constant = value.mean() if value.numel() > 1 else 0
    return float((value - constant).abs().max()) <= expected.tolerance[0]
