"""Workers on a Ray cluster. Each actor keeps a pool of its own, so the usual limits hold there."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import logging
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xeforge._core.errors import InputError, XeforgeError
from xeforge._isolation.policy import Means
from xeforge._store import scratch
from xeforge._worker import isolation
from xeforge._worker.env_filter import EnvFilter
from xeforge._worker.fleet import Lost
from xeforge._worker.pool import Pool, Worker

_MAX_ACTORS = 64
_START_SECONDS = 60.0
_GRACE_SECONDS = 330.0
_numbers = itertools.count()


class _Actor:
    def __init__(
        self, preload: Sequence[str], environ: Mapping[str, str], curtain: EnvFilter
    ) -> None:
        # Ray ends an actor by killing it, so the next run on its node removes the folder.
        self._resources = contextlib.ExitStack()
        folder = self._resources.enter_context(scratch.folder())
        self._pool = Pool(preload, curtain({**os.environ, **environ}), folder / "workers.log")
        self._workers: dict[int, Worker] = {}

    def ready(self, needs_kernel: bool) -> None:
        """What writes is left out of replays only where the recording's machine cannot isolate."""
        if needs_kernel and isolation.strongest() is Means.PYTHON:
            raise XeforgeError("this node cannot isolate a worker")

    def call(
        self, number: int, setup: tuple[Any, ...], job: str, args: Any, seconds: float
    ) -> tuple[bool, Any]:
        if number not in self._workers:
            self._workers[number] = self._pool.worker(*setup)
        try:
            return True, self._workers[number].call(job, *args, seconds=seconds)
        except XeforgeError as error:
            return False, error

    def close(self, number: int) -> None:
        if worker := self._workers.pop(number, None):
            worker.close()


class RemoteHost:
    def __init__(self, ray: Any, actor: Any) -> None:
        self.ray = ray
        self.actor = actor

    def worker(self, *setup: Any) -> _RemoteWorker:
        return _RemoteWorker(self, setup)


class _RemoteWorker:
    def __init__(self, host: RemoteHost, setup: tuple[Any, ...]) -> None:
        self._ray = host.ray
        self._actor = host.actor
        self._number = next(_numbers)
        self._setup = setup

    def call(self, job: str, *args: Any, seconds: float = 120.0) -> Any:
        try:
            pending = self._actor.call.remote(self._number, self._setup, job, args, seconds)
            succeeded, result = self._ray.get(pending, timeout=seconds + _GRACE_SECONDS)
        except self._ray.exceptions.RayError as error:
            raise Lost(str(error)) from None
        if not succeeded:
            raise result
        return result

    def close(self) -> None:
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._actor.close.remote(self._number)


def _connect(address: str) -> Any:
    try:
        ray = importlib.import_module("ray")
    except ImportError:
        raise InputError("--ray needs Ray", "Run: pip install 'xeforge[ray]'") from None
    try:
        # Ray itself goes on trying for minutes.
        if match := re.fullmatch(r"(?:ray://)?(.+):(\d+)", address):
            socket.create_connection((match[1].strip("[]"), int(match[2])), timeout=10).close()
        elif address != "auto":
            raise ValueError("an address is HOST:PORT, ray://HOST:PORT or auto")
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise InputError(f"cannot reach Ray at {address}: {error}") from None
    return ray


@contextlib.contextmanager
def hosts(
    address: str,
    preload: Sequence[str],
    environ: Mapping[str, str],
    curtain: EnvFilter,
    with_gpus: bool,
) -> Iterator[tuple[list[RemoteHost], list[RemoteHost]]]:
    """One host for each of the cluster's free CPUs, and one for each free GPU."""
    ray = _connect(address)

    def start(resource: str, **needs: int) -> list[RemoteHost]:
        count = min(_MAX_ACTORS, int(ray.available_resources().get(resource, 0)))
        actors = [
            ray.remote(_Actor).options(**needs).remote(preload, environ, curtain)
            for _ in range(count)
        ]
        answers = [
            actor.ready.remote(isolation.strongest() is not Means.PYTHON) for actor in actors
        ]
        ray.wait(answers, num_returns=len(answers), timeout=_START_SECONDS) if answers else None
        started = []
        for actor, answer in zip(actors, answers, strict=True):
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(answer, timeout=0)
                started.append(RemoteHost(ray, actor))
        return started

    try:
        cpus = start("CPU", num_cpus=1)
        gpus = start("GPU", num_cpus=0, num_gpus=1) if with_gpus else []
        if not cpus and not gpus:
            hint = "Its nodes need a free CPU, a means of isolation, and this Python environment."
            raise InputError(f"no worker started on the Ray cluster at {address}", hint)
        yield cpus, gpus
    finally:
        ray.shutdown()
