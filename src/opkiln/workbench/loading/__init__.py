"""Make the functions of a user's CUDA or BANG C file callable with tensors."""
