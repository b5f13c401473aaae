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
from collections.abc import Callable
from pathlib import Path

import torch
import triton
import triton.language as tl

import xeforge
from benchmarks import decorator_start
from xeforge._compat import driver
from xeforge._pipeline import deployment
from xeforge._targets import catalogue, nvidia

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


add_kernel = decorator_start.add_kernel


def add(x, y, kernel=add_kernel, **tile):
    out, n = torch.empty_like(x), x.numel()
    kernel[lambda meta: (-(-n // meta["BLOCK"]),)](x, y, out, n, **tile)
    return out


def plain_add(x, y):
    out, n = torch.empty_like(x), x.numel()
    add_kernel[lambda meta: (-(-n // meta["BLOCK"]),)](x, y, out, n, BLOCK=32)
    return out


def _autotuned(kernel, key: list[str]):
    configs = [triton.Config({"BLOCK": 32}, num_warps=warps) for warps in (2, 4)]
    return triton.autotune(configs, key)(kernel)


def _cases() -> dict[str, list[Callable[[], object]]]:
    """For each, a bare launch, a decorated one and an autotuned one."""
    n, m = 1 << 18, 256
    x, y, out = (torch.randn(n) for _ in range(3))
    a, b, c = (torch.randn(m, m).half() for _ in range(3))
    tuned_add, tuned_product, launcher = (
        xeforge.optimize(budget=120)(each) for each in (add_kernel, product_kernel, plain_add)
    )
    auto_add, auto_product = _autotuned(add_kernel, ["n"]), _autotuned(product_kernel, ["n", "k"])

    def grid(meta):
        return (-(-n // meta["BLOCK"]),)

    def tiles(meta):
        return -(-m // meta["BLOCK"]), -(-m // meta["BLOCK"])

    return {
        "4 arguments, a grid function": [
            lambda: add_kernel[grid](x, y, out, n, BLOCK=32),
            lambda: tuned_add[grid](x, y, out, n, BLOCK=32),
            lambda: auto_add[grid](x, y, out, n),
        ],
        "4 arguments, a fixed grid": [
            lambda: add_kernel[(n // 32,)](x, y, out, n, BLOCK=32),
            lambda: tuned_add[(n // 32,)](x, y, out, n, BLOCK=32),
            lambda: auto_add[(n // 32,)](x, y, out, n),
        ],
        "12 arguments": [
            lambda: product_kernel[tiles](a, b, c, m, m, m, m, 1, m, 1, m, 1, BLOCK=32),
            lambda: tuned_product[tiles](a, b, c, m, m, m, m, 1, m, 1, m, 1, BLOCK=32),
            lambda: auto_product[tiles](a, b, c, m, m, m, m, 1, m, 1, m, 1),
        ],
        "a launcher": [
            lambda: plain_add(x, y),
            lambda: launcher(x, y),
            lambda: add(x, y, auto_add),
        ],
    }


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
        driver.install(target, lambda: "cpu", nvidia.resources, lambda *_, **__: [1.0] * 3)
        rows = {name: _microseconds(calls, rounds) for name, calls in _cases().items()}
        print("| launch | bare, us | `xeforge.optimize` | `triton.autotune` |")
        print("| --- | --- | --- | --- |")
        for name, (bare, ours, auto) in rows.items():
            print(f"| {name} | {bare:.1f} | {ours / bare:.2f} | {auto / bare:.2f} |")
        deployment.export(bundle := Path(folder, "bundle.json"), [], {}, print)
        _start(bundle)


if __name__ == "__main__":
    main()
