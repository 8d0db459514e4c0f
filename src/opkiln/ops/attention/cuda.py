"""The variants of attention and its gradients, best first."""

from opkiln.ops.attention.naive import NAIVE

FORWARD = BACKWARD = MASK_BACKWARD = (NAIVE,)
