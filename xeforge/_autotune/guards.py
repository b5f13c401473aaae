"""The tests that keep a fixed choice to the calls that it suits, since no autotuner skips it."""

from __future__ import annotations

import ast
import math
from collections import defaultdict
from dataclasses import dataclass

from xeforge._autotune import keys, reruns, tiles
from xeforge._autotune.launch_sites import LaunchSite, is_repeatable
from xeforge._autotune.tunables import Freedom
from xeforge._core.evidence import LaunchView

_SLIGHT = 64
"""A vector this many times smaller than another tensor takes next to no shared memory."""


@dataclass(frozen=True)
class Guard:
    dtypes: tuple[str, ...]
    """That the tensors are there, and as wide as the recorded ones."""
    constants: tuple[str, ...]
    """That the same code is compiled, for the same vendor."""
    sizes: tuple[str, ...]
    """That the call is about as large. Only its speed depends on these."""


def _operand(node: ast.expr) -> str:
    is_simple = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
    return ast.unparse(node) if is_simple else f"({ast.unparse(node)})"


def _varying(site: LaunchSite, freedom: Freedom) -> dict[str, ast.expr]:
    return {
        name: node
        for name, node in site.arguments.items()
        if name not in freedom.free
        and site.literal(node) is None
        and not isinstance(node, ast.Constant)
    }


def _has_own_dtype(site: LaunchSite, name: str) -> bool:
    """An output that the launcher makes takes its dtype from the inputs, unless it is told one."""
    made = reruns.origins(site, site.setting(name))
    told = (k.value for each in made for k in getattr(each, "keywords", ()) if k.arg == "dtype")
    return not reruns.is_fresh(site, name) or not all(isinstance(n, ast.Attribute) for n in told)


def _dtypes(
    site: LaunchSite, freedom: Freedom, view: LaunchView, is_tight: bool
) -> list[str] | None:
    counts = {name: math.prod(shape) for name, (shape, _, _) in view.tensors.items()}
    present = tiles.never_none(site.module, freedom.kernel)
    if is_tight:
        names = [
            name
            for name, (shape, _, _) in view.tensors.items()
            if _has_own_dtype(site, name)
            and (len(shape) > 1 or counts[name] * _SLIGHT > max(counts.values()))
        ]
    else:
        names = [n for n in view.tensors if site.tensor(n) and view.kinds[n] == "Tensor"]
        names = [n for n in names if n in present][:1] or names[:1]
    if not all(map(site.tensor, names)):
        return None
    tests = []
    widths = defaultdict[int, list[str]](list)
    for name in names:
        if name not in present and not reruns.is_fresh(site, name):
            tests.append(f"{site.tensor(name)} is not None")
        tensor = site.tensor(name) if view.kinds[name] == "Tensor" else f"{site.tensor(name)}.base"
        widths[view.tensors[name][2]].append(f"{tensor}.element_size()")
    return tests + [" == ".join([*dict.fromkeys(own), str(width)]) for width, own in widths.items()]


def same_width(site: LaunchSite, freedom: Freedom, view: LaunchView) -> list[str]:
    """The test that a launch's first tensor is as wide as the recorded one."""
    return _dtypes(site, freedom, view, is_tight=False) or []


def _equals(text: str, kind: str, value: object) -> str:
    """The test that an argument has its recorded value, if there is a plain one."""
    return {
        "int": f"{text} == {value}",
        "bool": text if value else f"not {text}",
        "str": f'{text} == "{value}"' if str(value).isidentifier() else f"{text} == {value!r}",
        "dtype": f'str({text}) == "{value}"',
        "NoneType": f"{text} is None",
    }.get(kind, "")


def _constants(
    site: LaunchSite, freedom: Freedom, view: LaunchView, is_tight: bool
) -> list[str] | None:
    tests = []
    varying = _varying(site, freedom)
    for name, node in varying.items():
        kind = view.kinds.get(name, "int")
        is_fixed = site.module.dotted(node).startswith("triton.")
        if is_fixed or (name not in view.constants and kind != "NoneType"):
            continue
        test = _equals(_operand(node), kind, view.constants.get(name))
        if test and is_repeatable(node) and (is_tight or kind in ("int", "bool")):
            tests.append(test)
        elif kind == "bool":
            continue  # Such as a rule's flag. The search has compiled its other path too.
        elif test and (is_tight or name in tiles.shaping(site.module, freedom.kernel)):
            return None
    for name in (n for args in keys.behind_heuristics(freedom, view).values() for n in args):
        if name in view.scalars and name in varying and is_repeatable(varying[name]):
            tests.append(f"{_operand(varying[name])} <= {view.scalars[name]}")
        elif name in varying and is_tight:
            return None
    return tests


def like(
    site: LaunchSite, freedom: Freedom, view: LaunchView, *, is_tight: bool, only_on: str
) -> Guard | None:
    """Tests that hold for a launch and larger ones like it. None if they cannot be written.

    `is_tight` says that wider tensors or other constexprs might not fit in shared memory.
    `only_on` is a device type, if the tensors must be on it.
    """
    dtypes = _dtypes(site, freedom, view, is_tight)
    constants = _constants(site, freedom, view, is_tight)
    if dtypes is None or constants is None:
        return None
    if only_on:
        # What suits this vendor's GPU may not fit another's.
        tensors = (test.partition(".element_size")[0] for test in dtypes if "element_size" in test)
        constants = [f"{tensor}.is_{only_on}" for tensor in tensors][:1] + constants
    lengths = keys.sizes(view)
    sizes = [
        f"{_operand(node)} >= {1 << lengths[name].bit_length() - 2}"
        for name, node in _varying(site, freedom).items()
        if lengths.get(name, 0) >= 4 and name not in view.constants and is_repeatable(node)
    ]
    return Guard(*(tuple(dict.fromkeys(tests)) for tests in (dtypes, constants, sizes)))
