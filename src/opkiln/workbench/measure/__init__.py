"""Decide whether a kernel is fast: timers, the hardware's limits and the peers to compare with."""
