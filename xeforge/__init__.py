"""xeforge makes Triton GPU kernels right and fast on Intel XPU and NVIDIA GPUs.

The `xeforge` command and the names in `__all__` are public. Everything whose path has a leading
underscore is private, and may change in any release.
"""

from __future__ import annotations

import typing as _typing
from importlib import import_module as _import

if _typing.TYPE_CHECKING:
    from xeforge._core.version import __version__
    from xeforge._runtime.bundle import Bundle
    from xeforge._runtime.decorator import optimize
    from xeforge._runtime.notices import TuningWarning
    from xeforge._runtime.whole_model import optimize_module

__all__ = ["Bundle", "TuningWarning", "__version__", "optimize", "optimize_module"]

_HOMES = {
    "Bundle": "_runtime.bundle",
    "TuningWarning": "_runtime.notices",
    "__version__": "_core.version",
    "optimize": "_runtime.decorator",
    "optimize_module": "_runtime.whole_model",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'xeforge' has no attribute {name!r}")
    globals()[name] = getattr(_import(f"xeforge.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
