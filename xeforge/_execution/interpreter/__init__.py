"""Runs Triton's IR on NumPy, many programs at a time.

`machine` has the control flow, `arithmetic` the pure ops, and `accesses` the memory ops. On those,
`execute` runs a launch with its data, and `trace` follows only its addresses.
"""
