"""Recorded calls: enough to call an operation again in another process."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from xeforge._core import private

Array = np.ndarray[Any, Any]
Config = Mapping[str, Any]
"""Constexprs and launch options by name, as in `{"BLOCK": 64, "num_warps": 4}`."""
LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
DEFAULT_WARPS = 4


def is_power_of_two(value: object) -> bool:
    return type(value) is int and value > 0 and value.bit_count() == 1


def floor_power_of_two(count: float) -> int:
    """At least 1."""
    return 1 << max(1, int(count)).bit_length() - 1


def constexprs_of(config: Config) -> dict[str, Any]:
    options = (*LAUNCH_OPTIONS, "grf_mode")
    return {name: value for name, value in config.items() if name not in options}


def without_none(config: Config) -> dict[str, Any]:
    """What a config sets. None leaves an option to the launch."""
    return {name: value for name, value in config.items() if value is not None}


class ReadLog(dict[str, Any]):
    """The `meta` that a grid function is given. It records which names are read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)


@dataclass(frozen=True)
class TensorSpec:
    """Enough of a tensor to build it again: its layout, and perhaps its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: str
    storage: int
    """Tensors of one call that have the same number share memory."""
    identity: int
    """Tensors of one call that have the same number are one Python object."""
    extent: int
    """The length of the storage, in elements."""
    requires_grad: bool = False
    on_device: bool = True
    parameter: bool = False
    values: Array | None = field(default=None, compare=False, repr=False)
    """Every value, in the tensor's shape, or a flat sample of them, or nothing if unknown."""
    is_array: bool = field(default=False, repr=False)
    """Whether it is NumPy's."""
    keeps_range: bool = field(default=False, compare=False, repr=False)
    """Whether other values for it stay within the recorded ones. Zeros become positive."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def has_index_type(self) -> bool:
        return self.dtype in ("int32", "int64")

    @property
    def item_bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return max(1, int(bits[0]) // 8) if bits else 1

    @property
    def has_all_values(self) -> bool:
        return self.values is not None and self.values.shape == self.shape


@dataclass(frozen=True)
class Named:
    """Something that another process finds by name: a class, function, kernel or dtype."""

    module: str
    qualname: str
    file: str = ""


@dataclass(frozen=True)
class ObjectSpec:
    """An object that is built again from its parts. `kind` says how."""

    kind: str
    state: Mapping[str, Any]
    cls: Named | None = None


@dataclass(frozen=True)
class LaunchRecord:
    """One kernel launch that a call made."""

    kernel: str
    file: str
    """Where the launch is written. The kernel may be defined elsewhere."""
    line: int
    grid: tuple[int, int, int]
    constants: Config
    """Constexprs and options, as the kernel received them."""
    tensors: tuple[tuple[str, tuple[int, ...]], ...]
    """The dtype and shape of each tensor argument."""
    tuned: tuple[str, ...] = ()
    """The names among `constants` that a tuner chose."""
    fixed_by: str = ""
    """What puts this launch's settings out of an edit's reach, if anything does."""
    skipped: str = ""
    """Why the launch was not run while recording, if it was not."""
    defined_in: str = ""
    """The kernel's file."""
    integers: Mapping[str, int] = field(default_factory=dict, compare=False, repr=False)
    """Its integer arguments."""


@dataclass(frozen=True)
class Call:
    """The recorded arguments of one use of an operation, and the state of torch around it."""

    arguments: Mapping[str, Any]
    """By parameter name: plain values and containers, with the specs above at the leaves."""
    launches: tuple[LaunchRecord, ...] = ()
    count: int = 1
    grad_enabled: bool = False
    autocast: str = ""
    """The autocast dtype, if autocast was on."""
    default_dtype: str = "float32"
    callers: tuple[str, ...] = ()
    """The recorded functions that were running, outermost first."""
    stack: tuple[tuple[str, str], ...] = field(default=(), repr=False, compare=False)
    """In a codebase: the file and name of each function that was running, innermost first."""
    has_allocator: bool = field(default=True, repr=False, compare=False)
    """Whether the caller had given Triton an allocator. Format 1 did not record it."""
    defaults_to_gpu: bool = field(default=False, repr=False, compare=False)
    """Whether torch's default device was the GPU."""
    current_gpu: int | None = field(default=None, repr=False, compare=False)
    """The ordinal of the current GPU, if that was not the one that its tensors were on."""

    def leaves(self) -> Iterator[tuple[str, Any]]:
        """Every tensor, scalar and name, with a path such as `ctx.saved_tensors[0]`."""
        found: list[tuple[str, Any]] = []

        def note(path: str, leaf: Any) -> Any:
            found.append((path, leaf))
            return leaf

        self.map(note)
        return iter(found)

    @property
    def outline(self) -> str:
        return repr(self.arguments)

    def tensors(self) -> dict[str, TensorSpec]:
        return {path: leaf for path, leaf in self.leaves() if isinstance(leaf, TensorSpec)}

    def storage_bytes(self) -> int:
        """What its tensors take on the GPU."""
        specs = {spec.storage: spec for spec in self.tensors().values() if spec.on_device}
        return sum(spec.extent * spec.item_bytes for spec in specs.values())

    def elements(self) -> int:
        return sum(spec.numel for spec in self.tensors().values())

    def map(self, change: Callable[[str, Any], Any]) -> Call:
        """This call with each leaf replaced by `change(path, leaf)`."""
        arguments = {name: _map(name, value, change) for name, value in self.arguments.items()}
        return replace(self, arguments=arguments)

    def map_tensors(self, change: Callable[[TensorSpec], TensorSpec]) -> Call:
        return self.map(lambda _, leaf: change(leaf) if isinstance(leaf, TensorSpec) else leaf)

    def retyped(self, old: Collection[str], new: str) -> Call:
        """With the dtype `new` wherever a tensor has, or an argument names, an `old` one."""

        def change(path: str, leaf: Any) -> Any:
            if isinstance(leaf, TensorSpec) and leaf.dtype in old:
                return replace(leaf, dtype=new)
            is_type = isinstance(leaf, Named) and leaf.qualname in old
            return replace(leaf, qualname=new) if is_type else leaf

        return self.map(change)

    def __str__(self) -> str:
        """The keys of stored studies and replies hold this, so it must not change."""
        parts = [
            f"{private.without_keys(path)}={spec.dtype}[{'x'.join(map(str, spec.shape))}]"
            for path, spec in self.tensors().items()
        ]
        scalars = [f"{k}={v!r}" for k, v in self.arguments.items() if isinstance(v, int | float)]
        if len(parts) > 6:
            parts[6:] = ["..."]
        return ", ".join(parts + scalars[:6])


def _map(path: str, value: Any, change: Callable[[str, Any], Any]) -> Any:
    if isinstance(value, ObjectSpec):
        state = {key: _map(f"{path}.{key}", item, change) for key, item in value.state.items()}
        return replace(value, state=state, cls=value.cls and change(f"{path}.__class__", value.cls))
    if isinstance(value, dict):
        return {key: _map(f"{path}[{key!r}]", item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map(f"{path}[{i}]", item, change) for i, item in enumerate(value))
    return change(path, value)


@dataclass(frozen=True)
class Entry:
    """Where a replay enters the user's code."""

    file: str
    module: str
    function: str
    """A qualified name. It is empty for a launch at the top level of a module."""
    site: int | None = None
    """If only one launch is replayed: its position among the function's launches."""


BARE_LAUNCH = -1
"""The `site` of a launch that the source does not show, which is replayed with a fixed grid."""


@dataclass(frozen=True)
class Operation:
    """A launcher with its kernels and recorded calls: the unit that is rewritten and verified."""

    name: str
    entry: Entry
    calls: tuple[Call, ...]
    is_launcher: bool = True
    """False for a function that only calls launchers."""
    stand_ins: tuple[Operation, ...] = ()
    """Its launches, each on its own, for when the launcher turns out not to replay."""
    notes: tuple[str, ...] = ()
    helpers: frozenset[str] = frozenset()
    """In a codebase: the functions of the file at hand that it uses from another file."""
    constant: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The paths of the tensors that came back in later calls, and that torch had not changed."""
    host_us: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)
    """For one with no kernel: the quickest that each call ran in the workload, by its `outline`."""
    is_outer: bool = False
    """Whether it is a module's `forward` that calls launchers, which are operations too."""

    @property
    def count(self) -> int:
        """How often the workload called it."""
        return sum(call.count for call in self.calls)

    @property
    def kernels(self) -> frozenset[str]:
        return frozenset(launch.kernel for call in self.calls for launch in call.launches)


@dataclass(frozen=True)
class Process:
    """How the workload's process was set up, so that a replay imports the same modules."""

    module: str
    """The name under which the file was imported."""
    sys_path: tuple[str, ...]
    argv: tuple[str, ...]
    cwd: str
    environ: Mapping[str, str]
    family: str
    """The device type that the code asked for."""
    triton_version: str
    scripts: frozenset[str]
    """The files that run a workload at their top level, so cannot simply be imported."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """In a codebase: the name under which each file was imported."""
    ordinal: int = 0
    """Of the GPU that its calls' tensors were on."""


@dataclass(frozen=True)
class Spent:
    """What one function did itself, besides launching kernels."""

    file: str
    function: str
    python_us: float
    """Measured on the host."""
    torch_ops: int
    """Those on the GPU, which move these bytes and do these matrix FLOPs."""
    torch_bytes: float
    torch_flops: float


@dataclass(frozen=True)
class Recording:
    """What one run of the workload did."""

    process: Process
    operations: tuple[Operation, ...]
    notes: tuple[str, ...] = ()
    finished: bool = True
    """False if the workload failed after a launch that was too big to run."""
    skipped: bool = False
    """Whether any launch was recorded without being run."""
    spent: tuple[Spent, ...] = ()
    outputs: tuple[Array | None, ...] = ()
    """The outputs of the user's model, if asked for. None stands for one that was made up."""
    failures: frozenset[str] = frozenset()
    """The tests that failed, or else how the workload did."""
    givers: frozenset[str] = frozenset()
    """What gave those outputs, and the codebase's outermost modules that launched nothing."""
    failure: str = ""
    """How the workload failed, in words."""
    blamed: frozenset[str] = frozenset()
    """In a later run: those of `failures` that the original does not have, even when isolated."""
    captured: frozenset[str] = frozenset()
    """The kernels that it launched while capturing a graph."""
