"""The saved results of `opkiln tune`: a JSON file for each device, outside the disposable cache."""

import fcntl
import functools
import json
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from opkiln.core import renamed
from opkiln.core.cache import user_dir, write_atomically
from opkiln.core.call import Call, Target
from opkiln.core.contract import Operator
from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import OpkilnError
from opkiln.core.registry import Variant
from opkiln.core.tensors import TensorInfo

FORMAT = 1
Parameters = Mapping[str, int]


@dataclass(frozen=True)
class Hardware(Target):
    """A real device, whose name picks its tuning file. Simulators share one file."""

    name: str = ""


class Key(NamedTuple):
    """The calls that one winner serves."""

    op: str
    backend: str
    variant: str
    dtype: str
    shape_class: str

    @staticmethod
    def of(op: Operator, variant: Variant, call: Call) -> "Key":
        tensors = [_class_of(info) for info in call.inputs if info is not None]
        # A gradient operator may be told its result's shape, which must not narrow the class.
        kinds = op.signature.types[len(op.signature.types) - len(call.options) :]
        options = [str(v) for v, k in zip(call.options, kinds, strict=True) if "SymInt" not in k]
        dtype = dtype_name(call.inputs[0].dtype)
        return Key(op.name, call.target.backend, variant.name, dtype, "; ".join(tensors + options))


def _class_of(info: TensorInfo) -> str:
    """Give the sizes rounded up to powers of two, and the fastest dimension if not the last."""
    sizes = "x".join(str(1 << max(size - 1, 0).bit_length()) for size in info.shape) or "scalar"
    dims = [dim for dim in range(info.rank) if info.shape[dim] > 1 and info.strides[dim]]
    fastest = min(dims, key=lambda dim: info.strides[dim], default=None)
    return sizes if not dims or fastest == dims[-1] else f"{sizes} along dim {fastest}"


def tuning_dir() -> Path:
    return user_dir("OPKILN_TUNING_DIR", "XDG_DATA_HOME", "~/.local/share", "opkiln/tuning")


def device_of(target: Target) -> str:
    return target.name if isinstance(target, Hardware) else "simulated"


def file_of(target: Target) -> Path:
    words = re.findall("[a-z0-9]+", device_of(target).lower())
    return tuning_dir() / f"{'-'.join(words) or 'device'}.json"


def winner(key: Key, target: Target) -> Parameters | None:
    """Return the saved parameters: None if never tuned, and empty if the variant's rule won."""
    return _winners(file_of(target)).get(key)


def has_winners(op: Operator, variant: Variant, target: Target) -> bool:
    wanted = (op.name, target.backend, variant.name)
    return any(key[:3] == wanted for key in _winners(file_of(target)))


@functools.cache
def _winners(file: Path) -> dict[Key, Parameters]:
    try:
        return {
            _key_in(each): renamed.parameters(each["op"], each["backend"], each["parameters"])
            for each in read(file)["winners"]
        }
    except OpkilnError as error:
        warnings.warn(f"opkiln runs untuned: {error}", stacklevel=2)
        return {}


def read(file: Path) -> dict[str, Any]:
    """Return the whole document, so that fields which this version does not know are kept."""
    try:
        document = json.loads(file.read_bytes())
        if type(document["format"]) is int and document["format"] > FORMAT:
            problem = f"has format {document['format']}, from a newer opkiln; upgrade, or"
        elif document["format"] == FORMAT and _are_winners(document["winners"]):
            return document
        else:
            problem = "is damaged (a field has a value that it cannot have); repair it, or"
    except (FileNotFoundError, NotADirectoryError):
        return {"format": FORMAT, "winners": []}
    except OSError as error:
        problem = f"cannot be read ({error.strerror}); repair it, or"
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        problem = f"is damaged ({error}); repair it, or"
    except KeyError as error:
        problem = f"is damaged (it lacks the field {error}); repair it, or"
    raise OpkilnError(f"the tuning file {file} {problem} move it away. It is never overwritten")


def _are_winners(entries: Any) -> bool:
    return isinstance(entries, list) and all(
        all(isinstance(each[field], str) for field in Key._fields)
        and all(type(value) is int for value in each["parameters"].values())
        for each in entries
    )


def _key_in(entry: Mapping[str, Any]) -> Key:
    """Read an entry's key, under today's names."""
    op, backend, variant, *rest = (entry[field] for field in Key._fields)
    return Key(renamed.operator(op), backend, renamed.variant(op, backend, variant), *rest)


def save(key: Key, target: Target, parameters: Parameters, **evidence: Any) -> None:
    """Read, change and write under a lock, so that tuners that run at once lose nothing."""
    file = Path(os.path.realpath(file_of(target)))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with (file.parent / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            document = {"format": FORMAT, "device": device_of(target), **read(file)}
            others = [each for each in document["winners"] if _key_in(each) != key]
            entry = {**key._asdict(), "parameters": dict(parameters), **evidence}
            document["winners"] = sorted([*others, entry], key=_key_in)
            write_atomically(file, json.dumps(document, indent=1).encode() + b"\n")
    except OSError as error:
        raise unwritable(error) from error
    _winners.cache_clear()


def unwritable(error: OSError) -> OpkilnError:
    return OpkilnError(
        f"cannot save tuning results in {tuning_dir()} ({error.strerror}); "
        "set OPKILN_TUNING_DIR to a writable folder"
    )
