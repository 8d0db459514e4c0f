"""The CUDA backend: NVRTC makes a cubin, and the driver API launches it."""
