import pytest

from support import PATTERNS, sampled
from xeforge._driver import examples

LONG = {"wide-offsets", "persistent-tiles"} | {n for n, p in PATTERNS.items() if p.searches}


@pytest.mark.parametrize("name", sampled(PATTERNS, *PATTERNS.keys() - LONG))
def test_an_example_is_rewritten_verified_and_compiled_and_its_look_alikes_stay(name):
    checks = list(examples.check(PATTERNS[name]))
    assert [(check.name, check.state) for check in checks if not check.ok] == []
    assert {"finding", "verified", "mended", "look-alike"} <= {check.name for check in checks}
