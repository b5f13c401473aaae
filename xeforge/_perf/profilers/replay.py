"""The program that a profiler runs: one recorded launch, with each of a few settings in turn."""

from __future__ import annotations

import importlib
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xeforge._core.calls import Call, Config, Entry
from xeforge._execution.workload.variant import Setup
from xeforge._isolation import audit


@dataclass(frozen=True)
class ProfileRequest:
    setup: Setup
    entry: Entry
    call: Call
    position: int
    trials: Sequence[tuple[Config, Config]]
    """Each is a config for the autotuner, and launch options that go in place of its own."""

    def command(self, folder: Path) -> list[object]:
        """Saves the request in the folder, and returns the command that replays it."""
        (path := folder / "request").write_bytes(pickle.dumps(self))
        return [sys.executable, "-P", "-m", __name__, path]


def main(path: Path) -> None:
    request: ProfileRequest = pickle.loads(path.read_bytes())
    audit.guard()
    importlib.import_module("xeforge._execution.workload.program").open_session(request.setup)
    count = importlib.import_module("xeforge._perf.jobs").launch_for_profiler(
        request.entry, request.call, request.position, request.trials
    )
    path.with_name("count").write_text(str(count))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
