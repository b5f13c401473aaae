"""Whole codebases: the inventory, the profile, the plan, offload, and applying a patch."""
