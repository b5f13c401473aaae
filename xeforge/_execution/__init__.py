"""Where kernels run: an attached GPU, or the CPU behind a stand-in for one."""
