"""Calls an operation on one case, in a worker, and reports all that the verifier compares."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from xeforge._backends import ORIGIN
from xeforge._backends.cpu import build_size
from xeforge._compat import autotuner, launches
from xeforge._compat.launches import Launch
from xeforge._core.calls import Array, Config, Entry, Named, TensorSpec, constexprs_of
from xeforge._core.errors import CannotRun, KernelFault, TooBig, WorkerError, describe
from xeforge._core.modules import module_of
from xeforge._core.outcomes import Case, Choice, Coverage, Outcome, Run, TensorResult, poison_byte
from xeforge._core.paths import real_path
from xeforge._execution import gpu
from xeforge._execution.allocation import Allocator
from xeforge._execution.fake_device import deferral
from xeforge._execution.fake_device.state import state
from xeforge._execution.interpreter.analysis import analyse
from xeforge._execution.interpreter.arithmetic import Numerics
from xeforge._execution.interpreter.execute import Observed, Options
from xeforge._execution.interpreter.launch import PreparedLaunch, pass_on
from xeforge._execution.interpreter.memory import place
from xeforge._execution.workload import program
from xeforge._execution.workload.build import Inputs, on_gpu
from xeforge._execution.workload.describe import Describer, Unrecordable
from xeforge._execution.workload.launch_log import LaunchLog, record_of
from xeforge._execution.workload.module_inputs import ModuleInputs, inputs_for
from xeforge._execution.workload.watchers import ExactTorch, TorchWatcher
from xeforge._isolation.audit import meter

_ELEMENTS_PER_SECOND = 1e7
_TRIALS = 6
_COUNTED_LAUNCHES = 64
_COMPARED_ELEMENTS = 1 << 22
"""Of a larger tensor, which only a GPU can fill, evenly spaced elements are compared."""


class _Replayer(launches.Handler):
    """Handles the launches of one replay: it picks their configs, runs them and logs them."""

    def __init__(self, case: Case, run: Run, allocator: Allocator) -> None:
        self.run = run
        self.allocator = allocator
        watch = not (run.exact or run.nudge)
        self.options = Options(Numerics(exact=run.exact), watch, case.undefined, run.notes_reads)
        self.observed = Observed()
        self.log = LaunchLog()
        observed = self.observed
        self.watcher = TorchWatcher(allocator, observed.written, observed.accumulated, self._spend)
        self.watcher.as_if_interpreted = run.as_if_interpreted
        self.configs = 1
        self.choices: list[Choice] = []
        self.seconds = 0.0
        self.passes_over = run.forced is None
        self.coverage = Coverage()
        self.narrowings: dict[str, str] = {}
        self.outputs: set[int] = set()
        """The storages that its launches on the interpreter may write."""
        self.has_written = False
        """Whether the launcher wrote to a file."""

    def choose(self, kernel: str, declared: list[Config]) -> Config | None:
        if self.run.forced and self.run.forced[0] == kernel:
            return self.run.forced[1]
        if state.interprets:
            # To the interpreter, configs that differ only in warps or stages are the same.
            declared = list({repr(constexprs_of(config)): config for config in declared}.values())
        self.configs = 1 if self.run.forced else max(self.configs, len(declared))
        if self.run.tune:
            return None
        chosen = declared[self.run.config % len(declared)]
        choice = Choice(kernel, constexprs_of(chosen), tuple(map(constexprs_of, declared)))
        if len(declared) > 1 and choice not in self.choices:
            self.choices.append(choice)
        return chosen

    def warm_up(self, launch: Launch) -> Any:
        with meter().paused():
            return pass_on(launch, program.current().setup.target)

    def _spend(self, seconds: float) -> None:
        if state.interprets:
            self.seconds += seconds
            if self.seconds > self.run.seconds:
                raise TooBig("it is too big to interpret")

    def _interpret(self, prepared: PreparedLaunch) -> None:
        self._spend(prepared.seconds())
        prepared.run(self.options, self.observed)
        facts = analyse(prepared.kernel)
        self.narrowings = {how: place(op) for how, op in facts.narrowings.items()} | self.narrowings
        self.coverage |= Coverage(frozenset(prepared.kernel.visited), facts.lines)

    def launch(self, launch: Launch) -> Any:
        with meter().paused():
            return self._launch(launch)

    def _launch(self, launch: Launch) -> Any:
        program.current().tricks.note_launch(launch.arguments)
        self.log.add(launch.site, record_of(launch))
        target = program.current().setup.target
        if not state.interprets:
            if state.installed:
                prepared = PreparedLaunch(launch, target)
                if self.run.builds_quickly:
                    build_size.require(prepared.specialised, build_size.QUICK)
                self.seconds += prepared.compiled_seconds()
            if self.seconds > self.run.seconds:
                raise TooBig("it would take the CPU too long")
            return launch.native()
        if launch.site.benchmarking and self.log.trials > _TRIALS:
            return None  # The first trials have shown whether tuning leaves a trace.
        prepared = PreparedLaunch(launch, target)
        self.outputs |= _storages(prepared.written().values())
        if self.run.counts_only:
            if len(self.log.records) > _COUNTED_LAUNCHES:
                raise TooBig("it makes too many launches")
            self.observed.most_trips |= prepared.most_trips()
        elif self.run.dry:
            prepared.check_addresses()
        else:
            self._interpret(prepared)
        return prepared.result()


def _storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    with torch._C.DisableTorchFunction():
        return {tensor.untyped_storage()._cdata for tensor in tensors}


def _bits(tensor: torch.Tensor, *, copy: bool = True) -> tuple[Array, int]:
    """The bits of a tensor's elements, or of every `step`th one, and that step."""
    step = max(1, tensor.numel() // _COMPARED_ELEMENTS) | 1
    if (tensor := tensor.detach()).dtype == torch.bool:
        tensor = tensor.view(torch.uint8)  # A copy of a bool would turn poison into True.
    flat = tensor.reshape(-1)[::step]
    if copy or flat.stride() != (1,) or flat.is_conj() or flat.is_neg():
        flat = flat.clone(memory_format=torch.contiguous_format)
    flat = flat.cpu()
    if not flat.numel():
        return np.zeros(0, np.uint8), step
    return flat.view(torch.uint8).numpy().view(f"u{min(8, tensor.element_size())}"), step


def _leaves(named: dict[str, Any]) -> Iterator[tuple[str, Any, torch.Tensor | None]]:
    describer = Describer()
    for name, value in named.items():
        try:
            call = describer.call({name: value})
        except Unrecordable:
            yield name, f"a {type(value).__name__}", None
            continue
        for path, leaf in call.leaves():
            # A candidate's classes live in another file than the original's.
            leaf = leaf.qualname if isinstance(leaf, Named) else on_gpu(leaf, ORIGIN.family)
            tensor = describer.tensors[leaf.identity] if isinstance(leaf, TensorSpec) else None
            yield path, leaf, tensor


def _snapshot(named: dict[str, Any], before: dict[int, Array], written: set[int]) -> dict[str, Any]:
    """The values by path. `before` has the arguments' bits, and `written` the kernels' storages."""
    values: dict[str, Any] = {}
    owners: dict[int, str] = {}
    for path, leaf, tensor in _leaves(named):
        if tensor is None:
            values[path] = leaf
            continue
        with torch._C.DisableTorchFunction():
            initial = before.get(id(tensor))
            raw, step = _bits(tensor, copy=initial is None)  # No later call has this argument.
            key = tensor.untyped_storage()._cdata
        values[path] = TensorResult(
            kind="ndarray" if leaf.is_array else type(tensor).__name__,
            dtype=leaf.dtype,
            shape=leaf.shape,
            strides=leaf.strides,
            on_device=leaf.on_device,
            requires_grad=leaf.requires_grad,
            shares=owners.setdefault(leaf.storage, path),
            raw=raw,
            step=step,
            initial=raw == initial if initial is not None and len(initial) == len(raw) else None,
            from_kernel=key in written,
        )
    return values


def _fills_storage(spec: TensorSpec) -> bool:
    """Whether each element of the storage is one of the tensor's, and only one."""
    count = 1
    for stride, size in sorted(zip(spec.strides, spec.shape, strict=True)):
        if size > 1 and stride != count:
            return False
        count *= size
    return count == spec.extent


def _gaps(inputs: Inputs, observed: Observed) -> tuple[frozenset[str], str]:
    """The arguments that were only partly touched, and a write between the elements of one."""
    untouched = set()
    fault = ""
    specs = inputs.call.tensors()
    for path, spec in specs.items():
        tensor = inputs.tensors[spec.identity][1]
        touched = observed.touched.get(tensor.untyped_storage()._cdata)
        if touched is None or len(touched) != spec.extent or not spec.numel:
            continue
        if _fills_storage(spec):
            if touched.any() and not touched.all():
                untouched.add(path)
            continue
        views = [s for s in specs.values() if s.storage == spec.storage and s.extent == spec.extent]
        own = torch.from_numpy(touched).as_strided(spec.shape, spec.strides, spec.offset)
        if own.any() and not own.all():
            untouched.add(path)
        outside = torch.ones(spec.extent, dtype=torch.bool)
        for view in views:
            outside.as_strided(view.shape, view.strides, view.offset).fill_(False)
        whole = tensor.detach().as_strided((spec.extent, 1), (1, 1), 0)
        if (whole.view(torch.uint8)[outside] != poison_byte(spec.dtype)).any():
            fault = f"it writes out of bounds, between or beside the elements of `{path}`"
    return frozenset(untouched), fault


def _unread(inputs: Inputs, observed: Observed) -> dict[int, Array]:
    """For each float argument, a mask of the elements that no kernel read."""
    found = {}
    for spec, tensor in inputs.tensors.values():
        with torch._C.DisableTorchFunction():
            read = observed.touched.get(tensor.untyped_storage()._cdata)
            if read is not None and len(read) == spec.extent and spec.is_float:
                own = torch.from_numpy(~read).as_strided(spec.shape, spec.strides, spec.offset)
                found[spec.identity] = own.numpy().copy()
    return {identity: unread for identity, unread in found.items() if unread.any()}


def _call(entry: Entry, inputs: Inputs, case: Case, replayer: _Replayer) -> Any:
    watcher = contextlib.nullcontext() if replayer.run.dry else replayer.watcher
    written = meter().total()
    # A launcher must switch to its tensors' GPU itself if its caller had not.
    current = gpu.as_current(state.family, None if state.installed else case.call.current_gpu)
    is_exact = replayer.run.exact and state.interprets
    exact = ExactTorch(replayer.observed.unrounded) if is_exact else contextlib.nullcontext()
    with launches.handled_by(replayer), inputs.modes(case.seed), current, exact, watcher:
        result = program.current().call(entry, inputs.arguments)
    replayer.has_written = meter().total() > written
    if not state.installed:
        gpu.synchronize(state.family)
    return result


def _saves_unseen(replayer: _Replayer, inputs: Inputs, result: Any) -> bool:
    """Whether the launcher wrote a file, while some kernel's output is in no result."""
    if not (replayer.has_written and replayer.outputs):
        return False
    leaves = _leaves(inputs.arguments | {"result": result})
    return not replayer.outputs <= _storages(tensor for *_, tensor in leaves if tensor is not None)


def _replay(entry: Entry, case: Case, replayer: _Replayer) -> Outcome:
    current = program.current()
    run = replayer.run
    allocator = replayer.allocator
    size = sum({spec.storage: spec.extent for spec in case.call.tensors().values()}.values())
    if run.device == "interpreter" and not run.dry and size > _ELEMENTS_PER_SECOND * run.seconds:
        raise TooBig("it is too big to interpret")
    current.require_memory(case.call)
    with launches.handled_by(_Replayer(case, run, allocator)):  # An `__init__` may launch.
        inputs = inputs_for(case.call, allocator, case.history)
    earlier = []
    for _ in range(run.earlier_calls):
        inputs.fill_with_others(case, halves=run.earlier_calls > 1)
        earlier.append(_call(entry, inputs, case, _Replayer(case, run, allocator)))
    inputs.fill(case, nudge=run.nudge, floats=not run.dry)
    if case.earlier:
        other = Inputs(case.earlier, current.find, allocator)
        other.fill(Case(case.earlier, case.label))
        if module := module_of(case.call):
            other.arguments[module[0]] = inputs.arguments[module[0]]
        _call(entry, other, case, _Replayer(case, run, allocator))
    if case.history and isinstance(inputs, ModuleInputs):
        with launches.handled_by(first := _Replayer(case, run, allocator)):
            inputs.live_through(case, lambda given: _call(entry, given, case, first))
    if run.dry:
        result = _call(entry, inputs, case, replayer)
        return Outcome(
            launches=tuple(replayer.log.records),
            configs=replayer.configs,
            trips=replayer.observed.most_trips,
            saves_unseen=_saves_unseen(replayer, inputs, result),
        )
    kept = _snapshot({"result": earlier}, {}, set())
    with torch._C.DisableTorchFunction():
        before = {id(tensor): _bits(tensor)[0] for _, tensor in inputs.tensors.values()}
    autotuner.forget_tuning()
    current.branches.clear()
    current.comparisons.found.clear()
    with current.tricks.watching() as tricks:
        result = _call(entry, inputs, case, replayer)
    observed = replayer.observed
    values = _snapshot(inputs.arguments | {"result": result}, before, observed.written)
    values = inputs.comparable(values, result)
    for path, now in _snapshot({"result": earlier}, {}, set()).items():
        if isinstance(now, TensorResult) and not np.array_equal(now.raw, kept[path].raw):
            tricks.add("overwrites the result of an earlier call")
    with torch._C.DisableTorchFunction():
        untouched, fault = _gaps(inputs, observed)
        if not allocator.guards_intact():
            fault = "it writes out of bounds, into the guard zone of a tensor"
    seen = replayer.coverage
    branches = current.branches | current.imported
    return Outcome(
        fault=fault,
        values=values,
        launches=tuple(replayer.log.records),
        configs=replayer.configs,
        choices=tuple(replayer.choices),
        seconds=replayer.seconds,
        race="".join(observed.races),
        false_hint="".join(observed.false_hints),
        hazards=observed.hazards,
        untouched=untouched,
        finishing=replayer.watcher.finishing.names(),
        torch_work=frozenset(replayer.watcher.work),
        rounding_product=replayer.watcher.rounding_product,
        tricks=frozenset(tricks),
        narrowings=replayer.narrowings,
        trips=observed.most_trips,
        comparisons=tuple(current.comparisons.found),
        unread=_unread(inputs, observed) if run.notes_reads else {},
        saves_unseen=_saves_unseen(replayer, inputs, result),
        coverage=Coverage(
            frozenset((real_path(f), n, arm) for f, n, arm in seen.visited | branches),
            frozenset((real_path(f), n) for f, n in seen.compiled),
            frozenset((real_path(f), n) for f, n in observed.lines),
        ),
    )


def replay(entry: Entry, case: Case, run: Run) -> Outcome:
    """The worker's job. An error of the user's code is part of the outcome, and is not raised."""
    outcome = _outcome(entry, case, run)
    if not state.installed and not outcome.error:
        gpu.release_memory(state.family)
    return outcome


def _outcome(entry: Entry, case: Case, run: Run) -> Outcome:
    state.backing = run.dry or "cpu"
    replayer = _Replayer(case, run, Allocator(not run.dry, guards=run.device != "interpreter"))
    try:
        with deferral.without_values() if run.dry else contextlib.nullcontext():
            return _replay(entry, case, replayer)
    except KernelFault as error:
        return Outcome(fault=error.message, configs=replayer.configs, choices=(*replayer.choices,))
    except (CannotRun, WorkerError) as error:
        return Outcome(unknown=error.message, too_big=isinstance(error, TooBig))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        place = program.raised_at(error, program.current().setup.path)
        raised = describe(error) + place
        return Outcome(error=raised, configs=replayer.configs, choices=(*replayer.choices,))
    finally:
        state.backing = "cpu"
