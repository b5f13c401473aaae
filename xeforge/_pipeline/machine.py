"""Chooses the target and the device, from the settings and from what is attached."""

from __future__ import annotations

import contextlib
import glob
from dataclasses import replace
from typing import Any

from xeforge._records.errors import InputError, WorkerError
from xeforge._records.settings import Settings
from xeforge._records.target import Target
from xeforge._targets import catalogue, toolchain
from xeforge._verify.on_device import Device
from xeforge._worker.pool import Pool

_GPU_NODES = ("/dev/nvidia*", "/dev/dri/render*", "/dev/dxg")


def _ask(pool: Pool, job: str) -> Any:
    with contextlib.closing(pool.worker()) as worker:
        return worker.call(job)


def attached_gpu(pool: Pool) -> Target | None:
    facts = _ask(pool, "xeforge._devices.gpu.attached")
    return catalogue.attached(facts) if facts else None


def opencl_cpu(pool: Pool) -> Target:
    if not toolchain.has_opencl():
        hint = toolchain.unsupported() or f"Run `{toolchain.SETUP}`."
        raise InputError("the opencl device is not installed", hint)
    try:
        return catalogue.cpu(_ask(pool, "xeforge._devices.opencl.attached"))
    except WorkerError as error:
        hint = f"Delete {toolchain.RUNTIME.folder}, and run `{toolchain.SETUP}`."
        raise InputError(f"the opencl device does not start: {error}", hint) from None


def _unattached(target: Target, device: str | None, pool: Pool) -> Device:
    """For Intel, the CPU is a second check even if it was not asked for."""
    if device not in (None, "interpreter", "opencl", target.family):
        raise InputError(f"the {target.name} is not a {device} GPU", "Leave out --device.")
    if device is None and target.is_intel_gpu:
        with contextlib.suppress(InputError):
            opencl_cpu(pool)
            return Device("opencl", thorough=False)
    return Device(device or "interpreter")


def _choose(settings: Settings, pool: Pool, default: str | None) -> tuple[Target, Device, bool]:
    named, device = catalogue.named(settings.target) if settings.target else None, settings.device
    if device == "opencl":
        if named and not named.is_intel_gpu:
            message = (
                f"the opencl device runs Intel's compiler, which says nothing of the {named.name}"
            )
            raise InputError(message, "Leave out --device.")
        cpu = opencl_cpu(pool)
        return named or cpu, Device(device), named is None
    may_have_gpu = device in ("cuda", "xpu") or any(glob.glob(nodes) for nodes in _GPU_NODES)
    needs_probe = may_have_gpu and not (named and device == "interpreter")
    attached = attached_gpu(pool) if needs_probe else None
    if device not in (None, "interpreter", attached and attached.family):
        raise InputError(
            f"no {device} device is attached", "Use --device interpreter, with --target."
        )
    if attached and (named is None or named.name == attached.name):
        return attached, Device(device or attached.family), device != "interpreter"
    if named is None and default is None:
        hint = f"Name one with --target: {' '.join(catalogue.names())}"
        raise InputError("no GPU is attached, so there is no default target", hint)
    target = named or catalogue.named(default or "")
    if attached and attached.family == target.family:
        target = replace(target, triton=attached.triton)
    return target, _unattached(target, device, pool), False


def choose(settings: Settings, pool: Pool, default: str | None) -> tuple[Target, Device, bool]:
    """Also says whether the device is the target, so that measurement decides."""
    target, device, measures = _choose(settings, pool, default)
    return replace(target, triton=settings.triton_version or target.triton), device, measures
