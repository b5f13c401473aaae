"""Which settings are free, and how they are written back. These need only the source."""

import re
import textwrap
from types import SimpleNamespace

import pytest

from support import HEADER, SCALE, write, xeforge
from xeforge._analysis.index import index
from xeforge._autotune import tunables, writeback
from xeforge._backends import catalogue

KERNEL = """
@triton.jit
def k(x, M, N, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr = 64):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    cols = tl.program_id(1) * BN + tl.arange(0, BN)
    tl.store(x + rows + cols + tl.arange(0, D), 0, mask=(rows < M) & (cols < N))


def launch(x, M, N, ctx=None, size=64):
"""
GRID = 'lambda meta: (triton.cdiv(M, meta["BM"]), triton.cdiv(N, meta["BN"]))'


def tuned(found, *configs, key=(), restore=()):
    tuner = writeback.Autotuner(configs, key, restore, ["M >= 256"], [[]], inherits=True)
    return writeback.with_autotune(found, tuner)


@pytest.fixture
def analyse():
    def analyse(body, above="", declared=({},), target="h100"):
        module = index(
            HEADER + above + KERNEL + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n"
        )
        view = SimpleNamespace(
            fixed_by="",
            line=next(s.call.lineno for s in module.sites if s.function == "launch"),
            tuned=bool(declared[0]),
            declared=declared,
            constants=declared[0],
        )
        uses = [SimpleNamespace(view=view)]
        return module, tunables.analyse(module, "k", uses, catalogue.named(target))

    return analyse


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "k[(triton.cdiv(M, 64), triton.cdiv(N, 64))](x, M, N, BM=64, BN=64)",
            f"k[{GRID}](x, M, N)",
        ),
        (
            "k[(M + 63) // 64, (N + 32 - 1) // 32](x, M, N, 64, (32), size)",
            f"k[{GRID}](x, M, N, D=size)",
        ),
        (
            "B = 64\ngrid = (math.ceil(M / B), (N + B - 1) // B)\n"
            "k[grid](x, M, N, B, B, num_warps=8)",
            f"grid = {GRID}\nk[grid](x, M, N)",
        ),
        (
            "A, B, n = 16, 32, N\nrows = triton.cdiv(M, A)\n"
            "k[(rows, triton.cdiv(N, B))](x, M, n, BN=B, BM=A)",
            f"n = N\nk[{GRID}](x, M, n)",
        ),
        (
            'B = 32  # Tiles.\nk[lambda meta: (triton.cdiv(M, meta["BM"]), triton.cdiv(N, B))](\n'
            "    x, M, N,\n    BM=16, BN=B,\n)",
            f"# Tiles.\nk[{GRID}](\n    x, M, N,\n)",
        ),
        (
            "grid = (triton.cdiv(M, 64), triton.cdiv(N, 64))\n"
            "k[grid](x, M, N, 64, 64)\nother[grid](x)",
            f"grid = (triton.cdiv(M, 64), triton.cdiv(N, 64))\nk[{GRID}](x, M, N)\nother[grid](x)",
        ),
        (
            "k[(triton.cdiv(N, 64) * triton.cdiv(M, 64),)](x, M, N, 64, 64)",
            'k[lambda meta: (triton.cdiv(N, meta["BN"]) * triton.cdiv(M, meta["BM"]),)](x, M, N)',
        ),
    ],
)
def test_a_hard_coded_grid_comes_to_follow_its_tiles(analyse, before, after):
    _, found = analyse(before, above="import math\n")
    assert found.tiles == ["BM", "BN"] and "D" in found.pinned
    launcher = textwrap.dedent(tuned(found).partition("size=64):\n")[2]).strip()
    launcher = launcher.replace("kernel = k_tuned[int(M >= 256)]\n", "")
    assert re.sub(r"kernel|k_tuned\[int\(M >= 256\)\]", "k", launcher) == after


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("B = triton.next_power_of_2(M)", "computes it"),
        ("B = 64\nctx.block = B", "also depends on it"),
        ("B = 64\nparts = torch.empty(triton.cdiv(M, B))", "also depends on it"),
        ("B = 64\nassert M % B == 0", "also depends on it"),
        ("B = 64 if torch.version.hip else 128", "computes it"),
        ("B = 64\nif M > 100:\n    B = 128", "computes it"),
        ("B = 64  # 128 gives wrong results on H100", "comment at line"),
        ("B = size", "computes it"),
    ],
)
def test_a_constant_that_carries_meaning_is_pinned(analyse, setting, reason):
    _, found = analyse(f"{setting}\nk[(triton.cdiv(M, B), triton.cdiv(N, 32))](x, M, N, B, 32)")
    assert found.tiles == ["BN"] and reason in found.pinned["BM"]


def test_an_option_that_the_launcher_computes_is_left_to_it(analyse):
    _, found = analyse("k[(triton.cdiv(M, 64), 1)](x, M, N, 64, 64, num_warps=M // 8)")
    text = tuned(found)
    assert '{"BM": 64}, num_warps=None, num_stages=3' in text and "BN=64, num_warps=M // 8)" in text


def test_a_launch_that_cannot_be_tuned_is_left_as_it_is(analyse):
    launch = "k[(triton.cdiv(M, 64), 1)](x, M, N, 64, 64)"
    unused = f"def unused(x, M, N):\n    {launch}\n"
    text = tuned(analyse(f"{launch}\nk.warmup(x)", above=unused)[1])
    assert unused + KERNEL.partition("def launch")[0] in text and text.count(launch) == 1
    assert [site.kernel for site in index(text).sites] == ["k", "k"]
    assert "container" in analyse("k[(1, 1)](x, M, N, **ctx)")[1].blocked
    assert "statement of its own" in analyse(f"if M: {launch}")[1].blocked


@pytest.mark.parametrize(
    ("source", "made"), [("M", "triton.heuristics(k.values)(tune_k(k.fn))"), ("BM", "[tune_k(k) ")]
)
def test_an_autotuner_goes_above_only_the_heuristics_that_need_it(analyse, source, made):
    above = f'@triton.heuristics({{"D": lambda args: args["{source}"]}})'
    _, found = analyse("k[(triton.cdiv(M, 64), 1)](x, M, N, 64, 64)", above)
    assert made in tuned(found)
    assert found.supplied == (["D"] if source == "M" else [])


CONFIG = 'triton.Config({"BM": 16, "BN": 16})'


@pytest.mark.parametrize(
    ("above", "restricted"),
    [
        (f"@triton.autotune([{CONFIG}], key=[])", False),
        (f"@triton.autotune([{CONFIG} for _ in range(2)], key=[])", False),
        (f"def few():\n    return [{CONFIG}]\n@triton.autotune(configs=few(), key=[])", False),
        (f"@triton.autotune([\n    {CONFIG},  # More warps hang.\n], key=[])", True),
        (
            f"WS = [2] if is_hopper else [4]\n@triton.autotune([{CONFIG} for w in WS], key=[])",
            True,
        ),
        (f"ALL = [{CONFIG}]\nif is_hopper:\n    ALL.pop()\n@triton.autotune(ALL, key=[])", True),
        (f"@triton.autotune([{CONFIG}], key=[], prune_configs_by=prune)", True),
        ("import json\n@triton.autotune(json.load(f), key=[])", True),
        (f"TUNING = dict(configs=[{CONFIG}], key=[])\n@triton.autotune(**TUNING)", True),
    ],
)
def test_an_authors_list_is_copied_and_extended_unless_it_is_restricted(analyse, above, restricted):
    module, found = analyse(f"k[{GRID}](x, M, N)", above, ({"BM": 16, "BN": 16, "num_warps": 4},))
    assert bool(found.blocked) == restricted
    if not restricted:
        text = tuned(found, {"BM": 32, "BN": 64}, restore=["x"])
        assert text.startswith(module.text.partition("def launch")[0])
        assert "*k.configs," in text and "tune_k(k.fn)" in text
        assert 'triton.Config({"BM": 32, "BN": 64})' in text and 'restore_value=["x"]' in text


def test_new_configs_keep_the_authors_register_mode(analyse):
    own = {"BM": 64, "BN": 64, "grf_mode": "auto"}
    above = f"@triton.autotune([triton.Config({own})], key=[])"
    _, found = analyse(f"k[{GRID}](x, M, N)", above, (own,), "b580")
    text = tuned(found, {**found.original, "BM": 32})
    assert text.count("grf_mode") == 2 and '"grf_mode": "auto"' in text


def test_a_launch_that_gives_num_ctas_is_searched(tmp_path):
    kernel = SCALE.replace("BLOCK=32", "BLOCK=32, num_ctas=1")
    write(tmp_path / "k.py", kernel, 'scale(torch.ones(1 << 24, device="cuda"))')
    done = xeforge(tmp_path, "optimize", "k.py", "--target", "h100", "--stages", "tune")
    assert done.operation("scale")["searches"]["scale_kernel"]["trials"] > 0
    assert done.operation("scale")["changed"] and "num_ctas=None" in done.out
