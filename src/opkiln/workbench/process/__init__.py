"""Run code that may crash, hang or flood its output in a child process, within limits."""
