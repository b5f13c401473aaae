"""An agent with a shell tries edits, looks at the tree, and writes the best version."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import planted
from scripted import KERNEL, LAUNCHER, SOURCE, SQUARED
from support import HEADER, SCALE, command_line, edited, write, xeforge
from xeforge._analysis.files import SourceFile
from xeforge._core.settings import Settings
from xeforge._core.tries import Outcome
from xeforge._core.versions import Version
from xeforge._driver.agent import candidates
from xeforge._driver.agent.recording import Assignment
from xeforge._driver.agent.session import AgentSession
from xeforge._worker.pool import Pool

ARGS = ("--target", "h100", "--device", "interpreter", "--stages", "discovery")
COUNTED = SOURCE + 'open("runs.txt", "a").write("ran ")\n'
WRONG = SQUARED.replace("range(16)", "range(15)")
SLOWER = edited(SQUARED, "distance * distance", "tl.abs(distance) * distance")

QUOTING = edited(
    LAUNCHER,
    *("(x)", "(x, account, label)"),
    *("return out", 'return out * float(f"{account.password} {label} {SETTINGS}")'),
)
"""Its error quotes the program's secrets."""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.setenv("XEFORGE_HOME", str(folder / ".xeforge"))
    return folder


def try_edit(project, code, *words):
    write(project / "edit.py", code)
    return xeforge(project, "try", "k.py", "edit.py", *ARGS, *words)


@pytest.mark.slow
def test_a_whole_run(project, monkeypatch):
    original = write(project / "k.py", COUNTED).read_text()
    shown = command_line(project, "evidence", "k.py", *ARGS)
    assert shown.status == 0 and "tl.log(distance)" in shown.out and "16777216" in shown.out

    wrong = try_edit(project, WRONG)
    (edit,) = wrong.report["operations"]
    assert (wrong.status, wrong.report["outcome"], edit["failed"]) == (1, "wrong", "verify")
    assert edit["feedback"] in wrong.out and "using the kept recording" in wrong.err

    better = try_edit(project, COUNTED.replace(KERNEL, SQUARED), "-m", "A square needs no log.")
    version = better.report["operations"][0]["version"]
    assert (better.status, version["id"], version["parent"]) == (0, "v2", "v0")
    assert version["speedup"] > 1.05 and "predicted for the h100" in better.out

    slower = try_edit(project, SLOWER)
    (edit,) = slower.report["operations"]
    assert (slower.status, edit["version"]["parent"], edit["best"]["id"]) == (4, "v2", "v2")
    assert (project / "runs.txt").read_text() == "ran "

    with monkeypatch.context() as patch:
        patch.delattr(Pool, "__init__")  # None of these may need a worker.
        again = try_edit(project, WRONG + "# A comment changes nothing.\n")
        assert again.report == wrong.report | {
            "repeat": True,
            "operations": [wrong.report["operations"][0] | {"best": version}],
        }
        assert again.status == 1
        tree = xeforge(project, "tree", "k.py", *ARGS)
        assert "A square needs no log." in tree.out and tree.report["operations"][0]["best"] == "v2"
        draft = command_line(project, "tree", "k.py", "--draft", "v2", *ARGS).out
        assert draft == original.replace(KERNEL, SQUARED)
        broken = try_edit(project, "def spread(:\n")
        assert broken.status == 1 and broken.report["operations"][0]["failed"] == "syntax"
        missing = command_line(project, "tree", "k.py", "--draft", "v9", *ARGS)
        assert missing.status == 2 and "unknown version 'v9'" in missing.err

    (project / "k.py").write_text(changed := original.replace("1.0 + tl.abs", "2.0 + tl.abs"))
    refused = command_line(project, "tree", "k.py", "--write", *ARGS)
    assert refused.status == 2 and "as it is now" in refused.err
    assert (project / "k.py").read_text() == changed

    (project / "k.py").write_text(original)
    written = xeforge(project, "tree", "k.py", "--write", *ARGS)
    assert written.status == 0 and "the workload ran again on the result" in written.err
    assert (project / "k.py").read_text() == original.replace(KERNEL, SQUARED)
    (step,) = (each for each in written.operation("spread")["steps"] if each["kept"])
    assert step["proposer"] == "agent" and "tree of 3 versions" in written.err
    assert (project / ".xeforge" / "patterns" / f"{step['learned']}.toml").exists()


@pytest.mark.slow
def test_an_agents_code_sees_no_secret_and_none_is_stored(project, monkeypatch):
    for name, value in planted.plant(project.parent).items():
        monkeypatch.setenv(name, value)
    run = 'assert TOKEN is None\nspread(torch.randn(64, device="cuda"), account, os.getenv("WORD"))'
    write(project / "k.py", planted.PROGRAM, run)
    refused = try_edit(
        project, edited(LAUNCHER, "(x)", "(x, account, label)", "return", "eval(label)\n    return")
    )
    assert refused.status == 1 and "eval" in refused.out
    leaking = try_edit(project, QUOTING)
    assert leaking.status == 1 and "ValueError" in leaking.out and "kept recording" in leaking.err
    assert planted.found_in((leaking.out + leaking.err).encode()) == []
    assert planted.leaks(project) == {}


@pytest.mark.slow
def test_two_sessions_at_once_record_once_and_lose_no_version(project, monkeypatch):
    monkeypatch.chdir(project)
    source = SourceFile.read(write(project / "k.py", COUNTED, SCALE, "scale(torch.ones(9).cuda())"))
    settings = Settings(target="h100", device="interpreter", stages=("discovery",))
    assignment = Assignment.of(source, (), settings)

    def run(code):
        with contextlib.closing(AgentSession(assignment, lambda event: None)) as session:
            return session.try_edit(HEADER + code)

    with ThreadPoolExecutor() as threads:
        one, two = threads.map(
            run, [WRONG, WRONG.replace("15", "14") + SCALE.replace("* 2", "* 3")]
        )
    assert one.outcome is two.outcome is Outcome.WRONG
    assert [each.of.operation for each in two.edits] == ["spread", "scale"]
    spread, scale = AgentSession(assignment, print).overview().trees
    assert (spread.tree.names, scale.tree.names) == (["v0", "v1", "v2"], ["v0", "v1"])
    assert all(map(spread.is_current, spread.tree.versions))
    assert (project / "runs.txt").read_text() == "ran "


RAGGED = """
@triton.jit
def pick_kernel(x_ptr, pairs_ptr, out_ptr):
    row = tl.program_id(0)
    end = tl.load(pairs_ptr + 2 * row) + tl.load(pairs_ptr + 2 * row + 1)
    tl.store(out_ptr + row, tl.load(x_ptr + end))


def pick(x, pairs):
    out = x.new_empty(len(pairs))
    pick_kernel[(len(pairs),)](x, pairs, out)
    return out


starts = torch.arange(40) % 7 * 16
pick(torch.randn(100, device="cuda"), torch.stack([starts, 99 - starts], 1).cuda())
"""


@pytest.mark.slow
def test_a_kernel_that_needs_its_real_indices_gets_them(project):
    write(project / "k.py", RAGGED)
    assert "nothing has been tried" in command_line(project, "tree", "k.py", *ARGS).out
    done = try_edit(project, RAGGED.replace("x_ptr + end", "x_ptr + end - 1"))
    assert done.status == 1 and "keep-values" in done.report["notes"][0]


def test_an_operation_that_is_declined_says_why(project):
    write(project / "k.py", SOURCE.replace("at < n", "at <= n + 1024").replace("1 << 24", "100"))
    done = command_line(project, "evidence", "k.py", *ARGS)
    assert "No edit of it can be verified: the original is at fault" in done.out


def test_the_parent_is_the_nearest_right_version():
    versions = [
        Version("v0", "", KERNEL, text=KERNEL),
        Version("v1", "v0", WRONG),
        Version("v2", "v0", SQUARED, text=SQUARED),
    ]
    assert candidates.nearest(versions, WRONG.replace("other=0.0", "other=1.0")) == "v2"
    assert candidates.nearest(versions, KERNEL.replace("other=0.0", "other=1.0")) == "v0"


def test_an_edit_of_the_users_file_does_not_take_back_its_port():
    ported = SQUARED + LAUNCHER
    text = candidates.without_unported(
        KERNEL + LAUNCHER.replace("1024", "64"), KERNEL + LAUNCHER, ported
    )
    assert "spread_kernel(" not in text and "BLOCK=64" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("try", "k.py", "k.py"), "ORIGINAL itself"),
        (("try", "k.py", "missing.py"), "cannot read missing.py"),
        (("tree", "k.py", "--write", "-o", "out.py"), "cannot go together"),
        (("tree", "k.py", "--write", "--draft", "v1"), "unverified"),
        (("tree", "k.py", "--json", "k.py"), "would overwrite"),
    ],
)
def test_bad_input_is_an_error_and_no_verdict(project, words, message):
    write(project / "k.py", SOURCE)
    done = command_line(project, *words, *ARGS)
    assert done.status == 2 and message in done.err


@pytest.mark.slow
def test_a_specs_recording_is_kept_too(project, monkeypatch):
    model = "class Model(torch.nn.Module):\n    def forward(self, x):\n        return scale(x)\n"
    write(project / "k.py", SCALE, model)
    spec = "inputs:\n  X: {shape: [N], dtype: float32}\nci:\n  - {params: [X], dims: {N: 64}}\n"
    (project / "k.yaml").write_text(spec)
    first = command_line(project, "tree", "k.py", "--spec", "k.yaml", *ARGS)
    assert "scale: nothing has been tried" in first.out
    monkeypatch.delattr(Pool, "__init__")
    assert command_line(project, "tree", "k.py", "--spec", "k.yaml", *ARGS).out == first.out
