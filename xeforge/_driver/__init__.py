"""The flows behind the commands."""
