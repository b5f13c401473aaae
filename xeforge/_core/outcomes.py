"""What a replay of an operation is asked to do, what it would launch, and what it did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from xeforge._core.calls import Array, Call, Config, LaunchRecord
from xeforge._core.modules import History
from xeforge._core.results import GRID_LIMITS

Grid = tuple[int, int, int]
RECORDED = "a recorded call"
TO_HOST = "hands a tensor's values to the host"
HOST_POINTER = "gives a kernel a tensor that is on the host"


@dataclass(frozen=True, eq=False)
class Planted:
    """One value, put into some elements of a tensor after it has been filled."""

    identity: int
    where: Array
    """A mask that broadcasts to the tensor's shape."""
    value: float


@dataclass(frozen=True)
class Case:
    """One input: a call, and how to fill its tensors."""

    call: Call
    label: str
    values: str = "fresh"
    """How to fill them: a key of `FILLS`."""
    seed: int = 0
    undefined: float = 0.0
    """What a masked load with no `other` gives."""
    widened: Mapping[int, str] = field(default_factory=dict)
    """The tensors that stand for narrower ones, by identity, each with the type of its values."""
    planted: tuple[Planted, ...] = ()
    history: History = History.NONE
    """For a call of a module's `forward`."""
    earlier: Call | None = None
    """A call that is made first, and on the same module, if there is one."""

    @classmethod
    def recorded(cls, call: Call) -> Case:
        return cls(call, RECORDED, "recorded")

    def __str__(self) -> str:
        return f"{self.label} ({self.call})"


@dataclass(frozen=True)
class Run:
    """How a replay is to run a call."""

    device: str = "interpreter"
    platform: str = ""
    """The only family of GPU that the code may use. By default, it gets what it asks for."""
    config: int = 0
    """Which of its configs each autotuner uses."""
    forced: tuple[str, Config] | None = None
    """A kernel, and a config that its autotuner must use although it does not declare it."""
    tune: bool = False
    """Let autotuners try all their configs first, as they do on a first call."""
    exact: bool = False
    """Compute in float64, to learn how much the real run rounds."""
    nudge: bool = False
    """Move each float input a little, to learn how sensitive the result is."""
    dry: str = ""
    """Only follow the addresses of a few programs, with tensors on this device: `cpu` or `meta`."""
    counts_only: bool = False
    """In a dry run: check no address, and only count the trips of loops."""
    notes_reads: bool = False
    """Give `Outcome.unread`."""
    earlier_calls: int = 0
    """Made with other values in the same tensors, to expose anything cached.

    With more than one, integers are halved too, which the original may refuse.
    """
    seconds: float = 4.0
    """The most that the kernels may be expected to take on the CPU."""
    builds_quickly: bool = False
    """On the `opencl` device: give up on a kernel that would take long to build."""
    as_if_interpreted: bool = False
    """Count torch's ops as the kernels that may take their place, in `seconds`."""


@dataclass(frozen=True)
class Hazard:
    """Two accesses by one program to one element, of which at least one changes it."""

    first: str
    second: str
    cross_lane: bool
    fenced: bool


@dataclass(frozen=True)
class TensorResult:
    kind: str
    """The Python type."""
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    on_device: bool
    requires_grad: bool
    shares: str
    """The first value that has the same storage, which may be this one."""
    raw: Array
    """The bits of its elements, flat: all of them, or every `step`th."""
    step: int
    initial: Array | None
    """For an argument: which elements still hold what they held before the call."""
    from_kernel: bool
    """Whether a kernel wrote it, or wrote something that it was computed from."""


@dataclass(frozen=True)
class Coverage:
    """Source lines, as (file, line). `visited` adds the arm of a conditional expression."""

    visited: frozenset[tuple[str, int, str]] = frozenset()
    compiled: frozenset[tuple[str, int]] = frozenset()
    ran: frozenset[tuple[str, int]] = frozenset()

    def __or__(self, other: Coverage) -> Coverage:
        visited = self.visited | other.visited
        return Coverage(visited, self.compiled | other.compiled, self.ran | other.ran)


@dataclass(frozen=True)
class Comparison:
    """Two integers that the host's code compared, or divided for the remainder."""

    source: str
    operator: str
    """`<` for any order, `==` for equality or membership, or `%`."""
    left: int
    right: int


@dataclass(frozen=True)
class Choice:
    """The config that a kernel's autotuner was made to use, and its list. Both lack the options."""

    kernel: str
    chosen: Config
    offered: tuple[Config, ...]


@dataclass(frozen=True)
class Outcome:
    """What a replay returned, and all that was observed while it ran."""

    error: str = ""
    """The exception that the call raised."""
    fault: str = ""
    """An access out of bounds, or the like."""
    unknown: str = ""
    """Why the device could not run it."""
    too_big: bool = False
    values: Mapping[str, Any] = field(default_factory=dict)
    """The result and every argument afterwards, by path."""
    launches: tuple[LaunchRecord, ...] = ()
    configs: int = 1
    """The length of the longest autotune list."""
    choices: tuple[Choice, ...] = ()
    seconds: float = 0.0
    """The interpreter's estimate of its work."""
    race: str = ""
    false_hint: str = ""
    hazards: Mapping[Hazard, str] = field(default_factory=dict)
    untouched: frozenset[str] = frozenset()
    """The arguments of which kernels touched a part, but not all."""
    torch_work: frozenset[tuple[str, bool]] = frozenset()
    """torch's ops that computed something, and whether each read only what kernels made."""
    finishing: frozenset[str] = frozenset()
    """Those of them that only finished a reduction which a kernel began."""
    rounding_product: str = ""
    """One of them that multiplied float32 values, which torch may be set to round to tf32."""
    tricks: frozenset[str] = frozenset()
    """Things that would mislead a timer."""
    narrowings: Mapping[str, str] = field(default_factory=dict)
    """The low precisions that values pass through inside kernels, each with a place."""
    coverage: Coverage = Coverage()
    trips: Mapping[tuple[str, int], int] = field(default_factory=dict)
    """By file and line, the most trips that one program made through each loop."""
    comparisons: tuple[Comparison, ...] = ()
    unread: Mapping[int, Array] = field(default_factory=dict)
    """By identity, the elements of the kernels' float arguments that no kernel read."""
    saves_unseen: bool = False
    """Whether it wrote a file, and a kernel's output is in neither the result nor an argument."""

    @property
    def tensors(self) -> dict[str, TensorResult]:
        return {path: v for path, v in self.values.items() if isinstance(v, TensorResult)}

    @property
    def trouble(self) -> str:
        return self.fault or self.error or self.unknown


def poison_byte(dtype: str) -> int:
    """What fresh memory is filled with: a NaN that no arithmetic makes, or an unlikely integer."""
    return 0xFF if "float" in dtype else 0x5A


def grid_problem(grid: Grid) -> str:
    """Why a GPU cannot launch the grid, if it cannot."""
    for axis, (size, limit) in enumerate(zip(grid, GRID_LIMITS, strict=True)):
        if not 0 <= size <= limit:
            return f"a GPU cannot launch the grid {grid}: axis {axis} is limited to {limit:,}"
    return ""


@dataclass(frozen=True)
class LaunchPlan:
    """The launches of one call, with every config that an autotuner would try."""

    grids: tuple[tuple[str, Grid], ...] = ()
    """Each with the name of its kernel."""
    builds: frozenset[str] = frozenset()
    """The kernels that it compiles: each one's name, constexprs, options and dtypes."""
    memory_bytes: int = 0
    """The most that the tensors of one launch take."""
    error: str = ""
    """The exception that the call raised."""
    unknown: bool = False
    """Whether it cannot be followed without its data."""
    largest_result: int = 0
    """For a plain model: the most elements that one of torch's ops gives."""

    @property
    def problem(self) -> str:
        """An autotuner does not pass over a config whose grid is too large."""
        for kernel, grid in self.grids:
            if problem := grid_problem(grid):
                return f"{kernel} does not start, since {problem}"
        return self.error and f"it raises {self.error}"


@dataclass(frozen=True)
class Fit:
    """What the compiler says of the launches of one call."""

    problem: str = ""
    """Why one of them has no config that the target can run."""
    compiles: bool = True
    missing_allocator: str = ""
    """A kernel that needs scratch memory, while Triton has no allocator."""
    largest_tile: int = 0
    """In elements."""
    stages_tiles: bool = False
    """Whether a kernel keeps whole tiles in shared memory, as one with `tl.dot` does."""
