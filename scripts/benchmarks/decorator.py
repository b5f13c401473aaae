"""What `@xeforge.optimize` costs: a warm launch's Python time, and starting on a bundle."""

from __future__ import annotations

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl

import xeforge
from benchmarks import decorator_start
from xeforge._backends import backend_for, catalogue
from xeforge._driver import deployment
from xeforge._runtime import live_source
from xeforge._store.results import Results

_CALLS, _STARTS = 200, 7


@triton.jit
def product_kernel(
    a, b, c, m, n, k, a_row, a_col, b_row, b_col, c_row, c_col, BLOCK: tl.constexpr
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, 32):
        ks = start + tl.arange(0, 32)
        x = tl.load(a + rows * a_row + ks[None, :] * a_col, (rows < m) & (ks[None, :] < k), 0.0)
        y = tl.load(b + ks[:, None] * b_row + cols * b_col, (ks[:, None] < k) & (cols < n), 0.0)
        acc += tl.dot(x, y)
    tl.store(c + rows * c_row + cols * c_col, acc, (rows < m) & (cols < n))


def _autotuned(kernel):
    configs = [triton.Config({"BLOCK": 32}, num_warps=warps) for warps in (2, 4)]
    return triton.autotune(configs, ["n"])(kernel)


add_kernel = decorator_start.add_kernel
autotuned_kernel = _autotuned(add_kernel)


def add(x, y):
    out, n = torch.empty_like(x), x.numel()
    add_kernel[lambda meta: (-(-n // meta["BLOCK"]),)](x, y, out, n, BLOCK=32)
    return out


def autotuned_add(x, y):
    out, n = torch.empty_like(x), x.numel()
    autotuned_kernel[lambda meta: (-(-n // meta["BLOCK"]),)](x, y, out, n)
    return out


def _by_hand(name: str, original: Callable) -> tuple[Callable, dict]:
    """What the decorator has chosen, with no decorator: the function, and its settings."""
    for result in (each for each in Results().of() if each.name == name and each.text):
        return live_source.load(result.text, {})[name], {"BLOCK": 32, **result.settings}
    return original, {"BLOCK": 32}


def _launch(kernel: Callable, arguments: dict, source: str, settings: dict) -> Callable[[], object]:
    """With the settings spelled out, since unpacking them would slow the baseline."""
    spelled = "".join(f", {name}={value!r}" for name, value in settings.items())
    return eval(f"lambda: kernel{source}{spelled})", {**arguments, "kernel": kernel})


def _cases() -> Iterator[tuple[str, list[Callable[[], object]]]]:
    """The launch as written, with the tuned code bare, decorated, and under an autotuner."""
    n, m = 1 << 18, 256
    names = {name: torch.randn(n) for name in ("x", "y", "out")} | {"n": n, "m": m}
    names |= {name: torch.randn(m, m).half() for name in "abc"}
    names["grid"] = lambda meta: (-(-n // meta["BLOCK"]),)
    names["tiles"] = lambda meta: (-(-m // meta["BLOCK"]), -(-m // meta["BLOCK"]))
    for label, kernel, source in (
        ("4 arguments", add_kernel, "[grid](x, y, out, n"),
        ("12 arguments", product_kernel, "[tiles](a, b, c, m, m, m, m, 1, m, 1, m, 1"),
    ):
        tuned = _launch(xeforge.optimize(budget=60)(kernel), names, source, {"BLOCK": 32})
        tuned()
        bare, settings = _by_hand(kernel.__name__, kernel)
        written = _launch(kernel, names, source, {"BLOCK": 32})
        auto = _launch(_autotuned(kernel), names, source, {})
        yield label, [written, _launch(bare, names, source, settings), tuned, auto]
    x, y, launcher = names["x"], names["y"], xeforge.optimize(budget=60)(add)
    launcher(x, y)
    launchers = (add, _by_hand("add", add)[0], launcher, autotuned_add)
    yield "a launcher", [partial(each, x, y) for each in launchers]


def _microseconds(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """The least CPU time of many short rounds, taken in turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            start = time.thread_time()
            for _ in range(_CALLS):
                call()
            own.append(1e6 * (time.thread_time() - start) / _CALLS)
    return [min(own) for own in times]


def _start(bundle: Path) -> None:
    compileall.compile_dir(Path(xeforge.__file__).parent, quiet=1)  # As an installer does.
    command, env = [sys.executable, decorator_start.__file__], {"XEFORGE_BUNDLE": str(bundle)}
    runs = [
        json.loads(subprocess.check_output(command, env=os.environ | env)) for _ in range(_STARTS)
    ]
    print("\n| CPU time to start | ms |\n| --- | --- |")
    for step in runs[0]["ms"]:
        print(f"| {step} | {min(run['ms'][step] for run in runs):.1f} |")
    print("\nheavy packages that were imported:", ", ".join(runs[0]["heavy"]) or "none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("XEFORGE_HOME", folder)
        target = catalogue.named("h100")
        backend_for(target).install_fake_driver(lambda: "cpu", lambda *_, **__: [1.0] * 3)
        rows = {name: _microseconds(calls, rounds) for name, calls in _cases()}
        print("| launch | as written, us | tuned and bare, us | decorated | `triton.autotune` |")
        print("| --- | --- | --- | --- | --- |")
        for name, (written, bare, ours, auto) in rows.items():
            ratios = f"{ours / bare:.2f} ({ours / written:.2f}) | {auto / written:.2f}"
            print(f"| {name} | {written:.1f} | {bare:.1f} | {ratios} |")
        deployment.export(bundle := Path(folder, "bundle.json"), [], {}, print)
        _start(bundle)


if __name__ == "__main__":
    main()
