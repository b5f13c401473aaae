"""`optimize_module`, and patches to a running process."""

import gc
import importlib
import random
import sys

import numpy as np
import pytest
import torch

import xeforge
from decorated import HELPER, KERNEL
from support import write
from xeforge._analysis import origins
from xeforge._compat import wrappers
from xeforge._core.errors import InputError
from xeforge._core.results import Edit, ModelPatch
from xeforge._runtime import patching
from xeforge._runtime.model_export import ExportedModel, trial_run
from xeforge._store import bundles

PLAIN = KERNEL.replace("@xeforge.optimize\n", "").replace("BLOCK=256", "BLOCK=TILE")
OPS = f"TILE = 32\n{HELPER}{PLAIN}"
MODEL = """
import functools, random, numpy
import xeforge
from model_ops import TILE, scale

@xeforge.optimize(stages="port")
@triton.jit
def clear_kernel(x_ptr):
    tl.store(x_ptr, 0)

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = torch.nn.BatchNorm1d(256), scale
        self.calls, self.tile = 0, TILE

    def forward(self, x):
        self.calls += bool(random.random() + numpy.random.rand() + torch.rand(()))
        clear_kernel[(1,)](x)
        return self.act(self.norm(x).flatten())

@functools.lru_cache
def closure(device="cuda"):
    def inner():
        return device, TILE
    return inner
"""


@pytest.fixture
def modules(tmp_path, monkeypatch):
    write(tmp_path / "model_ops.py", OPS)
    write(tmp_path / "model_net.py", MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    yield [importlib.import_module(name) for name in ("model_ops", "model_net")]
    del sys.modules["model_ops"], sys.modules["model_net"]


def patch_of(*changes, target="h100"):
    """Each change is a module, and pairs of old and new text."""
    edits = []
    for module, *pairs in changes:
        with open(module.__file__) as file:
            text = file.read()
        for old, new in pairs:
            assert old in text
            text = text.replace(old, new)
        edits.append(Edit(module.__name__, {"": origins.digest(module.__file__)}, text))
    return ModelPatch("Model", target, wrappers.VERSION, edits)


def test_a_model_is_tuned_and_left_as_it_was_until_its_bundle_is_applied(modules, spy, tmp_path):
    model, x = modules[1].Model(), torch.randn(1024, 256)

    def state():
        tensors = (x, *model.state_dict().values(), torch.get_rng_state())
        numbers = (model.calls, random.getstate(), np.random.get_state()[2])
        return [each.tolist() for each in tensors], numbers, (tmp_path / "model_ops.py").read_text()

    before = state()
    report, bundle = xeforge.optimize_module(model, x, target="a100", stages="tune", budget=120)
    assert state() == before and bundle.targets == ["a100"]
    named = {each["name"]: each for each in report["operations"]}
    plain, decorated = named["scale"], named["clear_kernel"]
    assert plain["changed"] and plain["basis"] == "predicted"
    assert decorated["decorated"] and not decorated["changed"]
    assert plain["speedup"] > 1 and "+++ b/model_ops.py" in report["diff"]

    bundle.save("model.json")
    (patch,) = bundles.read(tmp_path / "model.json")[1]
    assert {each.file for each in patch.origins} == {"model_net.py", "model_ops.py"}
    with pytest.MonkeyPatch.context() as frozen, torch.no_grad():
        frozen.setenv("XEFORGE_MODE", "frozen")
        wanted = model(x)
        assert spy.settings["BLOCK"] == 32
        for _ in range(2):
            xeforge.Bundle.load("model.json").apply()
            assert torch.equal(model(x), wanted) and spy.settings["BLOCK"] > 32


def test_a_patch_reaches_whoever_holds_a_function_a_kernel_or_a_constant(modules, spy):
    ops, net = modules
    model, inner, x = net.Model(), net.closure(), torch.ones(2, 256)
    held = ops.scale_kernel
    assert ops.scale(x[0]).sum() == 512
    tuner = "@triton.heuristics({'BLOCK': lambda args: TILE})\n@triton.jit\ndef scale_kernel"
    in_ops = [("TILE = 32", "TILE = 64\ndef half(x):\n    return x / 2"), ("x * 2", "x * 3")]
    in_ops += [("@triton.jit\ndef scale_kernel", tuner), (", BLOCK=TILE", "")]
    in_net = [("import TILE,", "import TILE, half,"), ("return self.act(", "return half(self.act(")]
    in_net += [
        ("flatten())", "flatten()) + 2)"),
        ('"cuda"', '"xpu"'),
        ("device, TILE", "TILE, device"),
    ]
    patching.apply([patch_of((net, *in_net), (ops, *in_ops))])
    assert model.act(x[0]).sum() == 768 and spy.settings["BLOCK"] == 64
    held[(1,)](x, x, 1, 1)
    assert x[0, 0] == 3 and inner() == (64, "cuda") and net.closure()() == (64, "xpu")
    with pytest.MonkeyPatch.context() as off:
        off.setenv("XEFORGE_MODE", "off")
        assert (model(torch.zeros(2, 256)) == 1).all() and isinstance(model, net.Model)


def test_a_new_helper_reaches_a_kernel_that_has_run_even_with_the_collector_frozen(modules):
    ops, x = modules[0], torch.ones(10)
    assert ops.scale(x).sum() == 20
    gc.freeze()
    try:
        patching.apply([patch_of((ops, ("x * 2", "x * 3"), ("return out", "return out + 1")))])
    finally:
        gc.unfreeze()
    assert ops.scale(x).sum() == 40


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("stale", "model_net has changed since"),
        ("target", "it is for b580, and this is h100"),
        ("raises", "ZeroDivisionError"),
        ("name", "needs the name added"),
    ],
)
def test_a_patch_that_does_not_fit_changes_nothing(modules, monkeypatch, tmp_path, fault, problem):
    ops, net = modules
    monkeypatch.setenv("XEFORGE_TARGET", "h100")
    added = "added = 1 / 0" if fault == "raises" else "added = 1"
    changes = (
        (ops, ("x * 2", "x * 3"), ("return out", "return -out")),
        (net, ("class M", f"{added}\nclass M")),
    )
    patch = patch_of(*changes, target="b580" if fault == "target" else "h100")
    if fault == "stale":
        write(tmp_path / "model_net.py", MODEL, "more = 1")
    if fault == "name":
        net.added = 5
    before = [dict(vars(each)) for each in modules]
    with pytest.warns(xeforge.TuningWarning, match=problem):
        patching.apply([patch])
    assert all(
        vars(m)[n] is v for m, own in zip(modules, before, strict=True) for n, v in own.items()
    )
    assert ops.scale(torch.ones(10)).sum() == 20


def test_what_a_notebook_defines_is_copied_for_the_workers_and_patched_in_place(
    define, monkeypatch, tmp_path
):
    notebook = type(sys)("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    cells = """
    def unrelated(): ...

    def scale_four(x):
        scale_kernel[(1,)](x, x, 4, 1, BLOCK=4)

    def make():
        class Inner(torch.nn.Module):
            def forward(self, x):
                return scale(x)
        return Inner()

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = make()

        def forward(self, x):
            return self.inner(x)

    net = Net()
    """
    net, x = define(OPS, cells, into=notebook).net, torch.ones(10)
    (packed := ExportedModel(tmp_path, trial_run(net, (x,), {}, False, tmp_path))).save(
        net, ((x,), {})
    )
    text = (path := packed.files[-1]).read_text()
    assert "def scale_four" in text and "unrelated" not in text and "Net()" not in text
    assert "# xeforge: skip\nclass Inner" in text
    edits, _ = packed.edits({str(path): text.replace("return out", "return out + 1")})
    patching.apply([ModelPatch("Net", "h100", wrappers.VERSION, edits)])
    assert net(x).sum() == 30

    define(HELPER.replace("x * 2", "x * 4"), into=notebook)
    patching._applied.clear()
    with pytest.warns(xeforge.TuningWarning, match="it is stale"):
        patching.apply([ModelPatch("Net", "h100", wrappers.VERSION, edits)])


def test_the_backward_pass_is_seen_on_request_and_leaves_no_gradient(define, tmp_path):
    layer = """
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, dy: scale(dy))

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return Scale.apply(super().forward(x))
    """
    model, x = define(HELPER, KERNEL, layer).Layer(4, 4), torch.ones(4, requires_grad=True) * 2
    assert not trial_run(model, (x,), {}, False, tmp_path).saved
    assert (
        len(trial_run(model, (), {"x": x}, True, tmp_path).saved) == 1 and model.weight.grad is None
    )


def test_bad_input_is_refused_with_its_reason(modules):
    x, plain = torch.ones(256), torch.nn.ReLU()
    with pytest.raises(TypeError, match="not a function"):
        xeforge.optimize_module(modules[0].scale, x)
    with pytest.raises(InputError, match="ReLU runs no Triton operation"):
        xeforge.optimize_module(plain, x)
    with pytest.raises(InputError, match="cannot be 'much'"):
        xeforge.optimize_module(plain, x, max_memory="much")
    (model := modules[1].Model()).act = lambda x: modules[0].scale(x)
    with pytest.raises(InputError, match="cannot be handed to a worker"):
        xeforge.optimize_module(model, torch.ones(2, 256))
