"""A Triton histogram with a race: opkiln run examples/python/histogram.py"""

import torch
import triton
import triton.language as tl


@triton.jit
def count(values, bins):
    at = bins + tl.load(values + tl.program_id(0))
    tl.store(at, tl.load(at) + 1)  # This should be tl.atomic_add(at, 1).


values = torch.tensor([0, 2, 2, 1], device="cuda")
bins = torch.zeros(3, dtype=torch.int32, device="cuda")
count[(len(values),)](values, bins)
print(bins)
