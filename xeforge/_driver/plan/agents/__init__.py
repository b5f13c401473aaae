"""What the agents of `--agents` do to a plan: find chains of operations, and fuse them."""
