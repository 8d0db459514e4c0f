"""The fused kernels of a decoding step, which `model.generate` captures in a CUDA graph.

They are not operators. `attend` writes to the cache that it is given, and all read some of their
tensors before the previous kernel has ended. Each call is planned anew, since it is then replayed.
With CPU tensors they run in the simulator.
"""

from opkiln.ops.decoding.arguments import OLDEST_ARCH, Norm, has_whole_vectors
from opkiln.ops.decoding.attend import attend, can_attend
from opkiln.ops.decoding.normalize import normalize
from opkiln.ops.decoding.project import MOST_LAYERS, MOST_ROWS, Layer, can_project, project

__all__ = [
    "MOST_LAYERS",
    "MOST_ROWS",
    "OLDEST_ARCH",
    "Layer",
    "Norm",
    "attend",
    "can_attend",
    "can_project",
    "has_whole_vectors",
    "normalize",
    "project",
]
