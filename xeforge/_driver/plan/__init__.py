"""Chooses one variant of each operation, for the whole model."""
