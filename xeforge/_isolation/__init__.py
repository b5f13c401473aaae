"""Keeps a process that runs the user's code from changing files or reaching the network.

`policy` says what a process may change. `confinement` enforces that with the strongest mechanism
that the machine has: `namespaces`, a seccomp `supervisor`, `landlock`, or Python's `audit` hooks.
"""
