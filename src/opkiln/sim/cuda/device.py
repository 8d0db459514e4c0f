"""The CUDA simulator inside this process."""

import ctypes
from typing import TYPE_CHECKING

from opkiln.core.errors import OpkilnError
from opkiln.sim.device import Device

if TYPE_CHECKING:  # It imports PyTorch, which `opkiln run` must not wait for.
    from opkiln.core.plan import TensorMap


class CudaDevice(Device):
    def set_budget(self, work: int, may_sample: bool) -> None:
        """Limit the work of the launches from now on, as native/budget.h says. 0 is no limit."""
        self.native.oksim_set_budget(ctypes.c_uint64(work), ctypes.c_bool(may_sample))

    def encode(self, recipe: "TensorMap", address: int) -> bytes:
        """Return the tensor map of a recipe, refusing what cuTensorMapEncodeTiled would."""
        encode = self.native.oksim_encode_tensor_map
        encode.restype = ctypes.c_char_p
        rank, encoded = len(recipe.sizes), ctypes.create_string_buffer(128)
        sizes, strides = ((ctypes.c_uint64 * rank)(*v) for v in (recipe.sizes, recipe.byte_strides))
        data_type, box = recipe.data_type, (ctypes.c_uint32 * rank)(*recipe.box)
        if fault := encode(encoded, data_type, rank, ctypes.c_size_t(address), sizes, strides, box):
            raise OpkilnError(f"cannot encode {recipe}: {fault.decode()}")
        return encoded.raw
