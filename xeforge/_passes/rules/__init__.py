"""The rules that patterns name: the rewrites that a template cannot express."""
