"""Whether an autotuner may run a launch many times over, whatever its caller passes.

It may if the kernel writes only to tensors that its launcher has just made. A caller's own may be
an input too, overlap one, or be a parameter, which `restore_value` cannot copy into.
"""

import ast
import math
from collections.abc import Sequence

from xeforge._analysis import tuned_objects
from xeforge._analysis.flow import Binding, flow_of
from xeforge._analysis.index import constexprs, parameters
from xeforge._analysis.language import VIEWS, allocation
from xeforge._analysis.syntax import calls_in
from xeforge._autotune import tiles
from xeforge._autotune.launch_sites import LaunchSite
from xeforge._autotune.tunables import OPTIONS, Tunables
from xeforge._core.evidence import LaunchView

_NUMBERS = ("int", "float", "bool")
_MOST_COPIED = 1 << 28
"""In bytes. An autotuner copies what `restore_value` names twice for every run that it times."""
_SLIGHT = 64
"""A tensor this many times smaller than another of the launch is no burden to copy."""


def _bindings(site: LaunchSite, name: ast.Name) -> list[Binding]:
    """The assignments that a name may read. There are none if it may come from the caller."""
    flow = site.flow
    if name not in site.module.parents or site.module.statement(name) not in flow.statements:
        return []
    if certain := flow.reaching(name):
        return [certain]
    return [] if name.id in flow.parameters else flow.bindings.get(name.id, [])


def origins(
    site: LaunchSite, node: ast.expr | None, seen: frozenset[ast.AST] = frozenset()
) -> list[ast.expr | None]:
    """The expressions that may have made a tensor, through names and views. None is unknown."""
    match node:
        case ast.Name() if node in seen:
            return []
        case ast.Name() if bindings := _bindings(site, node):
            return [each for b in bindings for each in origins(site, b.value, seen | {node})]
        case ast.IfExp(_, one, other):
            return [*origins(site, one, seen), *origins(site, other, seen)]
        case ast.Call(ast.Attribute(_, "from_tensor"), [inner, *_]) | ast.Subscript(inner):
            return origins(site, inner, seen)
        case ast.Call(ast.Attribute(inner, name)) if name in VIEWS:
            return origins(site, inner, seen)
    return [node]


def keyword_values(calls: Sequence[ast.expr | None], name: str) -> list[ast.expr]:
    return [k.value for call in calls for k in getattr(call, "keywords", ()) if k.arg == name]


def _is_none(node: ast.expr | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _is_made(site: LaunchSite, node: ast.expr | None) -> bool:
    return node is not None and bool(allocation(site.module, node))


def is_fresh(site: LaunchSite, name: str) -> bool:
    """Whether an argument is always a tensor that the launcher has made."""
    return all(_is_made(site, each) for each in origins(site, site.setting(name)))


def _as_used(site: LaunchSite, name: str) -> ast.expr | None:
    """An argument without its placeholder, as in `bias if has_bias else out, HAS_BIAS=has_bias`."""
    given = site.setting(name)
    if not isinstance(given, ast.IfExp) or list(calls_in(given.test)):
        return given
    kernel = site.kernel
    flow = flow_of(site.module, kernel)
    settings = (
        (flag, site.setting(flag)) for flag in constexprs(kernel) if flag not in flow.bindings
    )
    flags = {flag for flag, value in settings if value and ast.dump(value) == ast.dump(given.test)}
    branches = (
        n for n in ast.walk(kernel) if isinstance(n, ast.If) and ast.unparse(n.test) in flags
    )
    flagged = {node for branch in branches for each in branch.body for node in ast.walk(each)}
    return given.body if flagged.issuperset(flow.uses(name)) else given


def _may_share(site: LaunchSite, output: str, other: str) -> bool:
    """Whether another argument may be made from an output that the launcher has allocated."""
    made = {each for each in origins(site, site.setting(output)) if not _is_none(each)}
    theirs = (each for each in origins(site, _as_used(site, other)) if each is not None)
    return any(
        each in made if _is_made(site, each) else not made.isdisjoint(site.flow.behind(each))
        for each in theirs
    )


def _can_restore(site: LaunchSite, tunables: Tunables, name: str) -> bool:
    made = origins(site, site.setting(name))
    is_tracked = any(keyword_values(made, "requires_grad"))
    # Dynamo builds such an autotuner anew, and leaves out its `restore_value`.
    below = set(tunables.decorators[tunables.above_tuner :]) - {tunables.own_autotuner}
    gives_option = any(n in tunables.carried for n in site.arguments if n in OPTIONS)
    is_rebuilt = len(below) > 1 or gives_option
    return is_fresh(site, name) and not is_tracked and not is_rebuilt and bool(site.tensor(name))


def _bytes(view: LaunchView, name: str) -> int:
    shape, _, element = view.tensors[name]
    return math.prod(shape) * element


def inherits(tunables: Tunables, views: Sequence[LaunchView]) -> bool:
    """Whether the author's autotuner runs the kernel many times too, with hooks of its own."""
    return tunables.own_autotuner is not None and len(views[0].declared) > 1


def to_restore(tunables: Tunables, views: Sequence[LaunchView]) -> list[str] | None:
    """The arguments that an autotuner must put back, or None if none is safe for every caller."""
    module = tunables.module
    kernel = tunables.kernel
    numbers = {n for view in views for n, kind in view.kinds.items() if kind in _NUMBERS}
    pointers = {p.arg for p in parameters(kernel)} - numbers - set(constexprs(kernel))
    # The source also shows the branches that no recorded call took.
    written = tiles.written(module, kernel).union(*(view.written for view in views)) & pointers
    unread = written - tiles.read(module, kernel).union(*(view.rewritten for view in views))
    if tunables.own_autotuner is not None and inherits(tunables, views):
        given = tuned_objects.arguments(tunables.own_autotuner)
        if "pre_hook" in given:
            return []
        for handled in ("restore_value", "reset_to_zero"):
            written -= set(tuned_objects.names(given.get(handled)))
    restore = set()
    for site in tunables.sites:
        for name in written:
            made = [each for each in origins(site, site.setting(name)) if not _is_none(each)]
            if not all(_is_made(site, each) for each in made):
                return None
            if made and any(_may_share(site, name, other) for other in pointers - unread):
                restore.add(name)
    is_plain = all(view.kinds.get(name) == "Tensor" for view in views for name in restore)
    can_restore = (_can_restore(s, tunables, name) for s in tunables.sites for name in restore)
    if not is_plain or not all(can_restore):
        return None
    copied = max(sum(_bytes(view, name) for name in restore) for view in views)
    return sorted(restore) if copied <= _MOST_COPIED // 2 else None


def limits(site: LaunchSite, restore: Sequence[str], view: LaunchView) -> list[str]:
    """Guards that keep the copies small, for a call that only just fits in memory."""
    largest = max(_bytes(view, name) for name in view.tensors)
    return [
        f"{site.tensor(name)}.numel() <= {_MOST_COPIED // view.tensors[name][2]}"
        for name in restore
        if _bytes(view, name) * _SLIGHT > largest
    ]
