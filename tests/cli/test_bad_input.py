import pytest

from support import HEADER, SCALE, xeforge
from xeforge._core import settings
from xeforge._core.errors import InputError
from xeforge._execution import gpu

GOOD = HEADER + SCALE
H100 = ["--target", "h100"]


@pytest.mark.parametrize(
    ("text", "args", "message"),
    [
        (None, H100, "cannot read k.py: No such file"),
        ("def f(:\n", H100, "k.py:1: syntax error"),
        (b"\xff\xfe\x00", H100, "is not text"),
        pytest.param("#" * (5 << 20), H100, "larger than the limit of 4 MiB", id="large"),
        pytest.param("x = 1" + " + 1" * 300, H100, "nested over 200 levels", id="deep"),
        pytest.param("x = " + "[" * 9999, H100, "too many nested", id="brackets"),
        ("x = 1\n", H100, "has no @triton.jit kernel"),
        (GOOD, ["--target", "h10"], "Did you mean h100?"),
        (GOOD, [*H100, "--stages", "tuning"], "Did you mean tune?"),
        (GOOD, [*H100, "--budget", "-1"], "budget cannot be -1"),
        (GOOD, [*H100, "-o", "out.py"], "cannot go together"),
        (GOOD, H100, "launched no kernel of k.py"),
        (
            GOOD + "raise KeyError('oops')",
            H100,
            "the workload failed: KeyError: 'oops', at k.py:17",
        ),
        (
            GOOD.replace("* 2", "* nope") + "scale(torch.ones(1).cuda())",
            H100,
            "nope is not defined",
        ),
        pytest.param(
            GOOD,
            [],
            "a100 h100 h200",
            marks=pytest.mark.skipif(bool(gpu.attached()), reason="a GPU is attached"),
        ),
    ],
)
def test_one_clear_message_exit_2_and_no_change(tmp_path, text, args, message):
    path, raw = tmp_path / "k.py", text.encode() if isinstance(text, str) else text
    if raw is not None:
        path.write_bytes(raw)
    done = xeforge(tmp_path, "optimize", "k.py", "--write", *args)
    assert (
        (done.status, done.out) == (2, "")
        and message in done.err
        and done.err.count("error:") in (1, 2)
    )
    assert raw is None or path.read_bytes() == raw


def test_a_command_that_does_not_exist_is_named(tmp_path):
    (tmp_path / "k.py").write_text(GOOD)
    done = xeforge(tmp_path, "optimize", "k.py", *H100, workload=["no-such-program"])
    assert done.status == 2 and "cannot run no-such-program" in done.err


def test_flags_come_before_variables_and_those_before_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text(
        '[tool.xeforge]\ntarget = "l4"\nbudget = 5\nmax-error = 0.1\n'
    )
    monkeypatch.setenv("XEFORGE_TARGET", "a100")
    monkeypatch.setenv("XEFORGE_BUDGET", "7")
    chosen = settings.resolve(target="h100", budget=None)
    assert (chosen.target, chosen.budget, chosen.tolerance.max_error) == ("h100", 7, 0.1)
    (tmp_path / "pyproject.toml").write_text('[tool.xeforge]\ntraget = "l4"\n')
    with pytest.raises(InputError, match="traget") as raised:
        settings.resolve()
    assert "Did you mean target?" in raised.value.hint


def test_a_misspelt_variable_or_flag_names_the_nearest(tmp_path):
    assert xeforge(tmp_path, "patterns", "list", env={"XEFORGE_CI_JOB": "1"}).status == 0
    done = xeforge(tmp_path, "patterns", "list", env={"XEFORGE_TRAGET": "l4"})
    assert done.status == 2 and "Did you mean XEFORGE_TARGET?" in done.err
    done = xeforge(tmp_path, "optimize", "k.py", "--traget", "l4")
    assert done.status == 2 and "--target" in done.err
