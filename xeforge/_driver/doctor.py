"""The flow of `doctor`: tries each compiler and device on a small kernel."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata

from xeforge._backends import GPUS, ORIGIN, TRITON_PACKAGES, backend_for, catalogue
from xeforge._backends.cpu.backend import CpuBackend
from xeforge._core.errors import XeforgeError
from xeforge._core.reports import CheckResult
from xeforge._core.target import Target
from xeforge._core.triton_versions import CURRENT_TRITON, release
from xeforge._driver import machine
from xeforge._isolation.policy import Mechanism
from xeforge._store import scratch
from xeforge._worker import isolation
from xeforge._worker.pool import Pool

_PROBE = "xeforge._execution.probe."
_GET_TRITON = "pip install 'triton>=3.6,<3.10' (or the one that your GPU's build of torch brings)"
_ISOLATES = {
    Mechanism.NAMESPACES: "writes go to a private copy, and there is no network",
    Mechanism.SECCOMP: "writes go to a scratch folder, and connections are refused",
    Mechanism.LANDLOCK: "writes and connections are refused",
    Mechanism.PYTHON: "Python's own writes are refused, and what was seen to write is not replayed",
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


def _installed() -> Iterator[CheckResult]:
    check = CheckResult.installed
    torch = _version("torch")
    triton = _version(*TRITON_PACKAGES)
    yield check("python", f"{sys.version.split()[0]} ({sys.executable})", "")
    yield check("torch", torch, "pip install torch (the build for your GPU)")
    is_supported = (3, 6) <= release(triton) <= release(CURRENT_TRITON)
    yield check("triton", triton, _GET_TRITON, is_supported)
    for backend in GPUS.values():
        yield from backend.toolchain_checks(torch)


def _isolation() -> Iterator[CheckResult]:
    means = isolation.strongest()
    remedy = "" if means.redirects else _GET_ISOLATION
    yield CheckResult(
        "isolation", "replays", means.redirects, f"{means}: {_ISOLATES[means]}", remedy
    )
    remedy = ""
    if Mechanism.SECCOMP in isolation.available():
        state = "seccomp: it goes on, and its later writes are discarded"
    elif means is Mechanism.PYTHON:
        state = "it is stopped, so later calls are not recorded"
        remedy = _GET_ISOLATION
    else:
        state = f"it is stopped, and run again under {means}"
    yield CheckResult("isolation", "made-up values", not remedy, state, remedy)


def _devices(pool: Pool, gpu: Target | None) -> Iterator[CheckResult]:
    def tried(device: str, target: Target, remedy: str) -> CheckResult:
        if problem := _failure(pool, "run", device, target):
            return CheckResult("devices", device, False, problem, remedy)
        timing = "" if device == "interpreter" else f" and times on {target.product}"
        return CheckResult("devices", device, True, f"verifies{timing}")

    yield tried("interpreter", catalogue.named(ORIGIN.default_target), _GET_TRITON)
    try:
        yield tried("opencl", machine.opencl_cpu(pool), CpuBackend.repair_hint())
    except XeforgeError as error:
        yield CheckResult("devices", "opencl", False, error.message, error.hint)
    for family, backend in GPUS.items():
        remedy = f"with an {backend.vendor} GPU: install its driver, and torch's {family} build"
        if gpu and gpu.family == family:
            yield tried(family, gpu, remedy)
        else:
            yield CheckResult(
                "devices", family, False, f"torch sees no {backend.vendor} GPU", remedy
            )


def _target(pool: Pool, target: Target, gpus: Sequence[Target]) -> CheckResult:
    def check(state: str, remedy: str = "") -> CheckResult:
        return CheckResult("targets", target.name, not remedy, state, remedy)

    if any(gpu.name == target.name for gpu in gpus):
        return check("attached: measured")
    backend = backend_for(target)
    if backend.missing_compiler():
        return check("predicted, from hardware facts alone", backend.toolchain_remedy())
    if problem := _failure(pool, "compile_for", target):
        return check(f"its compiler fails: {problem}", backend.toolchain_remedy() or _GET_TRITON)
    state, remedy = backend.compiler_status()
    return check(f"predicted, {state}", remedy)


def examine() -> list[CheckResult]:
    with scratch.folder() as folder:
        env = dict(os.environ, TRITON_CACHE_DIR=str(folder))
        env.pop("TRITON_INTERPRET", None)
        with contextlib.closing(Pool([_PROBE[:-1]], env, folder / "log")) as pool:
            gpus = []
            unusable = []
            try:
                gpus = [catalogue.attached(each.facts) for each in machine.visible_gpus(pool)]
            except XeforgeError as error:
                unusable = [CheckResult("devices", "GPU", False, error.message, error.hint)]
            targets = (_target(pool, catalogue.named(name), gpus) for name in catalogue.names())
            devices = _devices(pool, gpus[0] if gpus else None)
            return [*_installed(), *_isolation(), *devices, *unusable, *targets]
