"""Compiler facts, access traces, the cost model, and timings."""
