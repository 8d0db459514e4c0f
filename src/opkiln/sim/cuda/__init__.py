"""The CUDA simulator: the host compiler builds CUDA C++ against include/ and links native/."""
