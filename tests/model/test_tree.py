"""The search over an LLM's rewrites. The replies are scripted, and model-labelled."""

import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from scripted import KERNEL, LAUNCHER, SOURCE, SQUARED, asked, reply, serving
from support import write, xeforge
from xeforge._core.versions import Tree, Version
from xeforge._driver.tree import beam
from xeforge._edit.transplant import transplanted
from xeforge._store.trees import StoredTree

CASES = Path(__file__).parent / "cases"
H100 = ["--target", "h100", "--device", "interpreter"]
SLOWER = KERNEL.replace("tl.log(distance)", "tl.log(tl.exp(tl.log(distance)))")


def optimize(folder, server, *options, stages="discovery", file="k.py", workload=()):
    env = server.env | {"XEFORGE_HOME": str(folder / "home")}
    given = [*H100, "--stages", stages, "--model", "coder", *options]
    return xeforge(folder, "optimize", file, *given, env=env, workload=workload)


def case(folder, name, stages="discovery", *options):
    shutil.copy(CASES / f"{name}.py", folder / "k.py")
    with serving(reply((CASES / f"{name}_edit.py").read_text())) as server:
        return optimize(folder, server, "--rounds", 1, "--candidates", 1, *options, stages=stages)


def code_of(request):
    return asked(request).partition("## Code")[2].partition("\n## ")[0]


def test_a_win_is_reached_through_a_slower_version_and_the_search_resumes(tmp_path):
    def answer(request):
        is_on_slower = "tl.log(tl.exp(tl.log(distance)))" in code_of(request)
        return reply(SQUARED if is_on_slower else SLOWER)

    write(tmp_path / "k.py", SOURCE)
    with serving(answer) as server:
        first = optimize(tmp_path, server, "--rounds", 1, "--candidates", 1)
        assert first.out == "" and first.operation("spread")["tree"]["kept"] == "v0"
        assert not (tmp_path / "home/patterns").exists()
        done = optimize(tmp_path, server, "--rounds", 2, "--candidates", 1)
    assert len(server.requests) == 2 and done.report["model"]["cached"] == 1
    assert "distance * distance" in done.out and "tl.exp(tl.log" not in done.out
    operation = done.operation("spread")
    _, slower, faster = operation["tree"]["versions"]
    assert (slower["right"], slower["failed"], slower["round"]) == (True, "speed", 1)
    assert slower["speedup"] < 0.9 and faster["speedup"] > 1.5
    assert (faster["parent"], faster["round"], operation["tree"]["kept"]) == ("v1", 2, "v2")
    assert "a step to v2" in operation["steps"][0]["reason"]
    assert slower["reason"] in server.told(1)


def test_requests_run_side_by_side_and_the_best_is_kept(tmp_path):
    halfway = KERNEL.replace("tl.exp(2.0 * tl.log(distance))", "distance / (1 / distance)")
    together = threading.Barrier(4, timeout=60)

    def answer(request):
        return [reply(halfway), reply(SQUARED), reply(halfway), "No change"][together.wait()]

    write(tmp_path / "k.py", SOURCE)
    with serving(answer) as server:
        done = optimize(tmp_path, server, "--rounds", 1, "--candidates", 2, "--agents", 2)
    assert len(server.requests) == 4 and "distance * distance" in done.out
    steps = done.operation("spread")["steps"]
    assert sorted(step["failed"] for step in steps) == ["", "best", "reply"]


def test_an_edit_that_fails_the_workload_leaves_the_rules_their_result(tmp_path):
    fussy = "assert 'distance * distance' not in spread_kernel.src\n"
    write(tmp_path / "k.py", SOURCE, fussy)
    with serving(reply(SQUARED)) as server:
        options = ("--rounds", 1, "--candidates", 1, "--accept", "exp2")
        done = optimize(tmp_path, server, *options, stages="algorithmic,discovery")
    assert done.status == 0 and "tl.exp2" in done.out and "distance * distance" not in done.out
    operation = done.operation("spread")
    assert operation["changed"] and operation["tree"]["kept"] == "v0"
    assert [step["failed"] for step in operation["steps"]] == ["", "workload"]
    assert not (tmp_path / "home/patterns").exists()
    (stored,) = (tmp_path / "home/trees").glob("*.json")
    assert StoredTree(stored).versions()[1].failed == "workload"


def test_one_operations_win_keeps_what_the_rules_did_for_another(tmp_path):
    other = (KERNEL + "\n\n" + LAUNCHER).replace("spread", "other").replace("2.0", "0.5")
    write(tmp_path / "k.py", other, SOURCE, 'other(torch.randn(1 << 24, device="cuda"))\n')

    def answer(request):
        return reply(SQUARED) if "spread_kernel" in code_of(request) else "No change"

    with serving(answer) as server:
        options = ("--rounds", 1, "--candidates", 1, "--accept", "exp2", "-o", "out.py")
        done = optimize(tmp_path, server, *options, stages="algorithmic,discovery")
    first, _, second = (tmp_path / "out.py").read_text().partition("def spread_kernel")
    assert "tl.exp2" in first and "distance * distance" in second and "tl.exp2" not in second
    kept = {
        name: [step["name"] for step in done.operation(name)["steps"] if step["kept"]]
        for name in ("other", "spread")
    }
    assert kept == {"other": ["exp2"], "spread": ["model"]}


@pytest.mark.slow
def test_a_fusion_that_needs_other_settings_is_kept(tmp_path):
    done = case(tmp_path, "needs_retune", "discovery,tune")
    operation = done.operation("gated")
    assert operation["tree"]["kept"] == "v1" and operation["speedup"] > 1.8
    assert list(operation["searches"]) == ["gated_kernel"]


@pytest.mark.slow
def test_an_edit_that_locks_the_tiles_costs_nothing(tmp_path):
    done = case(tmp_path, "locks_tiles", "discovery,tune", "--verbose")
    operation = done.operation("matmul")
    root, locked = operation["tree"]["versions"]
    # Its search starts from the settings that were best without it.
    (stored,) = (tmp_path / "home/trees").glob("*.json")
    rival = StoredTree(stored).versions()[0]
    best = rival.figures["breakdown"]["kernels"][0]["config"]
    first = done.err.rpartition(" trial 1,")[2].splitlines()[0]
    assert all(f" {name}={best[name]}" in first for name in ("BK", "num_warps", "num_stages"))
    assert "As it is written, that call takes" in rival.feedback
    assert locked["right"] and root["rules"] == ["search"] and operation["speedup"] > 3
    assert operation["after_us"] <= root["time_us"] * 1.001


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention", "summed_product"])
def test_another_algorithm_is_kept(tmp_path, name):
    operation = case(tmp_path, name).operation(name)
    assert operation["tree"]["kept"] == "v1", json.dumps(operation["steps"], indent=1)
    assert operation["speedup"] > 2
    # One kernel for attention lacks the shared memory for long heads, which the three can take.
    guard = operation["tree"]["versions"][1]["guard"]
    assert (
        ("shape[2] <=" in guard and "shape[1]" not in guard) if name == "attention" else not guard
    )


def version(name, parent, microseconds, code):
    return Version(name, parent, code, text=code, microseconds=microseconds)


BRANCHES = Tree(
    [
        version("v0", "", 100, "a = 1\n"),
        version("v1", "v0", 50, "a = f(64)\n"),
        version("v2", "v0", 52, "a = f(128)\n"),
        version("v3", "v0", 200, "a = g()\n"),
        version("v4", "v3", 300, "a = h()\n"),
    ]
)


@pytest.mark.parametrize(
    ("asked_about", "width", "expected"),
    [
        ({"v0": 1}, 3, ["v1", "v3", "v0"]),
        ({"v0": 1, "v1": 1, "v2": 1}, 1, ["v3"]),
        ({"v0": 1, "v1": 3, "v2": 3, "v3": 1}, 1, ["v0"]),
        ({"v0": 2, "v1": 3, "v2": 3, "v3": 2}, 2, ["v1", "v4"]),
    ],
)
def test_the_beam_holds_the_best_and_unlike_versions(asked_about, width, expected):
    chosen = beam.choose(BRANCHES, BRANCHES.versions, asked_about, width)
    assert [each.id for each in chosen] == expected


def test_a_stored_tree_takes_versions_from_several_runs_at_once(tmp_path, capsys):
    stored = StoredTree(tmp_path / "trees/tree.json")
    root = stored.put(replace(BRANCHES["v0"], rules=("exp2",), speedup_range=(0.5, 2.0)))
    drafts = [f"a = {number}\n" for number in range(8)]
    threads = [threading.Thread(target=stored.put, args=[Version("", "v0", d)]) for d in drafts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    first, *rest = stored.versions()
    assert first == root and sorted(each.draft for each in rest) == drafts
    assert [each.id for each in rest] == [f"v{number}" for number in range(1, 9)]
    stored.path.write_text(stored.path.read_text().replace("a = 3", "a = 33"))
    assert stored.versions() == [] and "tree.json.damaged" in capsys.readouterr().err


BASE = """\
import torch


def first_kernel():
    return 1


class Both:
    def forward(self):
        return first_kernel()

    def backward(self):
        return 2
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_edits_of_one_method_are_carried_over_without_those_of_another(newline):
    helper = "# Why.\ndef helper():\n    return math.pi\n\n\nclass Both"
    host = BASE.replace("return first_kernel()", "return -first_kernel()")

    def with_backward(text):
        text = text.replace("class Both", helper).replace("return 2", "return helper()")
        return text.replace("import torch\n", "import torch\nimport math\n")

    donor = with_backward(BASE.replace("return 1", "return 3"))
    texts = [each.replace("\n", newline) for each in (BASE, donor, host, with_backward(host))]
    assert transplanted(*texts[:3], ["Both.forward"]) == texts[3]
