"""Evidence from the vendors' profilers: Nsight Compute and unitrace."""
