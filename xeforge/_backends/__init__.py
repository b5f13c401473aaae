"""All that differs between GPU vendors. Each folder here holds one `Backend`, in `backend.py`.

Importing this package imports neither torch nor Triton.
"""

from __future__ import annotations

import importlib
import pkgutil

from xeforge._backends.base import Backend, GpuBackend
from xeforge._backends.nvidia.backend import NvidiaBackend
from xeforge._core.target import Target


def _discover() -> list[type[Backend]]:
    folders = (each.name for each in pkgutil.iter_modules(__path__) if each.ispkg)
    found = [importlib.import_module(f"{__name__}.{name}.backend").BACKEND for name in folders]
    return sorted(found, key=lambda each: (each is not ORIGIN, not issubclass(each, GpuBackend)))


ORIGIN: type[GpuBackend] = NvidiaBackend
"""The backend that Triton code is taken to be written for. A port must go on working there."""
BACKENDS = {backend.device: backend for backend in _discover()}
GPUS = {device: each for device, each in BACKENDS.items() if issubclass(each, GpuBackend)}
FAMILIES = tuple(GPUS)
"""torch's device types for the supported GPUs."""
PORTED_DEVICES = {device for device, backend in BACKENDS.items() if backend.needs_kernel_port}
"""The devices on which a kernel that was written for `ORIGIN` may be silently wrong."""
PORTED_GPUS = {device for device, backend in BACKENDS.items() if backend.needs_port}
TRITON_PACKAGES = tuple(name for backend in GPUS.values() for name in backend.triton_packages)


def backend_for(target: Target) -> Backend:
    """The backend of a target, bound to it."""
    return BACKENDS[target.name if target.is_cpu else target.family](target)
