"""Rewrites block pointers as tiles of pointers with masks."""
