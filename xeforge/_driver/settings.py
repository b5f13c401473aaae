"""The names under which `tuning` imports `_core/settings.py`."""

from xeforge._core.settings import resolve
from xeforge._core.settings import validate as resolve_alone

__all__ = ["resolve", "resolve_alone"]
