"""Follows block pointers through kernels and their helpers, by reading alone."""
