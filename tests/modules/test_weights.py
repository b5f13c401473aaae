"""Edits of a module's `__init__` and `forward`, and what may happen to its weights after them."""

import pytest
from kernelbench import GATED, PACK, gated

from support import opened
from xeforge._driver.evaluator import Candidate
from xeforge._driver.policies import EditPolicy
from xeforge._driver.workspace import Workspace

COPY = 'self.register_buffer("packed", self.weight.detach().t().contiguous(), persistent={})'
KEYED = """
key = ({})
if getattr(self, "key", None) != key:
    self.key, self.packed = key, self.weight.detach().t().contiguous()
"""
LAZY = f"if not (self.weight.t().is_contiguous(){{}}):\n    {PACK}"
VIEW = 'if not hasattr(self, "packed"):\n    self.packed = self.weight.detach().t()'


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    (path := tmp_path_factory.mktemp("gated") / "gated.py").write_text(GATED)
    with opened(path) as context:
        workspace = Workspace(context)

        def evaluate(text):
            candidate = Candidate("memory", "packed", "gate_kernel", workspace.patch(text))
            return workspace.evaluate(candidate, EditPolicy(verifies_first=True))

        yield evaluate
        workspace.close()


@pytest.mark.parametrize(
    "text",
    [gated(init=PACK), gated(before=LAZY.format(" or torch.is_inference_mode_enabled()"))],
    ids=["in __init__", "at the first call"],
)
def test_a_weight_that_is_itself_packed_is_kept_and_its_packing_is_not_timed(evaluate, text):
    found = evaluate(text)
    assert not found.failed, found.detail
    assert found.speedup > 1.5
    checked = "\n".join(found.verdicts[0].checked)
    for history in ("construction", "load_state_dict", "optimizer", ".data", "replacement"):
        assert history in checked
    assert all(history in checked for history in (".to()", ".half()", "deepcopy", "gradients"))


@pytest.mark.parametrize(
    ("text", "history"),
    [
        (gated(COPY.format(False), "self.packed"), "load_state_dict"),
        (
            gated(
                before=KEYED.format("self.weight.data_ptr(), self.weight._version"),
                used="self.packed",
            ),
            "an update through .data",
        ),
        (gated(PACK, "self.packed.contiguous()", VIEW), "a parameter's replacement"),
    ],
    ids=["a copy", "a cache by version", "a second view"],
)
def test_what_goes_stale_is_rejected_with_the_way_to_do_it(evaluate, text, history):
    found = evaluate(text)
    assert found.failed == "verify"
    assert f"it goes stale after {history}" in found.detail and "strided view" in found.detail


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (gated(f"{PACK}\n{COPY.format(True)}"), "the state_dict's keys: it adds packed"),
        (
            gated(init="self.weight.data.mul_(2)"),
            "from one seed the same weights",
        ),
        (gated(before=LAZY.format("")), "it fails after a first call under inference_mode"),
        (gated(PACK.replace("self.weight.data.t", "self.wait.data.t")), "no attribute 'wait'"),
    ],
    ids=["keys", "initial values", "packed for inference", "an error"],
)
def test_the_edited_init_is_run_and_must_make_the_same_module(evaluate, text, words):
    found = evaluate(text)
    assert found.is_rejected and words in found.detail
