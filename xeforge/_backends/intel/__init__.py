"""Intel's GPUs, and porting CUDA code to them."""
