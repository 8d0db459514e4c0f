# With out=, the result goes straight to its buffer.
import torch


def solve(input, output, lo, hi, N):
    torch.clamp(input, lo, hi, out=output)
