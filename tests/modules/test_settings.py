"""What a module's edit may not take for granted, since verification cannot vary it."""

import contextlib

import pytest
from kernelbench import model

from support import edited, opened
from xeforge._analysis import classes
from xeforge._analysis.index import index
from xeforge._driver.evaluator import Candidate
from xeforge._driver.tree import admission
from xeforge._driver.workspace import Workspace

BUILT = model(
    """
    self.weight = nn.Parameter(torch.full((n, n), gain))
    self.act = nn.LeakyReLU(slope)
    """,
    "return self.act(x @ self.weight)",
    "8, 8",
    "n, slope=0.01, gain=1.0",
)
ACT = "self.act = nn.LeakyReLU(slope)"


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("LeakyReLU(slope)", "LeakyReLU(0.01)", ACT),
        ("torch.full((n, n), gain)", "torch.ones(n, n)", "self.weight = "),
        (ACT, f"{ACT}\n        self.act = nn.LeakyReLU()", ACT),
        ("slope=0.01", "slope=0.2", "def __init__"),
        ("super().__init__()", "super().__init__()\n        slope = 0.01", "slope"),
        ("gain))", "gain).t().contiguous().t())", ""),
        (ACT, f"{ACT}\n        self.weight.data = self.weight.data.t().contiguous().t()", ""),
        ("super().__init__()", "super(Model, self).__init__()", ""),
    ],
)
def test_an_edited_constructor_keeps_what_its_arguments_make(old, new, lost):
    found = classes.lost_construction(index(BUILT), index(edited(BUILT, old, new)), "Model")
    assert lost in found and bool(found) == bool(lost)


@pytest.mark.parametrize(
    ("option", "added", "words"),
    [
        ("", "self.k = int(kernel_size)", "`kernel_size` for a number"),
        ("", "self.k = kernel_size", ""),
        ("", "self.fc.weight = nn.Parameter(self.fc.weight.t().contiguous().t())", ""),
        (
            "if n > 4:\n    self.fc.weight.requires_grad_(False)",
            "self.fc.weight = nn.Parameter(self.fc.weight.t().contiguous().t())",
            "tied or frozen",
        ),
    ],
)
def test_what_a_constructor_gains_must_suit_other_arguments(option, added, words):
    init = f"self.fc = nn.Linear(n, n)\nself.pool = nn.MaxPool1d(kernel_size)\n{option}"
    sides = (model(own, "return x", "8", "n, kernel_size") for own in (init, f"{init}\n{added}"))
    found = classes.overreach(*map(index, sides), "Model")
    assert words in found and bool(found) == bool(words)


HELD = edited(
    model(
        "self.act = act", "return self.shifted(self.act(x) * self.gain)", "64, 64", "act=torch.relu"
    ),
    "    def __init__",
    "    gain = 2.0\n\n    def shifted(self, y):\n        return y + 1\n\n    def __init__",
)
KERNEL = """import triton
import triton.language as tl


@triton.jit
def held_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n)
    tl.store(out_ptr + at, tl.where(x < 0, 0.0, x) * 2 + 1, mask=at < n)


class Model"""
LAUNCH = """out = torch.empty_like(x)
        held_kernel[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), BLOCK=256)
        return out"""


@pytest.mark.slow
def test_a_guard_holds_the_functions_and_class_members_that_an_edit_builds_in(tmp_path):
    (path := tmp_path / "k.py").write_text(HELD)
    old = "return self.shifted(self.act(x) * self.gain)"
    draft = edited(HELD, "class Model", KERNEL, old, LAUNCH)
    with opened(path) as context, contextlib.closing(Workspace(context)) as root:
        candidate = Candidate("discovery", "edit", "", root.patch(draft))
        found = admission.admit(root, root.operations.launchers, candidate)
    assert not found.failed, found.detail
    for test in ("self.act is torch.relu", "type(self) is Model", "self.gain == 2.0"):
        assert test in found.analyzer.variant.text
    assert '"shifted" not in vars(self)' in found.analyzer.variant.text
