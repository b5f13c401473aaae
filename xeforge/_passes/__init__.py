"""The pattern library, and the rules that turn findings into candidates."""
