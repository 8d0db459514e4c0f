"""The CPU backend: C++ built at first use, run on the threads of PyTorch."""
