"""NumPy's types by name, with bfloat16 and the 8-bit floats."""

import importlib
from typing import Any

import numpy as np

_EXTRAS = "ml_dtypes"
"""Some releases are slow to import, so a process does that only when it meets those types."""


def named(name: str) -> np.dtype[Any]:
    is_extra = name not in np.sctypeDict
    found = getattr(importlib.import_module(_EXTRAS), name, name) if is_extra else name
    dtype: np.dtype[Any] = np.dtype(found)
    return dtype


def limits(dtype: np.dtype[Any]) -> Any:
    """As `numpy.finfo`."""
    is_own = np.issubdtype(dtype, np.floating) and dtype.itemsize > 1
    return (np if is_own else importlib.import_module(_EXTRAS)).finfo(dtype)
