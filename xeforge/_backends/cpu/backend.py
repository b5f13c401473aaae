"""The backend for the CPU: Intel's compiler builds a kernel, and its OpenCL runtime runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from xeforge._backends.base import Obstacle
from xeforge._backends.intel import toolchain
from xeforge._backends.intel.backend import XpuBackend
from xeforge._core.errors import InputError
from xeforge._core.target import CPU

if TYPE_CHECKING:
    from xeforge._analysis.index import Module
    from xeforge._compat.frontend import Specialised
    from xeforge._core.evidence import CompileFacts


class CpuBackend(XpuBackend):
    device = CPU
    quick_code = 600

    @staticmethod
    def require_runtime() -> None:
        if not toolchain.has_opencl():
            hint = toolchain.unsupported() or f"Run `{toolchain.SETUP}`."
            raise InputError("the opencl device is not installed", hint)

    @staticmethod
    def repair_hint() -> str:
        return f"Delete {toolchain.root()}, and run `{toolchain.SETUP}`."

    def compile_facts(self, specialised: Specialised) -> CompileFacts:
        from xeforge._backends.cpu import opencl

        return opencl.compile_facts(specialised)

    def obstacles(self, module: Module) -> Sequence[Obstacle]:
        # Its tensors are the fake device's, which answer to any vendor's name.
        return self.kernel_obstacles(module)


BACKEND = CpuBackend
