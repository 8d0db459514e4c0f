"""The BANG C simulator: the host compiler builds a .mlu file against include/ and links native/."""
