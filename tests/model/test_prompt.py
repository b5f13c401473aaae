from hypothesis import given
from hypothesis import strategies as st

from scripted import SOURCE
from support import HEADER, PATTERNS
from xeforge._analysis.index import Module
from xeforge._backends import catalogue
from xeforge._core.evidence import Finding
from xeforge._core.verdicts import Tolerance
from xeforge._llm import prompt

MODULE = Module(HEADER + SOURCE)
PAST = {"kernel": "k", "stage": "memory", "outcome": "kept", "basis": "measured", "speedup": 1.5}
EVIDENCE = prompt.Evidence(
    findings=[Finding("spills", n, "it spills " * 9, "ptxas") for n in range(10)],
    patterns=list(PATTERNS.values()),
    past=[PAST | {"edit": "-a\n+b"}],
)


def question(evidence):
    target = catalogue.named("b580")
    statements = MODULE.tree.body[:-1]
    return prompt.Question(MODULE, statements, [], ["memory"], target, Tolerance(), True, evidence)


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
