"""`opkiln run`: build and run a whole CUDA or BANG C program."""
