import os

import pytest

from support import SCALE, write
from xeforge._backends import catalogue
from xeforge._driver.project.inventory import Inventory
from xeforge._driver.project.profile import leading
from xeforge._driver.project.walk import Walk


def names(walk):
    return [path.relative_to(walk.folder).as_posix() for path in walk.files()]


def test_the_graph_follows_every_kind_of_import_and_imports_nothing(tmp_path):
    write(tmp_path / "pkg/__init__.py", "from .ops.run import *\nraise SystemExit('imported')\n")
    write(tmp_path / "pkg/math_.py", "@triton.jit\ndef twice(x):\n    return x * 2\n")
    write(
        tmp_path / "pkg/ops/kernels.py",
        """
        from .. import math_ as m

        if torch.cuda.is_available():
            @triton.jit
            def kernel(p):
                tl.store(p, m.twice(tl.load(p)))
        else:
            def kernel(p): ...

        tuned = triton.autotune([], key=[])(kernel)
        """,
    )
    write(
        tmp_path / "pkg/ops/run.py",
        "from pkg.ops.kernels import tuned as fast\n\ndef run(x):\n    fast[(1,)](x)\n",
    )
    write(
        tmp_path / "app.py",
        """
        import pkg

        class Net:
            def step(self, x):
                return pkg.run(x)

            def forward(self, x):
                return self.step(x)

        def unrelated(run):
            return run()
        """,
    )
    write(tmp_path / "other.py", "import cutlass.cute as cute\n\n@cute.jit\ndef theirs(): ...\n")
    (tmp_path / "broken.py").write_text("x = 1\ndef (:\n")
    inventory = Inventory(tmp_path, Walk(tmp_path).files(), catalogue.named("b580"))
    assert {name: role for (_, name), role in inventory.roles.items()} == {
        "twice": "helper",
        "kernel": "kernel",
        "run": "launcher",
        "Net.step": "caller",
        "Net.forward": "caller",
    }
    assert "line 2: syntax error" in inventory.outlines[str(tmp_path / "broken.py")].problem


def test_ignored_files_and_links_to_outside_are_passed_over(tmp_path):
    folder = tmp_path / "repo/src"
    for name in ("a", "gen_1", "gen_keep", "build/b", "sub/local", "sub/c", ".hid/d", "env/e"):
        write(folder / f"{name}.py", SCALE)
    (tmp_path / "repo/.git").mkdir()
    (tmp_path / "repo/.gitignore").write_bytes(
        b"\xef\xbb\xbfbuild/\r\ngen_*.py\r\n!gen_keep.py\r\n"
    )
    (folder / "sub/.gitignore").write_text("/local.py\n")
    (folder / "env/pyvenv.cfg").touch()
    os.symlink(write(tmp_path / "far/x.py", SCALE), folder / "link.py")
    os.symlink(tmp_path / "far", folder / "linked")
    os.symlink(folder, folder / "loop")
    walk = Walk(folder)
    assert names(walk) == ["a.py", "gen_keep.py", "sub/c.py"]
    assert sorted(map(os.path.basename, walk.passed_over)) == ["link.py", "linked"]
    assert names(Walk(folder / "build")) == ["b.py"]


@pytest.mark.parametrize(
    ("include", "exclude", "wanted"),
    [
        ((), ("tests/",), ["a.py", "ops/b.py", "ops/deep/c.py"]),
        (("ops/*.py",), (), ["ops/b.py"]),
        (("src/ops/**",), ("c.py",), ["ops/b.py"]),
    ],
)
def test_globs_count_from_the_folder_or_from_here(tmp_path, monkeypatch, include, exclude, wanted):
    monkeypatch.chdir(tmp_path)
    walk = Walk(tmp_path / "src", include, exclude)
    files = ["a.py", "ops/b.py", "ops/deep/c.py", "tests/d.py"]
    assert [name for name in files if walk.is_wanted(walk.folder / name)] == wanted


def test_hotspots_are_the_fewest_that_make_up_the_share():
    times = {"c": 15.0, "a": 50.0, "d": 5.0, "b": 30.0}
    assert [leading(times, share) for share in (0, 0.8, 0.81, 1)] == [
        [],
        ["a", "b"],
        ["a", "b", "c"],
        ["a", "b", "c", "d"],
    ]
