"""Which branches no input reached, and whether an edit lies in one of them."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from xeforge._analysis.flow import flow_of
from xeforge._analysis.index import Module, constexprs, defaults, loaded, own_nodes
from xeforge._analysis.syntax import code_of, lines_of
from xeforge._analysis.value_types import keeps_other_types
from xeforge._backends import GPUS
from xeforge._core.outcomes import Coverage

Arm = tuple[Sequence[ast.stmt | ast.expr], str, ast.expr | None]
"""Its nodes, its name in a conditional expression, and its condition."""


def _before_port(test: ast.expr) -> str:
    """A test's text, without what a port has added to it."""
    for backend in GPUS.values():
        test = backend.before_port(test)
    return ast.unparse(test)


def _unswitched(module: Module, node: ast.AST, code: str) -> str:
    """A port's switch passes an option to the vendor that has it, so it changes nothing there."""
    for backend in GPUS.values():
        code = backend.without_switches(module, node, code)
    return code


@dataclass(frozen=True)
class Branch:
    """Code that no input of a check has reached."""

    line: int
    last_line: int
    condition: str
    code: str
    is_dead: bool
    """Whether it hangs on constexprs that every launch sets to a constant, or on refused types."""
    is_arm: bool
    """Whether it is part of a conditional expression, and so shares its line."""
    node: ast.AST = field(compare=False)
    """Its first statement, or its expression."""
    is_unreachable: bool = False
    """Whether no call that the original handles can take it."""


def _arms(node: ast.AST) -> Iterator[Arm]:
    if isinstance(node, ast.IfExp):
        yield [node.body], "then", node.test
        yield [node.orelse], "else", node.test
    elif isinstance(node, ast.If | ast.For | ast.While):
        condition = node.iter if isinstance(node, ast.For) else node.test
        yield from ((block, "", condition) for block in (node.body, node.orelse) if block)
    elif isinstance(node, ast.Match):
        yield from ((case.body, "", node.subject) for case in node.cases)


def only_raises(block: Sequence[ast.AST]) -> bool:
    """Whether a block ends in `raise`, with nothing before it but, say, building the message."""
    plain = all(isinstance(node, ast.Assign | ast.Expr | ast.Pass) for node in block[:-1])
    return plain and isinstance(block[-1], ast.Raise)


def _constants(module: Module, kernel: ast.FunctionDef) -> set[str]:
    sites = [s for s in module.sites if s.kernel == kernel.name]
    top = flow_of(module, module.tree)
    found = set(constexprs(kernel)) if sites and len(kernel.decorator_list) == 1 else set()
    for site in sites:
        flow = flow_of(module, site.scope)
        given = defaults(kernel) | module.arguments(site)
        local = {*flow.parameters, *flow.bindings}
        values = {name: flow.resolve(value) for name, value in given.items()}
        values = {n: v if loaded(v) & local else top.resolve(v) for n, v in values.items()}
        unpacks = any(keyword.arg is None for keyword in site.call.keywords)
        found &= {n for n, v in values.items() if isinstance(v, ast.Constant) and not unpacks}
    return found


def never_ran(
    module: Module, path: str, functions: Sequence[ast.FunctionDef], seen: Coverage
) -> list[Branch]:
    """The outermost such branches. A function that was never entered is one branch."""

    def ran(nodes: Sequence[ast.stmt | ast.expr], arm: str) -> bool:
        if (path, nodes[0].lineno, arm) not in seen.visited:
            return False
        lines = {(path, n) for n in range(nodes[0].lineno, (nodes[-1].end_lineno or 0) + 1)}
        return bool(arm) or bool(lines & seen.ran) or not lines & seen.compiled

    found: list[Branch] = []
    for function in functions:
        constants = _constants(module, function) if function in module.jitted else set()
        arms: list[Arm] = [(function.body, "", None)]
        arms += [arm for node in own_nodes(function) for arm in _arms(node)]
        skipped: set[ast.AST] = set()
        for nodes, arm, condition in arms:
            if nodes[0] in skipped or ran(nodes, arm):
                continue
            skipped.update(inner for node in nodes for inner in ast.walk(node))
            if not only_raises(nodes) and not all(isinstance(node, ast.Pass) for node in nodes):
                test = _before_port(condition) if condition else function.name
                is_dead = condition is not None and loaded(condition) <= constants
                is_dead = is_dead or keeps_other_types(module, nodes[0])
                code = "\n".join(map(ast.unparse, nodes))
                last = nodes[-1].end_lineno or 0
                found.append(
                    Branch(nodes[0].lineno, last, test, code, is_dead, bool(arm), nodes[0])
                )
    return found


def _without_match(ours: list[Branch], theirs: list[Branch]) -> Branch | None:
    """A dead branch that one side alone has cannot matter. An edit inside one is still reported."""
    same = {(b.condition, b.code) for b in theirs}
    conditions = {b.condition for b in theirs}
    for branch in ours:
        harmless = branch.is_unreachable or (branch.is_dead and branch.condition not in conditions)
        if (branch.condition, branch.code) not in same and not harmless:
            return branch
    return None


def _outlines(module: Module) -> set[tuple[str, str]]:
    return {
        (_before_port(condition), _unswitched(module, nodes[0], "\n".join(map(ast.unparse, nodes))))
        for node in ast.walk(module.tree)
        for nodes, _, condition in _arms(node)
        if condition
    }


def all_outlines(module: Module) -> set[tuple[str, str]]:
    """The condition and the code of each branch, and of each function as a branch."""
    bodies = {(f.name, "\n".join(map(ast.unparse, f.body))) for _, f in module.definitions}
    return bodies | {
        (_before_port(condition), "\n".join(map(ast.unparse, nodes)))
        for node in ast.walk(module.tree)
        for nodes, _, condition in _arms(node)
        if condition
    }


def uncached(found: list[Branch], module: Module, other: Module) -> list[Branch]:
    """Without those of unedited functions behind a cache, which run only once in a process."""
    cached = [
        name
        for name, function in module.definitions
        if any("cache" in module.decorator_name(each) for each in function.decorator_list)
    ]
    theirs = {code_of(function) for _, function in other.definitions}
    same = [f for f in module.reachable(cached) if code_of(f) in theirs]
    lines = lines_of(each for each in same if each not in module.jitted)
    return [branch for branch in found if branch.line not in lines]


def unverified_edit(
    original: list[Branch], candidate: list[Branch], before: Module, edited: Module | None
) -> str:
    """Describes a difference between the two in code that never ran, if there is one."""
    if edited is not None:
        original = [replace(b, code=_unswitched(before, b.node, b.code)) for b in original]
        candidate = [replace(b, code=_unswitched(edited, b.node, b.code)) for b in candidate]
        original, candidate = ([b for b in side if b.code] for side in (original, candidate))
    # New code may only seem to call an old function, as `tl.load` does one named `load`.
    old = {(f.name, "\n".join(map(ast.unparse, f.body))) for _, f in before.definitions}
    new = [branch for branch in candidate if (branch.condition, branch.code) not in old]
    if branch := _without_match(new, original):
        return f"the edit at line {branch.line} is not verified: its branch never ran"
    # A port reaches the branches for its new GPU, which the original could not.
    kept = _outlines(edited) if edited is not None else set()
    changed = [b for b in original if (b.condition, b.code) not in kept]
    if branch := _without_match(changed, candidate):
        return f"the original's branch at line {branch.line} never ran, and the candidate lacks it"
    return ""
