import ast
import itertools

from xeforge._edit import pieces

BEFORE = """\
import os


def helper():
    return 1


# About a.
def a():
    return helper()


def b():
    return 2


def c():
    return 3
"""
AFTER = (
    BEFORE.replace("import os\n", "import os\nimport math\n")
    .replace("return 1", "return 1.0")
    .replace("helper()\n\n", "helper() + 1\n\n")
    .replace(
        "def b():\n    return 2", "def new():\n    return math.e\n\n\ndef b():\n    return new()"
    )
    .replace("return 3", "return math.pi")
)


def test_edits_go_together_with_those_that_they_use():
    assert sorted(sorted(piece.names) for piece in pieces.split(BEFORE, AFTER)) == [
        ["a", "helper"],
        ["b", "math", "new"],
        ["c", "math"],
    ]


def test_any_choice_of_pieces_runs_and_all_give_the_whole():
    found = pieces.split(BEFORE, AFTER)
    assert (pieces.joined(BEFORE, []), pieces.joined(BEFORE, found)) == (BEFORE, AFTER)
    for chosen in itertools.combinations(found, 2):
        names = {}
        exec(compile(ast.parse(text := pieces.joined(BEFORE, chosen)), "", "exec"), names)
        changed = {n for n, old in zip("abc", (1, 2, 3), strict=True) if names[n]() != old}
        assert changed == {name for piece in chosen for name in piece.names} & set("abc")
        assert text.count("import math") == 1
