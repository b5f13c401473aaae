"""A differential test of what `optimize` writes. Nothing in this package imports xeforge."""
