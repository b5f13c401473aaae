"""What a call would launch, and whether a GPU could launch it, known without running a kernel."""

from __future__ import annotations

from dataclasses import dataclass

from xeforge._core.results import GRID_LIMITS

Grid = tuple[int, int, int]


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
