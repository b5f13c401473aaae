"""Chooses the target and the device, from the settings and from what is attached."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xeforge._backends import GPUS, backend_for, catalogue
from xeforge._backends.cpu.backend import CpuBackend
from xeforge._core.errors import Fatal, InputError, UnsupportedGpu, WorkerError
from xeforge._core.settings import Settings
from xeforge._core.target import Selection, Target, VisibleGpu
from xeforge._core.triton_versions import same_release
from xeforge._verify.on_device import Device
from xeforge._worker.fleet import Host, Slot, WorkerLost
from xeforge._worker.pool import Pool

_GPU_NODES = {nodes for backend in GPUS.values() for nodes in backend.device_files}


def _ask(host: Host, job: str, *args: Any) -> Any:
    with contextlib.closing(host.worker()) as worker:
        return worker.call(job, *args)


def visible_gpus(host: Host, under: tuple[str, Selection] | None = None) -> list[VisibleGpu]:
    return list(_ask(host, "xeforge._execution.gpu.visible", under))


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The target, the device, and the GPUs that were seen in choosing them."""

    pool: Pool
    target: Target
    device: Device
    measures: bool = False
    """Whether the device is the target, so that measurement decides."""
    gpus: Sequence[VisibleGpu] = ()

    @property
    def is_on_gpu(self) -> bool:
        return self.device.name in GPUS


def _calibrated(pool: Pool, target: Target, selection: Selection) -> Target:
    has_estimates = {"bandwidth_gbs", "matrix_tflops"} & {*target.unconfirmed}
    if not has_estimates and not backend_for(target).needs_driver_facts:
        return target
    try:
        found: Target = _ask(pool, "xeforge._execution.probe.calibrated", target, selection)
    except WorkerError as error:
        raise Fatal(f"a worker cannot start on the {target.product}: {error}") from None
    return found


def follow(
    machine: Hardware, settings: Settings, used: Selection, cluster: Sequence[Host]
) -> tuple[Target, list[Slot]]:
    """The target and the places for timing, once it is known which GPU the workload `used`."""
    pool = machine.pool
    family = machine.device.name
    gpus = machine.gpus
    if used.variables != GPUS[family].selection(os.environ).variables:
        gpus = visible_gpus(pool, (family, used))
    if used.ordinal >= len(gpus):
        raise InputError(f"the workload's own {dict(used.variables)} hides every {family} GPU")
    own = gpus[used.ordinal]
    targets = [catalogue.attached(each.facts) for each in gpus]
    target = targets[used.ordinal]
    places = {own.alone.identity: Slot(pool, used)}
    # Code that names a GPU by its number would not run where that GPU is the only one.
    is_bound = used.ordinal != 0 or settings.gpu is not None
    if settings.target and target.name != machine.target.name and machine.measures:
        named = [each for each in targets if each.name == machine.target.name]
        if is_bound or not named:
            raise InputError(
                f"--target is {machine.target.name}, but the workload chose the {target.product}",
                "Leave out --target to measure there, or add --device interpreter to predict.",
            )
        target = named[0]
        places = {}
    elif not machine.measures:
        return machine.target, list(places.values())
    for host in () if is_bound else (pool, *cluster):
        with contextlib.suppress(WorkerLost, WorkerError):
            for gpu in gpus if host is pool else visible_gpus(host):
                if gpu.facts["product"] == target.product:
                    places.setdefault(gpu.alone.identity, Slot(host, gpu.alone))
    stations = list(places.values())
    assert stations[0].gpu is not None
    return _with_named_triton(_calibrated(pool, target, stations[0].gpu), settings), stations


def opencl_cpu(pool: Pool) -> Target:
    CpuBackend.require_runtime()
    try:
        return catalogue.cpu_target(_ask(pool, "xeforge._backends.cpu.opencl.attached"))
    except WorkerError as error:
        hint = CpuBackend.repair_hint()
        raise InputError(f"the opencl device does not start: {error}", hint) from None


def _device_without_gpu(target: Target, device: str | None, pool: Pool) -> Device:
    """Where it shares the target's compiler, the CPU is a second check, even if not asked for."""
    if device not in (None, "interpreter", "opencl", target.family):
        raise InputError(f"the {target.name} is not a {device} GPU", "Leave out --device.")
    if device is None and target.family == CpuBackend.family:
        with contextlib.suppress(InputError):
            opencl_cpu(pool)
            return Device("opencl", thorough=False)
    return Device(device or "interpreter")


def _gpus(pool: Pool, device: str | None, can_predict: bool) -> list[VisibleGpu]:
    if device not in GPUS and not any(glob.glob(nodes) for nodes in _GPU_NODES):
        return []
    try:
        return visible_gpus(pool)
    except UnsupportedGpu:
        if device in GPUS or not can_predict:
            raise
        return []


def _choose(settings: Settings, pool: Pool, default: str | None) -> Hardware:
    named = catalogue.named(settings.target) if settings.target else None
    device = settings.device
    if device == "opencl":
        if named and named.family != CpuBackend.family:
            compiler = f"{CpuBackend.vendor}'s compiler"
            message = f"the opencl device runs {compiler}, which says nothing of the {named.name}"
            raise InputError(message, "Leave out --device.")
        cpu = opencl_cpu(pool)
        return Hardware(pool=pool, target=named or cpu, device=Device(device), measures=not named)
    gpus = [] if named and device == "interpreter" else _gpus(pool, device, bool(named or default))
    attached = [catalogue.attached(each.facts) for each in gpus[settings.gpu or 0 :]]
    if device not in (None, "interpreter", *(each.family for each in attached)):
        hint = "Use --device interpreter, with --target."
        raise InputError(f"no {device} device is attached", hint)
    for target in attached:
        if named is None or named.name == target.name:
            measures = device != "interpreter"
            chosen = Device(device or target.family)
            return Hardware(pool=pool, target=target, device=chosen, measures=measures, gpus=gpus)
    if named is None and default is None:
        hint = f"Name one with --target: {' '.join(catalogue.names())}"
        raise InputError("no GPU is attached, so there is no default target", hint)
    target = named or catalogue.named(default or "")
    if attached and attached[0].family == target.family:
        local = attached[0]
        target = replace(target, triton=local.triton, block_pointers=local.block_pointers)
    chosen = _device_without_gpu(target, device, pool)
    return Hardware(pool=pool, target=target, device=chosen, gpus=gpus)


def _with_named_triton(target: Target, settings: Settings) -> Target:
    """With `--triton-version`. Another release's features are then told from its number."""
    version = settings.triton_version or target.triton
    if same_release(version, target.triton):
        return replace(target, triton=version)
    return replace(target, triton=version, block_pointers=None)


def choose(settings: Settings, pool: Pool, default: str | None) -> Hardware:
    """On a GPU the target is provisional, since the workload may choose another one."""
    found = _choose(settings, pool, default)
    return replace(found, target=_with_named_triton(found.target, settings))
