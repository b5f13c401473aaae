"""Results that were stored for a GPU under another name than it has now."""

import runpy
import sys
from dataclasses import replace
from types import ModuleType

import pytest

import xeforge
from decorated import HELPER, KERNEL, is_right
from support import write
from xeforge._analysis import origins
from xeforge._compat import wrappers
from xeforge._core.results import Edit, ModelPatch
from xeforge._execution import gpu
from xeforge._runtime import call_target, patching
from xeforge._store import bundles
from xeforge._store.results import Results


@pytest.fixture
def attach(monkeypatch):
    """Calls get the place of a GPU that gives these facts, and still run on the interpreter."""

    def run(product, arch):
        facts = {"family": "cuda", "product": product, "arch": arch}
        monkeypatch.setattr(gpu, "attached", lambda index: facts)
        place = call_target._on_gpu.__wrapped__("cuda", 0)
        place = replace(place, device="interpreter", index=None, is_emulated=True)
        monkeypatch.setattr(call_target, "of", lambda *args: place)

    return run


@pytest.fixture
def imported(tmp_path):
    path = write(tmp_path / "ops.py", "import xeforge\n", HELPER, KERNEL)
    return lambda: type("Module", (), runpy.run_path(str(path)))


@pytest.fixture
def result(searches, imported):
    """One that chose 2 warps, taken out of the store."""
    assert is_right(imported())
    (found,) = Results().of()
    for path in Results().folder.iterdir():
        path.unlink()
    return found


def stored_for(target, result, **changes):
    return replace(result, key=replace(result.key, target=target), **changes)


@pytest.mark.parametrize(
    ("product", "arch", "stored_as"),
    [
        ("NVIDIA L40S", 89, "nvidia-l40s"),
        ("NVIDIA GH200 480GB", 90, "h200"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 89, "rtx4090"),
        ("NVIDIA A100-SXM4-40GB", 80, "a100"),
    ],
)
def test_they_serve_from_the_store_and_from_a_bundle(
    product, arch, stored_as, result, attach, imported, searches, spy, monkeypatch, tmp_path
):
    attach(product, arch)
    Results().put(stored_for(stored_as, result))
    assert is_right(imported()) and spy.settings["num_warps"] == 2 and len(searches) == 1

    bundles.write(tmp_path / "bundle.json", Results().of(), ())
    monkeypatch.setenv("XEFORGE_BUNDLE", str(tmp_path / "bundle.json"))
    assert is_right(imported(), 5000) and spy.settings["num_warps"] == 2 and len(searches) == 1


def test_a_result_under_the_present_name_goes_first(result, attach, imported, spy):
    attach("NVIDIA GH200 480GB", 90)
    Results().put(stored_for("h200", result))
    Results().put(stored_for("gh200", result, settings={"num_warps": 8}))
    assert is_right(imported()) and spy.settings["num_warps"] == 8


def test_an_a100s_result_does_not_run_on_an_rtx_a1000(
    result, attach, imported, spy, monkeypatch, tmp_path
):
    attach("NVIDIA RTX A1000", 86)
    bundles.write(tmp_path / "bundle.json", [stored_for("a100", result)], ())
    monkeypatch.setenv("XEFORGE_BUNDLE", str(tmp_path / "bundle.json"))
    with pytest.warns(xeforge.TuningWarning, match="is for a100, and this is nvidia-rtx-a1000"):
        assert is_right(imported()) and not spy.is_tuned


def test_a_models_patch_applies(attach, monkeypatch, tmp_path):
    attach("NVIDIA L40S", 89)
    module = ModuleType("model_tiles")
    module.__file__ = str(write(tmp_path / "model_tiles.py", "TILE = 32\n"))
    module.TILE = 32
    monkeypatch.setitem(sys.modules, module.__name__, module)
    edit = Edit(module.__name__, {"": origins.digest(module.__file__)}, "TILE = 64\n")
    patching.apply([ModelPatch("Model", "nvidia-l40s", wrappers.VERSION, [edit])])
    assert module.TILE == 64
