"""Runs Triton's IR on NumPy, many programs at a time."""
