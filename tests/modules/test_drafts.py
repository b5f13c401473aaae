"""What is made of the drafts of a `forward` that LLMs often write. They are model-labelled."""

import pytest
from guards.test_guards import admitting, text_of
from kernelbench import IMPORTS, model

from support import edited
from xeforge._driver.policies import Check

KERNEL = """import triton
import triton.language as tl


@triton.jit
def row_kernel(x_ptr, out_ptr, n, SQUASH: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.program_id(0) * n
    x = tl.load(x_ptr + row + at, mask=at < n).to(tl.float32) * 2
    tl.store(out_ptr + row + at, tl.where(SQUASH, tl.sigmoid(x), x), mask=at < n)


def doubled(x, squash=False):
    x = x.contiguous()
    n = x.shape[1]
    out = torch.empty_like(x)
    row_kernel[(x.numel() // n,)](x, out, n, SQUASH=squash, BLOCK=triton.next_power_of_2(n))
    return out


"""
PLAIN = model("self.fc = nn.Linear(16, 256)", "return torch.sigmoid(self.fc(x) * 2)", "64, 16")
FORWARD = "return self.act(doubled(x)) + torch.arange(len(x), device=x.device)[:, None]"
LAUNCHING = model("self.act = nn.Sigmoid()", FORWARD, "16, 64", head=IMPORTS + KERNEL)
CACHED = """if getattr(self, "key", None) != {key}:
            self.key, self.rows = {key}, torch.arange(len(x), device=x.device)[:, None]
        return self.act(doubled(x)) + self.rows"""


@pytest.mark.slow
def test_a_plain_models_draft_gets_wide_offsets_and_a_guard_on_its_rows(tmp_path):
    edits = "class Model", f"{KERNEL}class Model", "torch.sigmoid(self.fc(x) * 2)"
    with admitting(tmp_path, PLAIN) as admit:
        found = admit(*edits, "doubled(self.fc(x), True)")
    assert "tl.program_id(0).to(tl.int64) * n" in text_of(found)
    for test in ("self.fc.weight.numel() > 0", "self.fc.weight.shape[0] <= 16384"):
        assert test in found.guard and f"and {test}" in text_of(found)


@pytest.fixture(scope="module")
def launching(tmp_path_factory):
    with admitting(tmp_path_factory.mktemp("launching"), LAUNCHING, has_agent=True) as admit:
        yield admit


@pytest.mark.slow
def test_a_layer_that_is_fused_into_a_kernel_is_guarded(launching):
    found = launching("self.act(doubled(x))", "doubled(x, True)")
    assert "type(self.act) is nn.Sigmoid" in text_of(found)
    assert "self.act._forward_hooks" in found.guard


@pytest.mark.slow
def test_a_cache_on_the_module_must_be_keyed_by_all_that_it_depends_on(launching):
    found = launching(FORWARD, CACHED.format(key="x.device"))
    assert found.failed is Check.VERIFY and "a later call" in found.detail
    assert text_of(launching(FORWARD, CACHED.format(key="(len(x), x.device)")))


@pytest.mark.slow
def test_a_loss_of_torchs_is_tried_on_labels_that_it_ignores(tmp_path):
    loss = "torch.nn.functional.cross_entropy(x, labels)"
    source = edited(
        model("pass", f"return {loss}", "32, 64"),
        *("forward(self, x)", "forward(self, x, labels)"),
        *("randn(32, 64)]", "randn(32, 64), torch.randint(64, (32,))]"),
    )
    with admitting(tmp_path, source) as admit:
        found = admit(loss, "-x.log_softmax(1).gather(1, labels[:, None]).mean()")
    assert found.failed is Check.VERIFY and "-100 among" in found.detail
