"""The project's words as frozen dataclasses, and its errors."""
