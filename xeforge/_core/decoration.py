"""How the rest of xeforge knows the decorator. It is apart so that the decorator starts quickly."""

DECORATOR = "xeforge.optimize"
WORKER = "XEFORGE_WORKER"
"""Set in xeforge's own child processes, where `@xeforge.optimize` does nothing."""
