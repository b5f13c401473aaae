"""Runs Triton's IR on NumPy, many programs at a time.

`machine` has the control flow and the memory ops, and `arithmetic` the pure ops. On those,
`execute` runs a launch with its data, and `trace` follows only its addresses.
"""
