import pytest

from xeforge._analysis.index import Module
from xeforge._edit import names


@pytest.mark.parametrize(
    ("wish", "numbered", "made"),
    [("x", False, "x x_ x__"), ("x", True, "x x2 x3"), ("x0", True, "x0 x0_2 x0_3")],
)
def test_a_name_is_given_once(wish, numbered, made):
    taken = set()
    assert [names.claim(wish, taken, numbered=numbered) for _ in range(3)] == made.split()


def test_a_new_name_collides_with_nothing_that_can_see_it():
    module = Module("import os\nSIZE = 1\ndef f(idle):\n    local = len\ndef g():\n    other = 1\n")
    function = module.functions["f"]
    assert names.used_in(function) == {"idle", "local", "len"}
    assert names.visible_in(module, function) == {"idle", "local", "len", "os", "SIZE", "f", "g"}
    assert names.unused("other", names.in_module(module)) == "other_"
