"""Where kernels run: on an attached GPU, or on the CPU behind a fake device."""
