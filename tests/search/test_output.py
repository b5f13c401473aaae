"""Which form a result takes, and what guards it. These need only the source."""

import textwrap
from types import SimpleNamespace

import pytest

from support import HEADER
from xeforge._analysis.index import index
from xeforge._autotune import switches, tunables
from xeforge._autotune.output import ConfigWriter
from xeforge._autotune.space import ConfigTrial
from xeforge._backends import backend_for, catalogue
from xeforge._core.evidence import LaunchView
from xeforge._driver.plan.agents import inlining
from xeforge._edit.file_view import FileView, ImportedKernel
from xeforge._edit.patch import Patch
from xeforge._edit.slicing import launch_alone
from xeforge._perf.launch_analyzer import Use

KERNEL = """
@triton.jit
def k(x, w, out, M, N, D: tl.constexpr, BM: tl.constexpr):
    rows = tl.program_id(1) * BM + tl.arange(0, BM)
    value = tl.load(x + rows * N + tl.arange(0, D), mask=rows < M)
    if w is not None:
        value *= tl.load(w + rows)
    tl.store(out + rows, value, mask=rows < M)


def launch(x, w, M, N, D, given=None):
"""
FRESH = "out = torch.empty_like(x)\n"
LAUNCH = "k[(1, triton.cdiv(M, 64))](x, w, out, M, N, D, BM=64)"
FOLLOWS = 'k[lambda meta: (1, triton.cdiv(M, meta["BM"]))](x, w, out, M, N, D)'
AUTHORS = '@triton.autotune([triton.Config({"BM": b}) for b in (64, 128)], ["N"])'
DECLARED = tuple({"BM": size, "num_warps": 4, "num_stages": 3} for size in (64, 128))


def source(body, above="", *, accumulates=False):
    kernel = KERNEL.replace("tl.store", "tl.atomic_add") if accumulates else KERNEL
    return HEADER + above + kernel + textwrap.indent(body, "    ") + "\n"


def output(text, rows=(4096,), declared=({},), *, may_autotune=True):
    module, target = index(text), catalogue.named("h100")
    kinds = dict.fromkeys(("x", "w", "out"), "Tensor") | dict.fromkeys(("M", "N", "D"), "int")
    views = [
        LaunchView(
            "k",
            module.sites[0].call.lineno,
            declared,
            {"M": count, "N": 1024, "D": 32},
            dict.fromkeys(("x", "w", "out"), ((count, 1024), (1024, 1), 2)),
            {},
            {"D": 32, "BM": 64},
            bool(declared[0]),
            "",
            False,
            written=frozenset({"out"}),
            kinds=kinds,
            positional=6,
            grid_reads=frozenset({"BM"} if "meta" in text else ()),
        )
        for count in rows
    ]
    uses = [Use(None, SimpleNamespace(count=1), 0, view) for view in views]
    found = tunables.analyse(module, views, target, fixed=not may_autotune)
    assert not (found.blocked or found.uneditable)
    analyzer = SimpleNamespace(target=target, backend=backend_for(target))
    return ConfigWriter(found, analyzer, uses, None, may_autotune)


def config(size):
    return {"BM": size, "num_warps": 8, "num_stages": 3}


def fixed(found, size=256, shared_bytes=0):
    return found.fixed([ConfigTrial(config(size), [1.0])], shared_bytes)


@pytest.mark.parametrize(
    ("made", "accumulates", "is_fixed"),
    [
        (FRESH, False, False),
        ("out = torch.empty(M * N).view(M, N) if D else x.new_empty(M, N)\n", False, False),
        ("out = torch.zeros_like(x)\n", True, False),
        ("given = torch.empty_like(x)\ngiven = given.view(-1)\nout = given\n", False, False),
        ("out = given\n", False, True),
        (FRESH + "for _ in range(2):\n    out = x\n", False, True),
        ("out = x if given else torch.empty_like(x)\n", False, True),
        (FRESH + "if given is not None:\n    out = given[1:]\n", False, True),
        ("out = x.contiguous()\n", False, True),
        ("out = torch.zeros_like(x) if D else None\n", True, True),
        ("out = torch.zeros_like(x, requires_grad=True)\n", True, True),
    ],
)
def test_an_autotuner_writes_only_to_what_the_launcher_made(made, accumulates, is_fixed):
    assert output(source(made + LAUNCH, accumulates=accumulates)).is_fixed == is_fixed


@pytest.mark.parametrize(
    ("body", "accumulates"), [(FRESH, True), (FRESH + "w = out[1:]\n", False)], ids=str
)
def test_what_a_second_run_would_read_is_restored_while_it_is_small(body, accumulates):
    text = source(body + LAUNCH, accumulates=accumulates).replace("launch(x, w,", "launch(x,")
    tuned = output(text).autotuned([config(256)])[0]
    assert 'restore_value=["out"]' in tuned and "if out.numel() <= 134217728:" in tuned
    assert output(text, rows=(1 << 17,)).is_fixed


@pytest.mark.parametrize(("flag", "is_fixed"), [("given", False), ("not given", True)])
def test_an_output_that_stands_in_for_an_unread_tensor_is_not_restored(flag, is_fixed):
    launch = LAUNCH.replace("x, w,", "x, w if given else out,").replace("N, D,", f"N, {flag},")
    text = source(FRESH + launch).replace("if w is not None:", "if D:")
    assert output(text, rows=(1 << 17,)).is_fixed == is_fixed


@pytest.mark.parametrize("rows", [(1,), (8,), (4096,), (1, 4096), (4, 16, 2048)])
def test_decoding_and_prefill_are_tuned_apart_whichever_was_recorded(rows):
    text = output(source(FRESH + LAUNCH), rows).autotuned([config(256)])[0]
    elements = int(text.partition(".numel() >= ")[2].partition(")")[0])
    assert 16 * 1024 < elements <= 2048 * 1024 and 'key=["D"]' in text


def test_only_a_smaller_tile_on_a_short_axis_is_guarded():
    found = output(source(FRESH + LAUNCH))
    assert "65535" not in found.autotuned([config(256)])[0]
    assert "if M <= 65535 * 16:" in found.autotuned([config(256), config(16)])[0]
    assert found.adds_guard([config(256)], config(16))
    assert "M <= 65535:" in fixed(found, 1)[0]
    product = output(source(FRESH + LAUNCH.replace("64))]", "64) * N)]")))
    assert "if triton.cdiv(M, 16) * N <= 65535:" in product.autotuned([config(16)])[0]
    first = source(FRESH + LAUNCH.replace("1, triton.cdiv(M, 64)", "triton.cdiv(M, 64),"))
    first = first.replace("program_id(1)", "program_id(0)")
    assert "<=" not in output(first).autotuned([config(2)])[0]
    wide = first.replace("program_id(0)", "program_id(0).to(tl.int64)")
    assert "triton.cdiv(M, 2) <= 2**31 - 1" in output(wide).autotuned([config(2)])[0]


def test_a_tile_does_not_shrink_under_a_grid_that_cannot_be_read():
    grid = 'def grid(meta):\n    rows = triton.cdiv(M, meta["BM"])\n    return 1, rows\n'
    text = source(FRESH + grid + "k[grid](x, w, out, M, N, D, BM=64)")
    assert output(text).unshrinkable == {"BM"}


def test_a_fixed_choice_that_fills_shared_memory_tests_every_operand():
    found = output(source(FRESH + LAUNCH), may_autotune=False)
    assert "if x.element_size() == 2 and D == 32 and M >= 2048" in fixed(found)[0]
    text, (probe,) = fixed(found, shared_bytes=200_000)
    tests = "w is not None and x.element_size() == w.element_size() == 2"
    assert f"{tests} and D == 32 and M >= 2048" in " ".join(text.split())
    probed = probe.apply(text)
    assert f"if ({tests}\n" in probed and index(probed)
    assert probed.count("\n") == text.count("\n")


def test_fixed_choices_leave_an_authors_autotuner_for_other_calls():
    before = source(FRESH + FOLLOWS, AUTHORS)
    text, _ = fixed(output(before, declared=DECLARED, may_autotune=False))
    assert text.startswith(before.partition("def launch")[0] + "k_untuned = k.fn\n")
    assert "kernel, config = k, {}\n    if x.element_size() == 2 and D == 32:\n" in text
    assert index(text).sites[0].kernel == "k"


@pytest.mark.parametrize("size", [16, 256])
def test_a_second_run_adds_to_the_same_object(size):
    once = output(source(FRESH + FOLLOWS, AUTHORS), declared=DECLARED).autotuned([config(size)])[0]
    assert 'key=["N", "D"]' in once
    again = output(once, declared=(*DECLARED, config(size)))
    added = set(again.autotuned([config(512)])[0].splitlines()) - set(once.splitlines())
    assert [line.strip() for line in added] == [
        'triton.Config({"BM": 512}, num_warps=8, num_stages=3),'
    ]
    assert again.unshrinkable == {"BM"}


def test_a_launch_that_stands_alone_brings_its_guards():
    found = output(source(FRESH + LAUNCH))
    for text in (
        found.autotuned([config(16)])[0],
        found.autotuned([config(256)])[0],
        fixed(found)[0],
    ):
        statements, given = launch_alone(module := index(text), module.sites[0])
        assert len(statements) > 1 and not given & {"kernel", "config"}


def test_a_kernel_of_another_file_is_tuned_in_its_launchers():
    home, _, launcher = source(FRESH + LAUNCH).partition("def launch")
    host = f"{HEADER}import ops\n\n\ndef launch{launcher.replace('k[', 'ops.k[')}"
    files = Patch({"ops.py": home, "api.py": host})
    view = FileView("api.py", files, [ImportedKernel("ops.py", "k", 1, "ops", "ops.k")])
    after = view.applied(files, output(view.text).autotuned([config(16)])[0])
    assert after["ops.py"] == home
    assert ")\nk_tuned = [tune_k(ops.k) for _ in range(2)]  # Small" in after["api.py"]
    assert "kernel, config = ops.k, dict(BM=64)" in after["api.py"]


def test_a_chain_gets_its_own_copy_of_a_tuned_object():
    text = output(source(FRESH + LAUNCH + "\nreturn out")).autotuned([config(256)])[0]
    chain = SimpleNamespace(producer=("", "launch"), consumer=None, tail="", given=())
    inlined = inlining.inline(chain, "both", index(text), index(text))
    assert inlined.definitions[-1].startswith("both_kernel_tuned = [tune_both_kernel(both_kernel) ")
    assert "kernel = both_kernel_tuned[" in "\n".join(inlined.producer)


@pytest.mark.parametrize("above", ["", AUTHORS])
def test_every_config_names_the_switch_of_an_edit(above):
    before = source(FRESH + (FOLLOWS if above else LAUNCH), above)
    edited = before.replace("value *= tl.load(w + rows)", "value = value * tl.load(w + rows)")
    writer = output(edited, declared=DECLARED if above else ({},))
    tuned, _ = writer.autotuned([config(256), config(128) | {"FAST": True}])
    text = switches.switched(before, tuned, "k", "FAST")
    listed = text.partition("configs=[")[2].partition("key=")[0]
    assert listed.count('"FAST": False') == 2 and listed.count('"FAST": True') == 1
    assert above in text and ("for c in k.configs" in listed) == bool(above)
