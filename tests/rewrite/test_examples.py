import pytest

from support import PATTERNS
from xeforge._pipeline import examples


@pytest.mark.parametrize("name", PATTERNS)
def test_an_example_is_rewritten_verified_and_compiled_and_its_look_alikes_stay(name):
    checks = list(examples.check(PATTERNS[name]))
    assert [(check.name, check.state) for check in checks if not check.ok] == []
    assert {"finding", "verified", "mended", "look-alike"} <= {check.name for check in checks}
