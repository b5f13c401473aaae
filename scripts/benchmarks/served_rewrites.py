"""Serves an LLM's published rewrites as replies, and judges the winner by its real time."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from benchmarks.timed import rewrites
from benchmarks.timed.subjects import Subject
from xeforge._analysis.index import index
from xeforge._analysis.syntax import code_of

_NEAR = 1.15
_WORK = Path.home() / ".cache/xeforge-tests/served_rewrites"
_WORKLOAD = """import torch
from kernel import kernel_function

shapes = {shapes}
tensors = [torch.rand(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
kernel_function(*tensors, **{options})
"""


@dataclass(frozen=True)
class Round:
    """One published rewrite, and what xeforge made of it. Round 0 is the original."""

    number: int
    published_us: float
    predicted_us: float | None
    guard: str
    reason: str

    def __str__(self) -> str:
        if self.predicted_us is None:
            outcome = f"refused: {self.reason}"
        else:
            outcome = f"predicted {self.predicted_us:,.0f} us"
            outcome += f", behind {self.guard}" if self.guard else ""
        return f"  {self.number}: published {self.published_us:,.0f} us, {outcome}"


@contextlib.contextmanager
def _serving(replies: list[str]) -> Iterator[str]:
    """Gives the address of a server on loopback that answers with each in turn."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments: Any) -> None:
            pass

        def _send(self, value: object) -> None:
            body = json.dumps(value).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self) -> None:
            self._send({"data": [{"id": "published"}]})

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            message = {"role": "assistant", "content": replies.pop(0) if replies else "No change"}
            self._send({"choices": [{"index": 0, "finish_reason": "stop", "message": message}]})

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def _optimize(folder: Path, subjects: list[Subject], options: list[str]) -> dict[str, Any]:
    """The report. A run that was stopped goes on, since its versions are stored."""
    if not (report := folder / "report.json").exists():
        original, *others = subjects
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "kernel.py").write_text(original.source)
        (folder / "workload.py").write_text(_WORKLOAD.format(**original.rows[0].parameters))
        # The server starts again from the first reply.
        shutil.rmtree(folder / ".xeforge/replies", ignore_errors=True)
        replies = [f"Round {s.rows[0].label}.\n\n```python\n{s.source}\n```\n" for s in others]
        command = [sys.executable, "-m", "xeforge", "optimize", "kernel.py", "--target", "h100"]
        command += ["--device", "interpreter", "--model", "published", *options]
        command += ["--rounds", str(len(replies)), "--candidates", "1", "-o", "result.py"]
        command += ["--json", report.name, "--", sys.executable, "workload.py"]
        with _serving(replies) as address, (folder / "log").open("a") as log:
            env = {"OPENAI_BASE_URL": address, "OPENAI_API_KEY": "none", "NO_PROXY": "127.0.0.1"}
            env |= {"XEFORGE_REPAIRS": "0", "XEFORGE_MAX_TOKENS": "1000000"}
            subprocess.run(command, cwd=folder, env=os.environ | env, stdout=log, stderr=log)
    if not report.exists():
        raise SystemExit(f"error: the run gave no report. See {folder / 'log'}")
    return dict(json.loads(report.read_text())["operations"][0])


def _code(subject: Subject) -> list[str]:
    return [code_of(function) for _, function in index(subject.source).definitions]


def _rounds(subjects: list[Subject], operation: dict[str, Any]) -> tuple[list[Round], int]:
    """Also gives the number of the one that is in the result."""
    tree = operation.get("tree") or {"versions": [], "kept": ""}
    versions = {each["round"]: each for each in tree["versions"]}
    unread = (s["reason"] for s in operation["steps"] if s["name"] == "model" and not s["version"])
    found = []
    for number, subject in enumerate(subjects):
        # A repeat of an earlier round's code is not judged again.
        same = (n for n, each in enumerate(subjects) if _code(each) == _code(subject))
        known = versions.get(next(same)) or {"reason": next(unread, "it was not asked for")}
        time = known["time_us"] if known.get("right") else None
        found.append(
            Round(number, subject.rows[0].us, time, known.get("guard", ""), known["reason"])
        )
    return found, next((n for n, each in versions.items() if each["id"] == tree["kept"]), 0)


def _show(problem: str, rounds: list[Round], kept: int) -> bool:
    """Gives whether the result is near the best."""
    right = [each for each in rounds if each.predicted_us]
    best = min(right or rounds[:1], key=lambda each: each.published_us)
    ratio = rounds[kept].published_us / best.published_us
    print(problem, *rounds, sep="\n")
    misranked = [
        f"{slow.number} before {fast.number}"
        for slow in right
        for fast in right
        if slow.published_us > _NEAR * fast.published_us
        and (slow.predicted_us or 0) <= (fast.predicted_us or 0)
    ]
    print(f"  misranked, of pairs 15% apart: {', '.join(misranked) or 'none'}")
    fastest = min(each.published_us for each in rounds)
    print(
        f"  kept {kept}: {ratio:.2f} times the time of the best right one ({best.number}), "
        f"and {rounds[kept].published_us / fastest:.2f} times that of the best of all",
        flush=True,
    )
    return ratio <= _NEAR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path, help="of kernelagent-optimization-artifacts")
    parser.add_argument("problems", nargs="*", metavar="problem")
    parser.add_argument("--timings", type=Path, required=True, help="has h100_rewrites.csv")
    parser.add_argument("--work", type=Path, default=_WORK, help="keeps the runs")
    parser.add_argument("--stages", default="discovery", help="by default, nothing is tuned")
    parser.add_argument("--accept", action="store_true", help="write an uncertain gain too")
    arguments = parser.parse_args()
    options = ["--stages", arguments.stages, *["--accept", "model"] * arguments.accept]
    problems: dict[str, list[Subject]] = {}
    for subject in rewrites.subjects(arguments.timings, arguments.clone):
        problems.setdefault(subject.rows[0].series, []).append(subject)
    if unknown := set(arguments.problems) - problems.keys():
        parser.error(f"there is no problem {min(unknown)}: choose from {', '.join(problems)}")
    near = []
    for problem in arguments.problems or problems:
        folder = arguments.work.resolve() / "-".join(options[1::2]) / problem
        operation = _optimize(folder, problems[problem], options)
        near.append(_show(problem, *_rounds(problems[problem], operation)))
    print(f"{sum(near)} of {len(near)} end within 15% of the best right version")
    sys.exit(0 if all(near) else 1)


if __name__ == "__main__":
    main()
