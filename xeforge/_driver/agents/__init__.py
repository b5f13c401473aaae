"""Explorers that look across operations, each from a plan of its own."""
