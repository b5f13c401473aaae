"""Each example whose launcher or signature a rule changes, as other code would use the result."""

import json
from pathlib import Path

import pytest

from simulated import Machine
from support import PATTERNS
from xeforge._analysis.index import index
from xeforge._driver.examples import source_of
from xeforge._edit.changes import edited_functions

pytestmark = pytest.mark.slow


def launcher_editors():
    for name, pattern in PATTERNS.items():
        if pattern.kind in ("rule", "template") and pattern.stage != "port":
            before, after = (index(source_of(side)) for side in (pattern.before, pattern.after))
            if edited_functions(before, after) - after.kernels.keys():
                yield name


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for name, pattern in PATTERNS.items():
        for side in ("before", "after"):
            (folder / f"{name}_{side}.py").write_text(source_of(getattr(pattern, side)))
    # `rsqrt` keeps the path for a pattern with no entry in CALLS tested.
    for name in (*launcher_editors(), "rsqrt"):
        (folder / f"{name}.run").write_text(PATTERNS[name].run)
    program = Path(__file__).with_name("other_callers.py").read_text()
    return json.loads(Machine(folder).python(program).stdout.splitlines()[-1])


def test_every_rule_that_edits_a_launcher_is_tried(problems):
    assert set(launcher_editors()) <= problems["compiled"].keys()


@pytest.mark.parametrize("use", ["old_launches", "global_state", "compiled"])
def test_other_code_notices_nothing(problems, use):
    assert "".join(f"{name}: {text}" for name, text in problems[use].items() if text) == ""
