"""Facts about GPUs, and their vendors' compilers."""
