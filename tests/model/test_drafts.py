"""From a reply in any of the forms that LLMs use, or from an agent's file, to a draft."""

import difflib
from dataclasses import replace

import pytest

from scripted import KERNEL, LAUNCHER, SOURCE, SQUARED, reply
from support import HEADER
from xeforge._analysis.index import Module
from xeforge._backends import catalogue
from xeforge._core.calls import Call, Entry, LaunchRecord, Operation
from xeforge._core.errors import Fault
from xeforge._llm import structure
from xeforge._llm.drafting import Drafter
from xeforge._llm.reading import Answer

FILE = HEADER + SOURCE
WANTED = FILE.replace(KERNEL, SQUARED)
ABOVE = "        distance = 1.0 + tl.abs(x - step)"
OLD = "        total += tl.exp(2.0 * tl.log(distance))"
NEW = "        total += distance * distance"
BELOW = "    tl.store(out_ptr + at, total, mask=at < n)"
RENAMED = (SQUARED + "\n\n" + LAUNCHER).replace("spread_kernel", "fast_kernel")


def drafter(root=FILE, parent=None, entry="spread", target="h100"):
    launch = LaunchRecord("spread_kernel", "k.py", 0, (1, 1, 1), {}, ())
    operation = Operation(entry, Entry("k.py", "k", entry), (Call({}, (launch,)),))
    module = Module(parent or root)
    editable = structure.editable(module, [operation], "k.py")
    chosen = replace(catalogue.named(target), triton="3.8")
    return Drafter(Module(root), module, editable, [entry], chosen)


def draft(text, *given, **options):
    return drafter(*given, **options).from_reply(Answer.of(text)).text


def reason(text, *given, **options):
    with pytest.raises(Fault) as caught:
        draft(text, *given, **options)
    return caught.value.reason


def diff(*lines, fence="diff"):
    return f"A square.\n\n```{fence}\n" + "\n".join(lines) + "\n```\n"


def unified(before, after):
    return diff(
        *difflib.unified_diff(before.splitlines(), after.splitlines(), "a", "b", lineterm="")
    )


@pytest.mark.parametrize(
    "text",
    [
        unified(FILE, WANTED),
        diff("@@ -90,7 +90,1 @@", f" {ABOVE}", f"-{OLD}", f"+{NEW}", f" {BELOW}"),
        diff("@@", ABOVE, f"-{OLD}", f"+{NEW}", BELOW),
        diff(f"-{OLD}", f"+{NEW}", fence="python"),
        diff(f"-{OLD}", f"+{NEW}", fence=""),
        diff(f"- {OLD}", f"+ {NEW}"),
        diff(f"-{OLD.strip()}", f"+{NEW.strip()}"),
        diff(f"  13 | {ABOVE}", f"-  14 | {OLD}", f"+  14 | {NEW}"),
        diff(f"  13 | {ABOVE}", f"- 14 | {OLD}", f"+    | {NEW}"),
        diff(f"  13 |  {ABOVE}", f"  14 | -{OLD}", f"  14 | +{NEW}", fence="python"),
        diff(" def spread_kernel(...):", "     ...", f"-{OLD}", f"+{NEW}", "     # rest unchanged"),
        diff("     for i in range(16):", f"-{OLD}  # slow", f"+{NEW}", "     tl.store(out)"),
        diff("-        total += tl.exp(", "-            2.0*tl.log(distance))", f"+{NEW}"),
        diff(
            "*** Begin Patch", "*** Update File: k.py", "@@ def spread_kernel", f"-{OLD}", f"+{NEW}"
        ),
        f"I square it.\n\n--- a/k.py\n+++ b/k.py\n@@ -1 +1 @@\n-{OLD}\n+{NEW}\n\n- This is faster.",
        f"I square it.\n-{OLD}\n+{NEW}\nCites: F1",
        "1. Do this:\n" + "".join(f"   {n}\n" for n in diff(f"-{OLD}", f"+{NEW}").splitlines()),
        diff("<<<<<<< SEARCH", OLD, "=======", NEW, ">>>>>>> REPLACE", fence="python"),
        "k.py\n<<<<<<< SEARCH\ntl.exp(2.0 * tl.log(distance))\n=======\ndistance * distance\n"
        ">>>>>>> REPLACE\n",
        diff("-total += the slow power", f"+{NEW}") + reply(SQUARED),
    ],
)
def test_a_diff_is_read_however_it_is_written(text):
    assert draft(text) == WANTED


@pytest.mark.parametrize("space", [" ", ""], ids=["with its blanks", "with them lost"])
def test_added_lines_get_the_indent_of_their_context(space):
    line = "        distance = tl.maximum(distance, 1.0)"
    wanted = FILE.replace(OLD, f"{line}\n{OLD}")
    assert draft(diff(space + ABOVE, f"+{line}")) == wanted
    assert draft(diff(f"+{line}", space + OLD)) == wanted
    saved = lambda text: text.replace("    ", "\t").replace("\n", "\r\n")
    assert draft(diff(space + ABOVE, f"+{line}"), saved(FILE)) == saved(wanted)


def test_a_diff_adds_helpers_and_renames_kernels():
    helper = "@triton.jit\ndef square(x):\n    return x * x\n"
    used = diff(f"-{OLD}", "+        total += square(distance)")
    added = diff("@@ -0,0 +1,3 @@", *(f"+{line}" for line in helper.splitlines()))
    assert draft(added + used) == draft(reply(helper) + used)
    assert f"{helper}\n\n@triton.jit\ndef spread_kernel" in draft(added + used)
    renamed = unified(FILE, WANTED.replace("spread_kernel", "fast_kernel"))
    assert draft(renamed) == FILE.replace(LAUNCHER, RENAMED)


def test_equal_places_are_told_apart_or_else_named():
    file = FILE.replace(OLD, f"{OLD}\n{ABOVE}\n{OLD}")
    second = FILE.replace(OLD, f"{OLD}\n{ABOVE}\n{NEW}")
    number = second.splitlines().index(NEW) + 1
    assert draft(diff(f"-{OLD}", f"+{NEW}", f" {BELOW}"), file) == second
    assert draft(diff(f"@@ -{number},1 +{number},1 @@", f"-{OLD}", f"+{NEW}"), file) == second
    said = reason(diff("@@ -70 +70 @@", f"-{OLD}", f"+{NEW}"), file)
    assert "hunk 1 is ambiguous" in said and f"lines {number - 2}, {number}" in said
    unshown = FILE + KERNEL.replace("spread_kernel", "other_kernel")
    assert draft(diff(f"-{OLD}", f"+{NEW}"), unshown) == unshown.replace(KERNEL, SQUARED)


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (
            ["@@", f"-{OLD}", f"+{NEW}", "@@", "-    out = torch.zeros_like(x)", "+    out = x"],
            "hunk 2 removes `out = torch.zeros_like(x)`, which is not in the code (the nearest "
            "line is `out = torch.empty_like(x)`)",
        ),
        ([f"-{ABOVE}", f"-{BELOW}"], "do not follow one another"),
        (["@@", f"+{NEW}"], "hunk 1 has no context"),
        (["@@", f"-{OLD}", f"+{NEW}", "@@", f"-{OLD}", "+        pass"], "both change line"),
        (["@@", f"-{OLD}", "+        # ... as before"], "elision"),
        (["@@", f" {OLD}"], "no line that starts with"),
    ],
)
def test_a_hunk_that_cannot_be_placed_is_named(lines, said):
    assert said in reason(diff(*lines))


def with_body(body):
    return KERNEL[: KERNEL.index("    at =")] + body


@pytest.mark.parametrize(
    ("code", "quoted"),
    [
        (SQUARED.replace(BELOW, "    ..."), "..."),
        (SQUARED.replace(BELOW, "    # ... rest unchanged"), "# ... rest unchanged"),
        (SQUARED.replace(BELOW, "    # The store stays the same."), "# The store stays the same."),
        (RENAMED.replace(BELOW, "    # ... (same as above)"), "# ... (same as above)"),
        (with_body("    pass  # same as before\n"), "pass  # same as before"),
        (with_body("    pass\n"), "pass"),
        ("@triton.jit\ndef spread_kernel(x_ptr):\n    # As it was.\n", "# As it was."),
        ("@triton.jit\ndef spread_kernel(...):\n    x = 1\n", "def spread_kernel(...):"),
        (SQUARED.replace("total, mask=at < n)", "...)"), "tl.store(out_ptr + at, ...)"),
        (SQUARED.replace("at < n)\n", "at < n, ...)\n"), BELOW.strip()[:-1] + ", ...)"),
        (SQUARED.replace(BELOW, "    …"), "…"),
        ("SIZES = [1, ...]\n" + LAUNCHER.replace("1024", "SIZES[0]"), "SIZES = [1, ...]"),
    ],
)
def test_an_elision_is_named_as_one(code, quoted):
    said = reason(reply(code))
    assert said.startswith(f"`{quoted}` in ") and "is an elision" in said


@pytest.mark.parametrize(
    "code",
    [
        "# ... existing imports ...\n...\n" + SQUARED + "\n# ... rest of the file unchanged\n",
        SQUARED.replace(BELOW, f"    # ... and the store is unchanged\n{BELOW}"),
        SQUARED + "\ndef test_it():\n    ...\n\ndef backward(...):\n    pass\n",
        SQUARED.replace(ABOVE, ABOVE + "  # same as before"),
    ],
)
def test_dots_that_leave_nothing_out_do_no_harm(code):
    assert draft(reply(code)) == WANTED


def test_an_index_a_type_and_a_stub_are_no_elisions():
    code = LAUNCHER.replace("(x):", "(x) -> tuple[int, ...]:").replace("n out", "n out[..., None]")
    assert code in draft(reply(code))
    stubbed = LAUNCHER.replace("    return", "    if x.ndim > 8:\n        ...\n    return")
    wider = stubbed.replace("1024", "2048")
    assert wider in draft(reply(wider), FILE.replace(LAUNCHER, stubbed))


TESTS = """
import time
import numpy as np
torch.manual_seed(0)
x = torch.randn(8, device="cuda")

def test_spread():
    start = time.time()
    spread_kernel[(1,)](x, x, 8, BLOCK=8)
    print(np.asarray(spread(x).cpu()), time.time() - start)

test_spread()
spread = spread(x)
"""


@pytest.mark.parametrize(
    "text",
    [
        reply(HEADER + SQUARED + LAUNCHER + TESTS),
        reply(SQUARED) + reply("from k import spread\nprint(spread(x)\n", "Use it so:"),
        reply("def spread_kernel(...):\n    ...\n", "The plan:") + reply(SQUARED),
        SQUARED,
        " " + HEADER + SQUARED,
        f"Here's the kernel:\n\n{SQUARED}\nIt's faster (no logarithm):\n  - by far\n",
        f"{SQUARED}```\n\nThat is all.",
        f"Here it is: ```python\n{SQUARED.rstrip()}```",
        f"```python\nimport math\n```python\n{SQUARED}```",
        reply(SQUARED.replace('15."""', '15.\n\n    ```python\n    a()\n    ```\n    """')),
    ],
)
def test_the_edit_is_found_among_tests_examples_and_prose(text):
    result = draft(text)
    assert SQUARED.partition('15."""')[2] in result
    assert result.replace('15.\n\n    ```python\n    a()\n    ```\n    """', '15."""') == WANTED


def test_new_definitions_come_in_an_order_that_runs():
    code = """\
from typing import Tuple
import itertools


@triton.autotune(configs=CONFIGS, key=["n"])
""" + SQUARED.replace("distance * distance", "libdevice.pow(distance, 2.0)")
    later = """\
def grid(n) -> Tuple:
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)

def spread(x):
    out = torch.empty_like(x)
    spread_kernel[grid(x.numel())](x, out, x.numel())
    return out

# Small ones first.
CONFIGS = []
for size, warps in itertools.product(sizes(), (4, 8)):
    CONFIGS.append(triton.Config({"BLOCK": size}, num_warps=warps))

def sizes():
    return [SMALLEST, 2 * SMALLEST]
"""
    result = draft(reply(code) + reply(later), HEADER + "SMALLEST = 256\n" + SOURCE)
    parts = ["SMALLEST =", "def sizes", "for size", "@triton.autotune", "def grid", "def spread("]
    assert sorted(parts, key=result.index) == parts
    assert result.index("# Small ones first.\nCONFIGS = []") < result.index("for size")
    for line in ("from typing import Tuple", "import itertools", "extra import libdevice"):
        assert line in result


def test_a_block_of_constants_alone_is_an_edit():
    file = HEADER + "BLOCK = 1024\n" + SOURCE.replace("BLOCK=1024", "BLOCK=BLOCK")
    assert draft(reply("BLOCK = 4096\n"), file) == file.replace("= 1024", "= 4096")


def test_a_name_that_the_file_uses_otherwise_gets_another():
    other = "from math import tanh\n\n\ndef square(x):\n    return tanh(x) ** 2\n\n\nsquare(1)\n"
    helper = "@triton.jit\ndef square(x):\n    return tanh(x) * x\n"
    code = "from triton.language.extra.libdevice import tanh\n" + helper
    code += SQUARED.replace("distance * distance", "square(distance)")
    result = draft(reply(code), FILE + other)
    assert other in result and "libdevice import tanh as tanh_v2" in result
    assert "def square_v2(x):\n    return tanh_v2(x) * x" in result and "+= square_v2(" in result


def test_a_method_may_bring_new_members():
    method = "".join(
        f"    {line}" for line in LAUNCHER.replace("(x):", "(self, x):").splitlines(True)
    )
    file = FILE.replace(LAUNCHER, f"class Model(torch.nn.Module):\n{method}")
    helper = "    def _width(self):\n        return 2048\n"
    code = f"class ModelNew(torch.nn.Module):\n{method.replace('1024', 'self._width()')}\n{helper}"
    result = draft(
        reply(code + "\n    def unused(self):\n        pass\n"), file, entry="Model.spread"
    )
    assert code.replace("ModelNew", "Model") in result and "unused" not in result


def test_lines_of_mixed_widths_stay_in_their_blocks():
    narrow = "def spread(x):\n  out = torch.empty_like(x)\n  if len(x):\n     {}\n  return out\n"
    launch = LAUNCHER.splitlines()[2].strip()
    code = LAUNCHER.replace(f"    {launch}", f"    if len(x):\n        x = +x\n        {launch}")
    result = draft(reply(code), FILE.replace(LAUNCHER, narrow.format(launch)))
    assert narrow.format(f"x = +x\n     {launch}") in result


def test_nothing_dead_remains_but_the_users_own_code():
    spare = "@triton.jit\ndef spare(x):\n    return x\n"
    unread = RENAMED.replace(
        "    total = tl", "    half = n // 2\n    rest = n - half\n    total = tl"
    )
    first = draft(reply(f"import math\n{SQUARED}{spare}{unread}"))
    assert first == FILE.replace(LAUNCHER, RENAMED)
    helped = RENAMED.replace("distance * distance", "spare(distance) * math.e")
    second = draft(reply(spare + helped), FILE, first)
    assert "import math" in second and spare in second
    assert draft(reply(SQUARED + LAUNCHER), FILE, second) == WANTED
    assert draft(reply(RENAMED), FILE, WANTED) == first
    assert "only code that nothing uses" in reason(reply(SQUARED), FILE, first)


@pytest.mark.parametrize("place", ["top", "launcher", "nowhere"])
def test_an_allocator_is_lent_for_the_launch_alone(place):
    described = "    tl.make_tensor_descriptor(x_ptr, [n], [1], [BLOCK]).load([0])\n    at ="
    setting = "def alloc(size, *_):\n    return torch.empty(size)\ntriton.set_allocator(alloc)\n"
    inner = "".join(f"    {line}" for line in setting.splitlines(True)) * (place == "launcher")
    code = KERNEL.replace("    at =", described) + setting * (place == "top")
    code += LAUNCHER.replace("    out =", f"{inner}    out =")
    result = draft(reply(code))
    assert 'with _tma_scratch("cuda"):\n        spread_kernel[' in result and "alloc(" not in result
    assert "import contextvars" in result and "import contextlib" in result
    assert draft(reply(code), FILE, result) == result
    assert "alloc" not in draft(reply(code), target="b580")
    assert draft(reply(KERNEL + LAUNCHER), FILE, result) == FILE


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (
            SQUARED.replace("= distance *", "= lenght *"),
            "spread_kernel uses `lenght`, which nothing",
        ),
        (KERNEL.replace("n, BLOCK", "n, m, BLOCK"), "the launch in spread passes nothing for `m`"),
        (KERNEL.replace("n, BLOCK", "BLOCK").replace("< n", "< 9"), "`BLOCK` both by position"),
        (RENAMED.replace("@triton.jit\n", ""), "launches fast_kernel, which has no @triton.jit"),
        (RENAMED.replace("def spread", "def run"), "nothing calls run: other code calls spread(x)"),
        (LAUNCHER.replace("(x):", "(n, x=None):"), "signature of spread, which other code"),
        (LAUNCHER.replace("torch.empty", "triton.empty"), "See `out = triton.empty_like(x)`"),
        (SQUARED[: SQUARED.rindex("mask")], "may have been cut off"),
        (SQUARED.replace(BELOW, f"and then:\n{BELOW}"), "syntax error"),
    ],
)
def test_a_fault_is_named_with_its_place(code, said):
    assert said in reason(reply(code))


def test_an_agents_file_is_taken_as_far_as_it_edits_the_operation():
    other = "def reference(x):\n    return x\n"
    edit = drafter(FILE + other).from_file(WANTED + other.replace("n x", "n spread(x)"))
    assert edit.text == WANTED + other and "reference were left out" in edit.notes[0]
    with pytest.raises(Fault, match=r"line \d+: syntax error"):
        drafter().from_file(WANTED + "def broken(:\n")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("1024),)]", "1024))]", "needs a tuple for its grid"),
        ("1024),)]", "1024),), (1024,)]", "one grid in its brackets"),
        ("(x, out,", "(x.data_ptr(), out,", "the tensors themselves"),
    ],
)
def test_a_habit_from_cuda_gets_a_note(old, new, said):
    (note,) = drafter().from_reply(Answer.of(reply(LAUNCHER.replace(old, new)))).notes
    assert said in note


def test_a_launch_that_passes_what_its_autotuner_sets_gets_a_note():
    tuned = '@triton.autotune([triton.Config({"BLOCK": 256})], ["n"])\n' + KERNEL.lstrip()
    (note,) = drafter().from_reply(Answer.of(reply(tuned))).notes
    assert "sets `BLOCK`, so its launch must not pass that" in note


def test_an_older_tritons_spellings_are_mended():
    code = "POWER = 2.0\n" + KERNEL.replace(
        OLD, "        total += tl.libdevice.pow(distance, POWER)"
    )
    result = draft(reply(code))
    assert "tl.libdevice" not in result and "libdevice.pow(distance" in result
    assert "tl.constexpr(2.0)" in result
