"""The Triton variants of copy and reshape."""

from opkiln.core.registry import register_named
from opkiln.ops.copy import copy_loop, reshape_loop
from opkiln.ops.transpose.triton import copy_variants

register_named("copy", triton=copy_variants(copy_loop))
register_named("reshape", triton=copy_variants(reshape_loop))
