"""Check a call's arguments, pick a variant, and make its plan."""

import contextlib
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
import torch

from opkiln.core.call import Call, Target
from opkiln.core.contract import Operator
from opkiln.core.dtypes import dtype_name, dtype_names
from opkiln.core.errors import OpkilnError
from opkiln.core.plan import Plan
from opkiln.core.registry import Variant, candidates, select
from opkiln.core.signature import Arguments, as_tuple
from opkiln.core.tensors import MAX_RANK, TensorInfo
from opkiln.core.tuning import Key, Parameters, has_winners, winner

# What stands for every run-time scalar of a kind while planning.
_ZEROS = (
    ((bool, torch.SymBool), False),
    ((numbers.Integral, torch.SymInt), 0),
    ((numbers.Real, torch.SymFloat), 0.0),
    (numbers.Complex, 0j),
)


class Planned(NamedTuple):
    op: Operator
    variant: Variant
    call: Call
    plan: Plan


_records: list[list[Planned]] = []
_trials: dict[Key, Parameters] = {}


def check_types(op: Operator, tensors: Arguments, scalars: Arguments, options: Arguments) -> None:
    """Refuse arguments whose Python types the schema does not allow."""
    signature = op.signature
    for position, tensor in enumerate(tensors):
        name = signature.tensor_name(position)
        if tensor is None and signature.types[signature.names.index(name)] == "Tensor?":
            continue
        if not isinstance(tensor, torch.Tensor):
            raise _wrong_type(op, name, "a torch.Tensor", tensor)
        if tensor.layout != torch.strided or tensor.is_nested:
            kind = "a nested tensor" if tensor.is_nested else tensor.layout
            raise OpkilnError(f"{op.base}: {name} must be a dense (strided) tensor, got {kind}")
    first = signature.num_tensors
    rest = zip(signature.types[first:], signature.names[first:], scalars + options, strict=True)
    for kind, name, value in rest:
        if kind == "Scalar" and not any(isinstance(value, types) for types, _ in _ZEROS):
            raise _wrong_type(op, name, "a number", value)
        if kind == "int" and not is_integer(value):
            raise _wrong_type(op, name, "an integer", value)
        if kind == "str?" and not (value is None or isinstance(value, str)):
            raise _wrong_type(op, name, "a string or None", value)
        if kind == "bool" and not isinstance(value, (bool, numpy.bool_)):
            raise _wrong_type(op, name, "True or False", value)


def is_integer(value: Any) -> bool:
    return isinstance(value, (numbers.Integral, torch.SymInt)) and not isinstance(value, bool)


def _wrong_type(op: Operator, name: str, wanted: str, value: Any) -> OpkilnError:
    return OpkilnError(f"{op.base}: {name} must be {wanted}, got {type(value).__name__}")


def common_device(op: Operator, tensors: Sequence[torch.Tensor | None]) -> torch.device:
    devices = [tensor.device for tensor in tensors if tensor is not None]
    if not devices or any(device != devices[0] for device in devices):
        listed = " and ".join(map(str, devices)) or "no tensor"
        raise OpkilnError(f"{op.base}: all tensors must be on one device, got {listed}")
    return devices[0]


def describe(
    op: Operator, inputs: Arguments, scalars: Arguments, options: Arguments
) -> tuple[TensorInfo, ...]:
    """Describe a call's outputs, for real and fake tensors alike, or raise if it is invalid."""
    for position, info in enumerate(inputs):
        name = op.signature.tensor_name(position)
        accepted = op.own_dtypes.get(name, op.dtypes)
        if info is not None and info.dtype not in accepted:
            raise OpkilnError(
                f"{op.base}: {name} has dtype {dtype_name(info.dtype)}; "
                f"accepted: {dtype_names(accepted)}"
            )
    try:
        outputs = as_tuple(op.infer(*op.signature.join(inputs, _zeros(scalars), options)))
    except OpkilnError as error:
        raise type(error)(f"{op.base}: {error}") from None
    if (rank := max(info.rank for info in inputs + outputs if info is not None)) > MAX_RANK:
        raise OpkilnError(f"{op.base}: tensors may have up to {MAX_RANK} dimensions, got {rank}")
    return outputs


def _zeros(scalars: Arguments) -> Arguments:
    return tuple(next(zero for types, zero in _ZEROS if isinstance(v, types)) for v in scalars)


def check_out(op: Operator, given: Sequence[Any], expected: Sequence[Any]) -> None:
    """Both hold things with a shape and a dtype."""
    if len(given) != len(expected):
        raise OpkilnError(f"{op.base}: out= needs {len(expected)} tensor(s), got {len(given)}")
    for out, wanted in zip(given, expected, strict=True):
        if tuple(out.shape) != tuple(wanted.shape) or out.dtype != wanted.dtype:
            raise OpkilnError(
                f"{op.base}: out= must be {dtype_name(wanted.dtype)} of shape "
                f"{tuple(wanted.shape)}, got {dtype_name(out.dtype)} of shape {tuple(out.shape)}; "
                "it is never resized or cast"
            )


def make_plan(
    op: Operator,
    target: Target,
    inputs: Arguments,
    scalars: Arguments = (),
    options: Arguments = (),
    variant: str | None = None,
    outs: tuple[TensorInfo, ...] | None = None,
    in_place: bool = False,
) -> Plan:
    """Needs no device: `inputs` and `outs` are TensorInfo."""
    options = tuple(v.item() if isinstance(v, numpy.generic) else v for v in options)
    outputs = describe(op, inputs, scalars, options)
    if outs is not None:
        check_out(op, outs, outputs)
        outputs = outs
    if all(output.numel == 0 for output in outputs):
        candidates(op, target.backend, variant)
        return Plan("", outputs, (), ())
    call = Call(target, inputs, outputs, _zeros(scalars), options, in_place, op=op)
    chosen = select(op, call, variant)
    tuned = _tuned(op, chosen, call) if chosen.space else None
    work = chosen.plan(replace(call, tuned=tuned) if tuned else call)
    plan = Plan(chosen.name, outputs, work.scratch, work.steps, tuned)
    for record in _records:
        record.append(Planned(op, chosen, call, plan))
    return plan


def _tuned(op: Operator, variant: Variant, call: Call) -> Parameters | None:
    if not (_trials or has_winners(op, variant, call.target)):
        return None  # Making the key would narrow the plan's size class for nothing.
    key = Key.of(op, variant, call)
    if key in _trials:
        return _trials[key]
    saved = winner(key, call.target)
    if not saved:
        return saved
    # A winner may date from another version of the kernel, or not fit this call of its class.
    known = all(value in variant.space.get(name, ()) for name, value in saved.items())
    return saved if known and variant.lack(replace(call, tuned=saved)) is None else None


def is_observed() -> bool:
    """Tell whether a tool is watching or steering the plans, and so needs one for each size."""
    return bool(_records or _trials)


@contextlib.contextmanager
def recording() -> Iterator[list[Planned]]:
    """Collect every plan that any thread makes meanwhile. A cached one is not made again."""
    _records.append([])
    try:
        yield _records[-1]
    finally:
        _records.pop()


@contextlib.contextmanager
def trying(key: Key, parameters: Parameters) -> Iterator[None]:
    """Plan as if `parameters` were the saved winner."""
    _trials[key] = parameters
    try:
        yield
    finally:
        del _trials[key]
