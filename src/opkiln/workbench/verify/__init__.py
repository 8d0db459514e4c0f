"""Decide whether a result is correct: the accuracy rule, the float64 oracle and guarded memory."""
