import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

import scripted
from support import HEADER, SCALE, python_path, write, xeforge

TILES = """
import functools


@functools.cache
def is_usable():
    if torch.version.hip:
        return False
    return True


@triton.jit
def fetch(block):
    return tl.load(block, boundary_check=(0,), padding_option="zero")


@triton.jit
def put(out_ptr, values, n, BLOCK: tl.constexpr):
    block = tl.make_block_ptr(out_ptr, (n,), (1,), (tl.program_id(0) * BLOCK,), (BLOCK,), (0,))
    tl.store(block, values, boundary_check=(0,))
"""
OPERATION = """
@triton.jit
def NAME_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    block = tl.make_block_ptr(x_ptr, (n,), (1,), (tl.program_id(0) * BLOCK,), (BLOCK,), (0,))
    put(out_ptr, LOAD + 1, n, BLOCK)


def NAME(x):
    assert is_usable()
    out = torch.empty_like(x)
    NAME_kernel[(triton.cdiv(x.numel(), 32),)](x, out, x.numel(), BLOCK=32)
    return out

"""
TESTS = """
import inspect

from pkg import ops


def test_results():
    x = torch.randn(100, device="cuda")
    for function in (ops.shared, ops.pinned):
        torch.testing.assert_close(function(x), x + 1)


def test_that_the_source_is_as_it_was():
    assert "make_block_ptr" in inspect.getsource(ops.pinned_kernel.fn)


def test_that_has_always_failed():
    raise RuntimeError
"""
PORT = ("port", "pkg", "--target", "h100", "--device", "interpreter", "--stages", "port")


def operation(name, load="tl.load(block, boundary_check=(0,))"):
    return OPERATION.replace("NAME", name).replace("LOAD", load)


def sources(folder):
    return {path.name: path.read_bytes() for path in folder.glob("pkg/*.py")}


@pytest.fixture(scope="module")
def ported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a codebase")
    write(folder / "pkg/__init__.py")
    (folder / "pkg/tiles.py").write_bytes((HEADER + TILES).replace("\n", "\r\n").encode())
    used = "from .tiles import fetch, is_usable, put\n\n"
    write(folder / "pkg/ops.py", used, operation("shared", "fetch(block)"), operation("pinned"))
    write(folder / "pkg/idle.py", used, operation("idle"), "# xeforge: skip", operation("marked"))
    write(folder / "pkg/vendored.py", used, operation("vendored"))
    write(folder / "pkg/generated.py", used, operation("generated"))
    (folder / "pkg/broken.py").write_text("def (:\n")
    (folder / ".gitignore").write_text("generated.py\n")
    write(folder / "test_all.py", TESTS)
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)

    def run(*options):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_all.py"]
        env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        done = xeforge(
            folder, *PORT, "--exclude", "vendored.py", *options, env=env, workload=command
        )
        assert done.status == 0, done.err
        return done

    before = sources(folder)
    done = run("--include-unreached", "--html", "page.html")
    return SimpleNamespace(folder=folder, before=before, done=done, run=run)


def test_every_kernel_is_accounted_for(ported):
    report = ported.done.report
    kernels = {each["name"]: each for each in report["kernels"]}
    assert {name: (each["status"], each["verified"]) for name, each in kernels.items()} == {
        "fetch": ("changed", True),
        "put": ("changed", True),
        "shared_kernel": ("changed", True),
        "pinned_kernel": ("failed", True),
        "idle_kernel": ("changed", False),
        "marked_kernel": ("not reached", True),
        "vendored_kernel": ("not reached", True),
    }
    assert "test_that_the_source_is_as_it_was" in kernels["pinned_kernel"]["reason"]
    assert "skip" in kernels["marked_kernel"]["reason"]
    assert [f["severity"] for f in kernels["vendored_kernel"]["findings"]][:1] == ["error"]
    assert list(report["passed_over"]) == ["pkg/broken.py"]
    assert ported.done.operation("shared")["changed"]
    assert "idle_kernel" in (ported.folder / "page.html").read_text()


@pytest.mark.slow
def test_the_patch_applies_and_a_rerun_resumes_and_writes_the_same(ported):
    folder = ported.folder
    assert sources(folder) == ported.before
    subprocess.run(["git", "apply"], input=ported.done.out.encode(), cwd=folder, check=True)
    patched = sources(folder)
    subprocess.run(["git", "apply", "-R"], input=ported.done.out.encode(), cwd=folder, check=True)
    assert {name for name in patched if patched[name] != ported.before[name]} == {
        "tiles.py",
        "ops.py",
        "idle.py",
    }
    assert b"make_block_ptr" not in patched["tiles.py"]
    assert patched["tiles.py"].count(b"\n") == patched["tiles.py"].count(b"\r\n")
    again = ported.run("--include-unreached", "--write")
    assert "as in the last run" in again.err and "checking shared" not in again.err
    assert sources(folder) == patched


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["pkg"], "port needs a workload"),
        (["pkg/a.py", "--include-unreached"], "use `xeforge optimize`"),
        (["empty", "--include-unreached", "--target", "h100"], "has no @triton.jit kernel"),
        (["pkg", "--max-memory", "lots"], "512MiB"),
        (["pkg", "--include-unreached", "--html", "pkg/a.py"], "would overwrite"),
    ],
)
def test_bad_input_is_refused(tmp_path, arguments, words):
    write(tmp_path / "pkg/a.py", SCALE)
    (tmp_path / "empty").mkdir()
    done = xeforge(tmp_path, "port", *arguments)
    assert (done.status, words in done.err) == (2, True), done.err


@pytest.mark.slow
def test_a_model_sees_only_the_hotspot_with_what_ran_around_it(tmp_path):
    twin = (scripted.KERNEL + "\n\n" + scripted.LAUNCHER).replace("spread", "twin")
    write(tmp_path / "pkg/hot.py", scripted.KERNEL, "\n\n", scripted.LAUNCHER)
    write(tmp_path / "pkg/tepid.py", twin)
    main = """
        import os
        from hot import spread
        from tepid import twin

        SIZE = 1 << 24


        def never_called(x):
            return spread(x)


        def serve():
            if not os.environ.get("SERVE_SLOWLY"):
                x = torch.randn(SIZE, device="cuda")
                return [spread(x) for _ in range(9)], twin(x)


        serve()
    """
    write(tmp_path / "pkg/main.py", textwrap.dedent(main))
    (tmp_path / "requirements.txt").write_text("triton==3.9.0\n")
    options = ("--stages", "discovery", "--model", "coder", "--candidates", "1", "--rounds", "1")
    with scripted.serving(scripted.reply(scripted.SQUARED)) as server:
        env = server.env | python_path(tmp_path / "pkg") | {"XEFORGE_HOME": str(tmp_path / "home")}
        done = xeforge(tmp_path, *PORT, *options, env=env, workload=["python", "pkg/main.py"])
    assert len(server.requests) == 1, done.err
    told = server.told(0)
    for words in ("def serve", "SIZE = 1 << 24", "triton==3.9.0", "SERVE_SLOWLY is not set", "90%"):
        assert words in told
    assert "never_called" not in told
    assert done.operation("spread")["changed"]
    assert done.operation("twin")["changed"], "what the model taught is tried on the rest"


def test_an_llms_edit_that_fails_the_workload_leaves_the_rules_their_result(tmp_path):
    write(tmp_path / "pkg/hot.py", scripted.KERNEL, "\n\n", scripted.LAUNCHER)
    main = """
        import hot

        hot.spread(torch.randn(1 << 24, device="cuda"))
        assert "distance * distance" not in hot.spread_kernel.src
    """
    write(tmp_path / "pkg/main.py", textwrap.dedent(main))
    options = ["--stages", "algorithmic,discovery", "--accept", "exp2", "--model", "coder"]
    options += ["--candidates", "1", "--rounds", "1"]
    with scripted.serving(scripted.reply(scripted.SQUARED)) as server:
        env = server.env | python_path(tmp_path / "pkg") | {"XEFORGE_HOME": str(tmp_path / "home")}
        done = xeforge(tmp_path, *PORT, *options, env=env, workload=["python", "pkg/main.py"])
    assert "tl.exp2" in done.out and "distance * distance" not in done.out, done.err
    assert [step["failed"] for step in done.operation("spread")["steps"]] == ["", "workload"]
    assert "tree of 1 version" in done.err and not (tmp_path / "home/patterns").exists()


SPLIT = {
    "common.py": """
        from triton.language.extra.cuda import libdevice


        @triton.jit
        def squash(x):
            return libdevice.tanh(x)


        def check(x):
            assert x.is_cuda
    """,
    "kernels.py": """
        from .common import squash


        @triton.jit
        def squash_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)  # One tile.
            tl.store(out_ptr + at, squash(tl.load(x_ptr + at, mask=at < n)), mask=at < n)
    """,
    "api.py": """
        from . import common, kernels


        def run(x):
            common.check(x)
            out, n = torch.empty(x.shape, device="cuda"), x.numel()
            kernels.squash_kernel[(triton.cdiv(n, 16),)](x, out, n, BLOCK=16, maxnreg=128)
            return out
    """,
}


@pytest.mark.slow
def test_an_operation_in_three_files_is_ported_and_tuned_as_one(tmp_path):
    write(tmp_path / "pkg/__init__.py")
    for name, text in SPLIT.items():
        write(tmp_path / "pkg" / name, text.rstrip(" "))
    code = "import torch, pkg.api; pkg.api.run(torch.randn(1 << 22, device='cuda'))"
    options = ("--target", "b580", "--device", "interpreter", "--stages", "port,tune", "--write")
    done = xeforge(tmp_path, "port", "pkg", *options, workload=[sys.executable, "-c", code])
    texts = {name: text.decode() for name, text in sources(tmp_path).items()}
    operation = done.operation("run")
    assert operation["ported"] and operation["speedup"] > 1.5, done.err
    assert {each["status"] for each in done.report["kernels"]} == {"changed"}
    assert "extra.cuda" not in texts["common.py"] and "is_xpu" in texts["common.py"]
    assert "autotune" not in texts["kernels.py"] and "# One tile." in texts["kernels.py"]
    assert "(kernels.squash_kernel) for" in texts["api.py"]
    # Only a call under torch.compile still gets the original tile.
    assert texts["api.py"].count("BLOCK=16") == 1 and "is_compiling()" in texts["api.py"]
    assert texts["api.py"].endswith("    return out\n") and "squash(" not in texts["api.py"]
    assert "did no worse" in done.err
