"""Triton on the simulated GPU: the real compiler, and then an interpreter that checks accesses."""
