"""The CPU, which runs compiled kernels as the `opencl` device."""
