"""The calls that the original handles, besides those like the recorded ones."""
