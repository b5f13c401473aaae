"""One function as a rule sees it, and what a rule finds there."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from xeforge._analysis import language
from xeforge._analysis.effects import Access, Effects
from xeforge._analysis.flow import flow_of
from xeforge._analysis.index import Module, Scope, Site
from xeforge._analysis.value_types import Types
from xeforge._core.verdicts import Probe
from xeforge._edit.editor import Editor
from xeforge._edit.names import claim, visible_in
from xeforge._passes.copies import Copy, can_copy
from xeforge._passes.launch_flags import recorded_sites
from xeforge._passes.launcher import Launcher
from xeforge._passes.rewrite_context import RewriteContext


@dataclass(frozen=True)
class Match:
    node: ast.expr | ast.stmt
    edit: Callable[[Editor], None] | None = None
    """None where there is only advice to give."""
    words: Mapping[str, str] = field(default_factory=dict)
    """For the holes of the pattern's message."""
    probes: Sequence[Probe] = ()
    copy: Copy | None = None
    """Set if the edit is right for one launch alone, and so must go into a copy of the kernel."""


class Subject:
    """What a rule is given: a function or a whole file, with its analyses and its launches.

    A whole-file rule has `module`, `context` and `flow`. The rest needs a function.
    """

    def __init__(self, module: Module, scope: Scope, context: RewriteContext) -> None:
        self.module = module
        self.context = context
        self.flow = flow_of(module, scope)
        self.parameters = list(self.flow.parameters)

    @property
    def function(self) -> ast.FunctionDef:
        assert isinstance(self.flow.scope, ast.FunctionDef)
        return self.flow.scope

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """Every node of the body in source order, with an `a + b` for each `a += b`."""
        nodes = [node for statement in self.function.body for node in ast.walk(statement)]
        nodes += self.flow.updates
        return sorted(nodes, key=lambda n: (getattr(n, "lineno", 0), getattr(n, "col_offset", 0)))

    @cached_property
    def _taken(self) -> set[str]:
        return visible_in(self.module, self.function)

    @cached_property
    def types(self) -> Types:
        return Types(self.flow, self.context.views, is_launched=not self.is_helper)

    @cached_property
    def effects(self) -> Effects:
        return Effects(self.flow)

    @cached_property
    def is_helper(self) -> bool:
        """Whether it is called by a kernel, or by nothing that is known."""
        name = self.function.name
        is_launched = name == self.context.kernel or any(
            site.kernel == name for site in self.module.sites
        )
        return not is_launched or name in self.module.called_by_kernels

    @cached_property
    def sites(self) -> list[Site]:
        """The launches that may be edited. There may always be others, in any file."""
        found = recorded_sites(self.module, self.function.name, self.context.views)
        return [] if self.is_helper else found

    @cached_property
    def launchers(self) -> list[Launcher]:
        """One for each of `sites`, or none if one is outside any function."""
        if not all(isinstance(site.scope, ast.FunctionDef) for site in self.sites):
            return []
        return [Launcher(self.module, site, self.function) for site in self.sites]

    @cached_property
    def is_private(self) -> bool:
        """Whether its one launch in this file is the only one that there can be."""
        sites = [site for site in self.module.sites if site.kernel == self.function.name]
        if len(sites) != 1 or self.is_helper:
            return False
        is_local = self.module.parents[self.function] is sites[0].scope is not self.module.tree
        return self.context.is_new or (is_local and self.module.mentions[self.function.name] == 1)

    @property
    def can_change_meaning(self) -> bool:
        """Whether its launcher can be given a kernel that means something else, for itself."""
        if self.launcher is None:
            return False
        return self.is_private or can_copy(self.module, self.function, self.launcher.site)

    @cached_property
    def no_alias(self) -> str:
        """The name of a new flag, by which a launch promises what `are_apart` has found."""
        return self.fresh("NO_ALIAS")

    @cached_property
    def launcher(self) -> Launcher | None:
        """The only one of `launchers`, if its function can be edited and verified as a whole."""
        if len(self.launchers) != 1 or not self.launchers[0].is_plain:
            return None
        views = self.context.views
        found = self.launchers[0]
        is_replayed = not views or found.site.function in self.context.calls
        return found if is_replayed and not any(view.fixed_by for view in views) else None

    def called(self, node: ast.AST | None, *names: str) -> dict[str, ast.expr]:
        return language.called(self.module, node, *names)

    def name_of(self, node: ast.AST | None) -> str:
        """The function of Triton's that a node calls, if it does."""
        return language.builtin_name(self.module, node)

    def parameter(self, node: ast.expr) -> str:
        """The parameter that a node is, as it was passed."""
        value = self.flow.of.get(self.flow.expand(node))
        return value.name if value and not value.statement and value.name in self.parameters else ""

    def was_compiled(self, node: ast.AST) -> bool:
        """An edit in a branch that no recorded launch takes could not be verified."""
        if not self.context.views or self.function not in self.module.jitted:
            return True
        return any(self.types.recorded(each) for each in ast.walk(node))

    def are_apart(self, one: Access, other: Access) -> bool:
        """Whether two accesses never reach the same memory in `launchers`. In others they may."""
        if not one.roots or not other.roots or not self.launchers:
            return False
        return all(
            launcher.are_apart(a, b)
            for launcher in self.launchers
            for a in self.pointers(one)
            for b in self.pointers(other)
        )

    def pointers(self, access: Access) -> frozenset[str]:
        """Those of an access's roots that may be tensors."""
        numbers = {n for view in self.context.views for n in (*view.scalars, *view.constants)}
        found = (
            name
            for name in access.roots - numbers
            if not self.launchers or not all(each.is_number(name) for each in self.launchers)
        )
        return frozenset(found) or access.roots

    def fresh(self, wish: str) -> str:
        """A name that is new to the function, and shadows nothing of the module's."""
        return claim(wish, self._taken)

    def replace(self, editor: Editor, node: ast.expr, text: str) -> None:
        """Replaces an expression, with brackets if its place needs them."""
        if update := self.flow.updates.get(node):
            editor.replace(update, f"{ast.unparse(update.target)} = {text}")
        else:
            editor.replace_operand(node, text)

    def text(self, editor: Editor, node: ast.expr) -> str:
        """Its source, safe to use inside a larger expression."""
        if node in self.flow.updates:
            return f"({ast.unparse(node)})"
        return editor.as_operand(editor.excerpt(node))
