"""One folder for each operator or close family: its contract, and its kernels by backend."""
