"""The flow of `doctor`: tries each compiler and device on a small kernel."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata

from xeforge._backends import catalogue, ocloc, toolchain
from xeforge._core import vendors
from xeforge._core.errors import XeforgeError
from xeforge._core.reports import Check
from xeforge._core.target import Target
from xeforge._driver import machine
from xeforge._isolation.policy import Means
from xeforge._store import scratch
from xeforge._worker import isolation
from xeforge._worker.pool import Pool

_PROBE = "xeforge._execution.probe."
_SETUP = toolchain.SETUP
_TRITONS = ("triton", "triton-xpu", "pytorch-triton-xpu", "pytorch-triton")
_GET_TRITON = "pip install 'triton>=3.6,<3.10' (with an Intel GPU: the one that its torch brings)"
_HELD_BY = {
    Means.NAMESPACES: "writes go to a private copy, and there is no network",
    Means.SECCOMP: "writes go to a scratch folder, and connections are refused",
    Means.LANDLOCK: "writes and connections are refused",
    Means.PYTHON: "Python's own writes are refused, and what was seen to write is not replayed",
}
_GET_ISOLATION = "use Linux 5.9 or later, with seccomp filters or user namespaces allowed"


def _version(*distributions: str) -> str:
    for name in distributions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return ""


def _failure(pool: Pool, job: str, *args: object) -> str:
    try:
        with contextlib.closing(pool.worker(isolated=True)) as worker:
            return str(worker.call(_PROBE + job, *args))
    except XeforgeError as error:
        return error.message


def _installed() -> Iterator[Check]:
    def check(name: str, state: str, remedy: str, ok: bool = True) -> Check:
        ok = ok and bool(state)
        return Check("installed", name, ok, state or "missing", "" if ok else remedy)

    torch = _version("torch")
    triton = _version(*_TRITONS)
    yield check("python", f"{sys.version.split()[0]} ({sys.executable})", "")
    yield check("torch", torch, "pip install torch (the build for your GPU)")
    yield check(
        "triton",
        triton,
        _GET_TRITON,
        (3, 6) <= vendors.release(triton) <= vendors.release(vendors.CURRENT_TRITON),
    )
    if ipex := _version("intel-extension-for-pytorch"):
        matches = vendors.same_release(ipex, torch)
        state = ipex if matches else f"{ipex}, which is for another torch and is not imported"
        yield check("ipex", state, "pip uninstall intel-extension-for-pytorch", matches)
    for name, part in (
        ("Intel's Triton", toolchain.COMPILER),
        ("OpenCL runtime", toolchain.RUNTIME),
    ):
        yield check(name, str(part.folder) * part.installed, toolchain.unsupported() or _SETUP)
    yield check("ocloc", ocloc.version(), toolchain.GET_OCLOC)


def _isolation() -> Iterator[Check]:
    means = isolation.strongest()
    yield Check(
        "isolation",
        "replays",
        means.redirects,
        f"{means}: {_HELD_BY[means]}",
        "" if means.redirects else _GET_ISOLATION,
    )
    if Means.SECCOMP in isolation.available():
        state = "seccomp: it goes on, and its later writes are discarded"
        remedy = ""
    elif means is Means.PYTHON:
        state = "it is stopped, so later calls are not recorded"
        remedy = _GET_ISOLATION
    else:
        state = f"it is stopped, and run again under {means}"
        remedy = ""
    yield Check("isolation", "made-up values", not remedy, state, remedy)


def _devices(pool: Pool, gpu: Target | None) -> Iterator[Check]:
    problem = _failure(pool, "run", "interpreter", catalogue.named("h100"))
    yield Check(
        "devices", "interpreter", not problem, problem or "verifies", _GET_TRITON * bool(problem)
    )
    try:
        cpu = machine.opencl_cpu(pool)
        problem = _failure(pool, "run", "opencl", cpu)
        remedy = f"delete {toolchain.root()}, then {_SETUP}" * bool(problem)
        yield Check(
            "devices",
            "opencl",
            not problem,
            problem or f"verifies and times on {cpu.product}",
            remedy,
        )
    except XeforgeError as error:
        yield Check("devices", "opencl", False, error.message, error.hint)
    for family, vendor in (("cuda", "NVIDIA"), ("xpu", "Intel")):
        remedy = f"with an {vendor} GPU: install its driver, and torch's {family} build"
        if gpu is None or gpu.family != family:
            yield Check("devices", family, False, f"torch sees no {vendor} GPU", remedy)
        else:
            problem = _failure(pool, "run", family, gpu)
            state = problem or f"verifies and times on {gpu.product}"
            yield Check("devices", family, not problem, state, remedy * bool(problem))


def _target(pool: Pool, target: Target, gpus: Sequence[Target]) -> Check:
    def check(state: str, remedy: str = "") -> Check:
        return Check("targets", target.name, not remedy, state, remedy)

    if any(gpu.name == target.name for gpu in gpus):
        return check("attached: measured")
    if target.is_intel_gpu and not toolchain.COMPILER.installed:
        return check("predicted, from hardware facts alone", toolchain.unsupported() or _SETUP)
    if problem := _failure(pool, "compile_for", target):
        return check(
            f"its compiler fails: {problem}", _SETUP if target.is_intel_gpu else _GET_TRITON
        )
    if not target.is_intel_gpu:
        return check("predicted, with NVIDIA's compiler")
    state = f"predicted, with Intel's Triton {toolchain.TRITON}"
    device = ocloc.device_for(target)
    if not device:
        return check(f"{state}, but with no registers or spills", toolchain.GET_OCLOC)
    if device != (own := target.architectures[0]):
        return check(
            f"{state} and ocloc for {device}, in place of {own}",
            f"install an ocloc that knows {own}",
        )
    return check(f"{state} and ocloc for {device}")


def examine() -> list[Check]:
    with scratch.folder() as folder:
        env = dict(os.environ, TRITON_CACHE_DIR=str(folder))
        env.pop("TRITON_INTERPRET", None)
        with contextlib.closing(Pool([_PROBE[:-1]], env, folder / "log")) as pool:
            gpus = []
            unusable = []
            try:
                gpus = machine.attached_gpus(pool)
            except XeforgeError as error:
                unusable = [Check("devices", "GPU", False, error.message, error.hint)]
            targets = (_target(pool, catalogue.named(name), gpus) for name in catalogue.names())
            devices = itertools.chain(_devices(pool, gpus[0] if gpus else None), unusable)
            return list(itertools.chain(_installed(), _isolation(), devices, targets))
