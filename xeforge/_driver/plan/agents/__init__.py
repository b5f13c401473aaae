"""`--agents`: searches that start from different plans, and fuse neighbouring operations."""
