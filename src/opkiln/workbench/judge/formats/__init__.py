"""Judge problems that bring their own PyTorch reference: KernelBench's and GPU MODE's."""
