"""Writes the code for `--offload`: a kernel for a chain of array operations, and its guard."""
