"""Whole codebases: the inventory, the profile, the pass over each file, and the report."""
