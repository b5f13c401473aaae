"""Finds a kernel's tunable parameters, searches them, and writes the best configs back."""
