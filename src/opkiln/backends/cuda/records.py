"""Write CUDA steps as the records of dispatch/executor.h. This needs no device."""

import ctypes
import re
import struct
from typing import NamedTuple

from opkiln.core.bound import Blank, Patch
from opkiln.core.errors import OpkilnError
from opkiln.core.packing import TENSOR_MAP_BYTES, Layout, lay_out
from opkiln.core.plan import Buffer, Launch, TensorMap, constant

# CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION and _PROGRAMMATIC_STREAM_SERIALIZATION.
_CLUSTER_DIMENSION, _EARLY_START = 4, 6
_ATTRIBUTE = struct.Struct("=I4x3I52x")
_MOST_MAP_DIMENSIONS = 5
# In a cubin's .nv.info: EIATTR_KPARAM_INFO, its length, index 0, parameter 0, and then the offset.
_FIRST_PARAMETER = re.compile(rb"\x04\x17\x0c\x00\x00{6}(..)", re.DOTALL)


class Entries(NamedTuple):
    """The addresses of the driver's functions that a record calls."""

    launch: int  # cuLaunchKernelEx
    encode_map: int  # cuTensorMapEncodeTiled
    memset: int  # cuMemsetD8Async


def first_parameter_offset(cubin: bytes) -> int:
    """Return where the only kernel's parameters start.

    It is not 0 if they begin with a tensor map, since that needs a 64-byte boundary of its own.
    """
    offsets = {int.from_bytes(found, "little") for found in _FIRST_PARAMETER.findall(cubin)}
    if len(offsets) != 1:
        raise OpkilnError("cannot find the parameters in a kernel that this NVRTC has compiled")
    return offsets.pop()


def launch_record(step: Launch, entries: Entries, kernel: int, cubin: bytes, arch: int) -> Layout:
    if step.grid[0] >= 2**31 or step.grid[1] >= 2**16 or step.grid[2] >= 2**16:
        raise OpkilnError(f"{step.source.entry}: the grid {step.grid} is past CUDA's limits")
    arguments = lay_out(step.arguments)
    skipped = first_parameter_offset(cubin) if arguments.maps else 0
    attributes, count = _attributes(int(step.cluster), bool(step.early and arch >= 90))

    record = Layout()
    record.add(constant("Q", entries.launch, kernel, skipped + arguments.size))
    record.add(constant("I", *step.grid, *step.block, step.shared_bytes, 0))
    record.add_blank(8, Blank.STREAM)
    record.add(constant("Q", ctypes.addressof(attributes), count), constant("B", *[0] * skipped))
    record.add_layout(arguments)
    for recipe, offset in zip(record.maps, record.map_offsets, strict=True):
        record.pad_to(8)
        start = record.size
        _add_recipe(record, recipe, entries)
        record.patches.append(Patch(offset, TENSOR_MAP_BYTES, Blank.TENSOR_MAP, start))
    return record


def _add_recipe(record: Layout, recipe: TensorMap, entries: Entries) -> None:
    def padded(values: tuple[int, ...]) -> tuple[int, ...]:
        return (*values, *[1] * (_MOST_MAP_DIMENSIONS - len(values)))

    record.add(
        constant("Q", entries.encode_map),
        Buffer(recipe.slot),
        constant("Q", *padded(recipe.sizes), *padded(recipe.byte_strides)),
        constant("I", *padded(recipe.box), *padded(()), recipe.data_type, len(recipe.sizes)),
        # No interleave, the 128-byte swizzle, 256-byte L2 fetches, and zeros outside the tensor.
        constant("I", 0, 3, 3, 0),
    )


_kept: dict[bytes, "ctypes.Array[ctypes.c_char]"] = {}


def _attributes(cluster: int, early: bool) -> tuple["ctypes.Array[ctypes.c_char]", int]:
    """Return a CUlaunchAttribute array that is never freed, and its length."""
    packed = _ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1) * (cluster > 1)
    packed += _ATTRIBUTE.pack(_EARLY_START, 1, 0, 0) * early
    array = _kept.setdefault(packed, ctypes.create_string_buffer(packed))
    return array, len(packed) // _ATTRIBUTE.size
