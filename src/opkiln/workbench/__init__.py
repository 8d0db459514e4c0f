"""The tools: check kernels, time them, and report on the machine."""
