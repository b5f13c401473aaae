"""Chooses the target and the device, from the settings and from what is attached."""

from __future__ import annotations

import contextlib
import glob
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xeforge._records.errors import InputError, WorkerError
from xeforge._records.settings import Settings
from xeforge._records.target import Target
from xeforge._targets import catalogue, toolchain
from xeforge._verify.on_device import Device
from xeforge._worker.fleet import Fleet, Host, Lost, Place, Places
from xeforge._worker.pool import Pool

_GPU_NODES = ("/dev/nvidia*", "/dev/dri/render*", "/dev/dxg")


def _ask(host: Host, job: str, *args: Any) -> Any:
    with contextlib.closing(host.worker()) as worker:
        return worker.call(job, *args)


def _stations(hosts: Sequence[Host], target: Target) -> list[Place]:
    """One for each GPU that is the same product as the target, however many hosts see it."""
    found: dict[str, Place] = {}
    for host in hosts:
        with contextlib.suppress(Lost, WorkerError):
            for product, identity, environ in _ask(
                host, "xeforge._devices.gpu.visible", target.family
            ):
                if product == target.product:
                    found.setdefault(identity, Place(host, environ))
    return list(found.values())


def fleet(
    pool: Pool, cluster: tuple[Sequence[Host], Sequence[Host]] | None, gpu: Target | None
) -> Fleet:
    """`cluster` has hosts for CPUs and for GPUs. `gpu` is the target, if it is an attached GPU."""
    cpus, gpus = cluster or ((), ())
    local = Fleet.local(pool)
    stations = (_stations([pool, *gpus], gpu) if gpu else []) or local.stations.all
    lanes = [Place(host) for host in (pool, *cpus)] if cpus else local.lanes.all
    return Fleet(Places(lanes), Places(stations), cluster is not None)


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
