"""Moves hot code that is no kernel into one, where the GPU pays."""
