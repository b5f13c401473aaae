"""Intel's offline compiler, which turns SPIR-V into a GPU's code and says what that needs."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from xeforge._backends.cache import cached
from xeforge._backends.intel.options import LARGE_REGISTERS
from xeforge._core.errors import XeforgeError
from xeforge._core.target import Target

_SECONDS = 60
_CALLS = "has_stack_calls"


def _run(*arguments: str, source: bytes = b"") -> tuple[int, str]:
    with tempfile.TemporaryDirectory(prefix="xeforge-") as folder:
        Path(folder, "kernel").write_bytes(source)
        try:
            done = subprocess.run(
                ["ocloc", *arguments],
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return 1, f"error: it did not finish within {_SECONDS} s"
        except OSError as error:
            return 1, f"error: {error.strerror}"
        # A query's answer goes to a file.
        answers = [path.read_bytes() for path in Path(folder).glob("OCL_*")]
        binaries = b"".join(path.read_bytes() for path in Path(folder).glob("*.bin"))
        answers += re.findall(_CALLS.encode(), binaries)
    return done.returncode, b"".join([done.stdout, *answers]).decode(errors="replace")


@cache
def version() -> str:
    """Empty if there is no ocloc."""
    if shutil.which("ocloc") is None:
        return ""
    found = re.search(r"\d+\.\d+", _run("query", "OCL_DRIVER_VERSION")[1])
    return found[0] if found else "of unknown version"


@cache
def _knows(device: str, extension: str = "__OPENCL_VERSION__") -> bool:
    command = ("compile", "-file", "kernel", "-device", device)
    source = f"#ifndef {extension}\n#error\n#endif\nkernel void k() {{}}".encode()
    return cached((version(), device, source), lambda: _run(*command, source=source)[0] == 0)


def lacks_block_io(target: Target) -> bool:
    device = device_for(target)
    return bool(device) and not _knows(device, "cl_intel_subgroup_2d_block_io")


def device_for(target: Target) -> str:
    """The target's own architecture if ocloc knows it, else the nearest that it does."""
    return next(filter(_knows, target.architectures), "") if version() else ""


def spill_bytes(spirv: bytes, device: str, registers: int) -> int | None:
    """For each hardware thread, which is one warp. Raises if it cannot be built for the device.

    None if the kernel calls something that ocloc lacks, since it then hides its spills.
    """
    command = ["compile", "-file", "kernel", "-spirv_input", "-device", device, "--format", "zebin"]
    if registers == LARGE_REGISTERS:
        command += ["-options", "-cl-intel-256-GRF-per-thread"]
    status, output = cached((version(), command, spirv), lambda: _run(*command, source=spirv))
    if status:
        lines = [line.strip() for line in output.splitlines() if line.strip()] or ["it crashed"]
        raise XeforgeError(next((line for line in lines if "error" in line.lower()), lines[-1]))
    if _CALLS in output:
        return None
    # A build that spills is tried again with other heuristics, and the last figure holds.
    spills = re.findall(r"spilled around (\d+)", output)
    register_bytes = 32 if device.startswith("acm") else 64
    return register_bytes * int(spills[-1]) if spills else 0
