"""What a proposer is told: the prompt, and the feedback on its edit."""

import contextlib
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripted import SOURCE
from support import HEADER, PATTERNS, edited, opened, write
from xeforge._analysis.index import Module
from xeforge._backends import catalogue
from xeforge._core.calls import Call, Named, ObjectSpec, TensorSpec
from xeforge._core.evidence import Finding
from xeforge._core.verdicts import Tolerance
from xeforge._core.versions import Tree
from xeforge._driver.evaluator import Candidate, ProposerKind
from xeforge._driver.optimize import FileOptimizer
from xeforge._driver.tree import breakdown
from xeforge._driver.tree.questions import QuestionBuilder
from xeforge._driver.tree.quoting import Quoter
from xeforge._llm import call_text, prompt
from xeforge._perf.launch_analyzer import LaunchAnalyzer

MODULE = Module(HEADER + SOURCE)
PAST = {"kernel": "k", "stage": "memory", "outcome": "kept", "basis": "measured", "speedup": 1.5}
EVIDENCE = prompt.Evidence(
    findings=[Finding("spills", n, "it spills " * 9, "ptxas") for n in range(10)],
    patterns=list(PATTERNS.values()),
    past=[PAST | {"edit": "-a\n+b"}],
)
TERMS = prompt.Terms()


def question(evidence, terms=TERMS):
    target = catalogue.named("b580")
    statements = MODULE.tree.body[:-1]
    return prompt.Question(MODULE, statements, [], ["memory"], target, Tolerance(), terms, evidence)


@given(st.integers(0, 3000))
def test_the_evidence_gives_way_to_the_budget_from_the_least_weighty_up(spare):
    budget = prompt.least_tokens(question(EVIDENCE)) + spare
    text, shown = prompt.build(question(EVIDENCE), budget)
    assert prompt.tokens(f"{prompt.INSTRUCTIONS}\n\n{text}") <= budget and "return out" in text
    assert list(shown.values()) == EVIDENCE.findings[: len(shown)]
    assert text.count("`spills`:") == len(shown)


def test_a_prompt_has_all_evidence_or_none():
    full, bare = (prompt.build(question(each), 16000)[0] for each in (EVIDENCE, None))
    assert "kept, measured 1.50x\n-a\n+b" in full and "456 GB/s" in full
    assert [line for line in bare.splitlines() if line.startswith("##")] == [
        *("## Code", "## Target", "## Task"),
    ]


@pytest.mark.parametrize(
    ("term", "words"),
    [
        ("may_specialize", "State each assumption as an `assert`"),
        ("allows_torch", "You may call torch's library"),
        ("in_steps", "even if it is slower"),
        ("is_searched", "literal for a `tl.constexpr`"),
        ("keeps_launches", "only the bodies of kernels"),
    ],
)
def test_a_freedom_is_told_only_where_it_holds_and_makes_another_question(term, words):
    plain, other = question(None), question(None, replace(TERMS, **{term: True}))
    assert words in prompt.build(other, 16000)[0] and words not in prompt.build(plain, 16000)[0]
    assert prompt.essence(plain) != prompt.essence(other)


def tensor(number, strides=(8, 1), **more):
    return TensorSpec((4, 8), strides, 0, "float16", number, number, 32, **more)


def test_a_question_is_the_same_at_other_times_and_counts_but_not_at_other_strides():
    def essence(strides, count, times):
        calls = [Call({"x": tensor(0, strides)}, count=count)]
        return prompt.essence(question(prompt.Evidence(calls, times=[times])))

    assert essence((8, 1), 1, "9 us") == essence((8, 1), 7, "8 us") != essence((1, 4), 1, "9 us")


def test_a_call_shows_a_modules_weights_and_settings_and_no_string_of_the_programs():
    def module(cls, **state):
        return ObjectSpec("object", {"_parameters": {}, "_buffers": {}, **state}, cls)

    layer = module(
        Named("torch.nn.modules.conv", "Conv1d"),
        _parameters={"weight": tensor(1, parameter=True)},
        _buffers={"mean": tensor(2, (1, 4))},
        stride=(2,),
    )
    own = {"mode": "sum", "token": "hunter2", "gain": 0.5, "account": 123456, "training": False}
    model = module(Named("k", "Model"), _modules={"conv": layer}, **own)
    call = Call({"self": model, "x": tensor(0), "out": tensor(0), "key": "opensesame"})
    code = "self.conv(x) * self.gain if self.mode == 'sum' else self.token"
    assert call_text.described(call, (), code) == (
        "self.conv.weight: float16[4, 8] (a parameter), "
        "self.conv.mean: float16[4, 8] (strides [1, 4], a buffer), x: float16[4, 8], out is x, "
        "self.conv.stride=(2,), self.mode='sum', self.gain=0.5, self.training=False"
    )


def test_a_line_of_the_verified_text_is_quoted_as_the_draft_has_it():
    draft = "def kernel(x):\n    y = load(\n        x)\n"
    text = "def kernel(x):\n    pass\n\n" + draft.replace("kernel", "kernel_v2")
    quoter = Quoter(text, "/code/k.py", draft)
    others = "at other_k.py:6, the original's branch at line 2"
    told = quoter.quoted(f"k.py:6 fails in kernel_v2, {others}")
    assert told == f"`y = load(x)` (in kernel) fails in kernel, {others}"
    assert [quote.line for quote in quoter.quotes] == [2]


GATED = """
@triton.jit
def product_kernel(x_ptr, w_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x_ptr + at, mask=at < n) * tl.load(w_ptr + at, mask=at < n)
    tl.store(y_ptr + at, y, mask=at < n)


def gated(x, w):
    y = torch.empty_like(x)
    product_kernel[(triton.cdiv(len(x), 1024),)](x, w, y, len(x), BLOCK=1024)
    return y.relu()


def layer(x, w, name="a-private-name"):
    return gated(x, w) + 1


w = torch.randn(1 << 22, device="cuda")
for _ in range(3):
    layer(torch.randn(1 << 22, device="cuda"), w)
"""


@pytest.mark.slow
def test_feedback_and_later_prompts_tell_what_became_of_each_edit(tmp_path):
    def asked(name):
        with contextlib.closing(tree.at(tree[name])) as branch:
            builder = QuestionBuilder(branch, tree.operation, (), Tree(tree.versions, name))
            found = builder.question(["discovery"], True)
            return prompt.build(found, 16000)[0], builder.key(found)

    def add(summary, *edit):
        patch = tree.root.patch(edited(tree.root.text, *edit))
        given = {"proposer": ProposerKind.AGENT, "summary": summary}
        return tree.add(Candidate("discovery", "agent", "product_kernel", patch, **given))

    with opened(write(tmp_path / "k.py", GATED), stages=("memory", "discovery")) as context:
        optimizer = FileOptimizer(context)
        with contextlib.closing(optimizer.workspace) as workspace:
            tree = optimizer.forest().tree(workspace.operations.launchers[0], is_tuned=False)
            first, key = asked("v0")
            assert asked("v0")[1] == key
            # A guard would make up for the mask alone, but not for the bound on the values.
            wrong = add("No mask.", "y, mask=at < n)", "tl.minimum(y, 99.0))")
            slow = add("A copy first.", "y.relu()", "y.clone().relu()")
            later, later_key = asked("v0")
    for part in (
        "3 x (x: float32[4194304], w: float32[4194304] (unchanged between calls))",
        "- an intermediate of 17 MB: float32[4194304], `y_ptr` of product_kernel",
        "- torch, for `return y.relu()`: relu",
        "The time to beat",
        "return gated(x, w) + 1",
        "with no sure gain: Leave out masks",
    ):
        assert part in first
    assert not any(part in first for part in ("needless-mask", "summed-product", "a-private-name"))

    assert "tl.minimum(y, 99.0))` (in product_kernel) writes out of bounds" in wrong.feedback
    (line,) = wrong.figures["lines"]
    assert wrong.draft.splitlines()[line["line"] - 1].strip() == line["code"]
    assert [cause["kind"] for cause in wrong.figures["causes"]] == ["tail"]

    figures = json.loads(json.dumps(slow.figures, allow_nan=False))
    own, rival = figures["breakdown"], figures["rival"]
    assert own["time_us"] > rival["time_us"] and [*own["torch"][0]["ops"]] == ["clone", "relu"]
    assert slow.feedback.count("registers, no spills") == 2 and "torch's ops take" in slow.feedback

    assert "v1, an edit of this code: No mask. That failed" in later and "Likely cause" in later
    assert "A copy first. Right, predicted 0." in later and later_key != key


def test_the_floor_of_a_kernel_that_works_in_place_counts_its_writes(tmp_path):
    floors = []
    for result in ("torch.empty_like(x)", "x"):
        source = edited(GATED, "torch.empty_like(x)", result, "y.relu()", "y")
        source = edited(source, "tl.store(y_ptr", "tl.store(x_ptr") if result == "x" else source
        with opened(write(tmp_path / "k.py", source)) as context:
            operation = next(each for each in context.recording.operations if each.is_launcher)
            given = (LaunchAnalyzer(context.original), operation, operation.calls[0], source, {})
            floors.append(breakdown.of_call(context, *given).floor_us)
    assert floors[0] == floors[1]
