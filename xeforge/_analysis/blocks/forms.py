"""Reads the calls that make, move and use a block pointer, however they are spelled."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from xeforge._analysis.blocks.routines import Program, Routine
from xeforge._analysis.effects import is_pure
from xeforge._analysis.flow import flow_of
from xeforge._analysis.index import Module
from xeforge._analysis.syntax import calls_in, has_starred, start_of

MAKE = "make_block_ptr"
PARAMETERS = {
    MAKE: ("base", "shape", "strides", "offsets", "block_shape", "order"),
    "advance": ("base", "offsets"),
    "load": (
        *("pointer", "mask", "other", "boundary_check", "padding_option"),
        *("cache_modifier", "eviction_policy", "volatile"),
    ),
    "store": ("pointer", "value", "mask", "boundary_check", "cache_modifier", "eviction_policy"),
}
BLOCK_ONLY = ("boundary_check", "padding_option")
_SCALAR = ast.Constant | ast.UnaryOp


class Unreadable(Exception):
    """Says what keeps a block pointer from being rewritten."""


@dataclass(frozen=True)
class BlockCall:
    """A call of `make_block_ptr`, `advance`, `load` or `store`, with its arguments by name."""

    name: str
    call: ast.Call
    given: dict[str, ast.expr]
    is_method: bool

    @property
    def pointer(self) -> ast.expr | None:
        return self.given.get(PARAMETERS[self.name][0])

    @property
    def is_complete(self) -> bool:
        """Whether all of its arguments are written out, with no `*` or `**`."""
        return not has_starred(self.call.args) and "None" not in self.given

    @property
    def needs_block(self) -> bool:
        if self.name in (MAKE, "advance"):
            return not self.is_method
        return any(name in self.given for name in BLOCK_ONLY)


def form_of(module: Module, node: ast.AST | None) -> BlockCall | None:
    if not isinstance(node, ast.Call):
        return None
    name = module.builtin(node)
    arguments = node.args
    if not name and isinstance(node.func, ast.Attribute) and node.func.attr != MAKE:
        if ast.unparse(node.func.value).partition(".")[0] in module.imports:
            return None
        name = node.func.attr
        arguments = [node.func.value, *arguments]
    if name not in PARAMETERS:
        return None
    given = dict(zip(PARAMETERS[name], arguments, strict=False))
    given |= {str(keyword.arg): keyword.value for keyword in node.keywords}
    return BlockCall(name, node, given, is_method=not module.builtin(node))


def can_be_copied(module: Module, node: ast.AST) -> bool:
    """Whether its text may be written twice or not at all, and needs no edit of its own."""
    forms = filter(None, (form_of(module, call) for call in calls_in(node)))
    return is_pure(module, node, "load") and not any(f.needs_block or f.is_method for f in forms)


def is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def origins(program: Program, routine: Routine, node: ast.expr) -> list[ast.expr | None]:
    """The expressions that a name may stand for, through callers too. None is unknown."""
    found: list[ast.expr | None] = []
    pending: list[tuple[Routine, ast.expr | None]] = [(routine, node)]
    for own, each in pending:
        more: list[tuple[Routine, ast.expr | None]] = []
        match each:
            case ast.Name() if definitions := own.reaching(each):
                ordered = sorted(definitions, key=lambda each: start_of(each.node))
                more = [source for d in ordered for source in program.sources(d)]
            case ast.Name(name):
                binding = flow_of(own.module, own.module.tree).only(name)
                more = [(own, binding.value if binding else None)]
            case ast.IfExp(_, body, orelse):
                more = [(own, body), (own, orelse)]
            case ast.Call(_, [inner]) if own.module.builtin(each) == "constexpr":
                more = [(own, inner)]
            case _:
                found.append(each)
        pending += [source for source in more if source not in pending]
    return found


def _lengths(program: Program, routine: Routine, node: ast.expr) -> set[int]:
    found = origins(program, routine, node)
    return {len(each.elts) for each in found if isinstance(each, ast.Tuple | ast.List)}


def _is_tuple(program: Program, routine: Routine, node: ast.expr) -> bool | None:
    """With one axis, Triton takes a scalar as well as a tuple. None if nothing shows which."""
    module = routine.module
    found = origins(program, routine, node)
    if _lengths(program, routine, node):
        if not all(isinstance(each, ast.Tuple | ast.List | None) for each in found):
            raise Unreadable(f"`{ast.unparse(node)}` is a tuple only at times")
        return True
    for each in filter(None, found):
        is_cast = isinstance(each, ast.Call) and getattr(each.func, "attr", "") == "to"
        if is_cast or module.builtin(each) or isinstance(each, _SCALAR | ast.BinOp):
            return False
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Slice)
    if not isinstance(node, ast.Name):
        return None
    if any(isinstance(each.statement, ast.For) for each in routine.reaching(node)):
        return False
    for use in (n for n in routine.nodes if isinstance(n, ast.Name) and n.id == node.id):
        parent = module.parents[use]
        is_operand = isinstance(parent, ast.BinOp | ast.AugAssign | ast.Tuple | ast.Subscript)
        if is_operand or module.builtin(parent) in ("arange", "cdiv", "range"):
            return isinstance(parent, ast.Subscript) and parent.value is use
    for site in (site for site in module.sites if site.kernel == routine.function.name):
        if given := module.arguments(site).get(node.id):
            given = flow_of(module, site.scope).resolve(given)
            is_whole = ast.unparse(given).endswith((".shape", ".stride()", ".size()"))
            return is_whole or isinstance(given, ast.Tuple)
    return None


def items(program: Program, routine: Routine, node: ast.expr, rank: int) -> list[ast.expr]:
    """One expression for each axis. For a name that holds a tuple, these are new subscripts."""
    if isinstance(node, ast.Tuple | ast.List):
        if len(node.elts) != rank or has_starred(node.elts):
            raise Unreadable(f"`{ast.unparse(node)}` does not list {rank} axes")
        return node.elts
    if isinstance(node, ast.IfExp):
        arms = (items(program, routine, arm, rank) for arm in (node.body, node.orelse))
        return [ast.IfExp(node.test, *pair) for pair in zip(*arms, strict=True)]
    if (is_tuple := rank > 1 or _is_tuple(program, routine, node)) is None:
        raise Unreadable(f"it is not clear whether `{ast.unparse(node)}` is a tuple")
    if not is_tuple:
        return [node]
    return [ast.Subscript(node, ast.Constant(axis), ast.Load()) for axis in range(rank)]


def rank_of(program: Program, routine: Routine, form: BlockCall) -> int | None:
    """The number of axes, if the call's own arguments show it."""
    parts = [node for name, node in form.given.items() if name != "base"]
    for node in sorted(parts, key=lambda node: not isinstance(node, ast.Tuple | ast.List)):
        if len(lengths := _lengths(program, routine, node)) == 1:
            return lengths.pop()
    return 1 if any(isinstance(node, _SCALAR) for node in parts) else None


@dataclass(frozen=True)
class ConditionalAxes:
    """A `boundary_check` whose axes depend on a test."""

    test: ast.expr
    body: Checked
    orelse: Checked


Checked = tuple[int, ...] | ConditionalAxes


def _literal_axes(node: ast.expr | None) -> tuple[int, ...] | None:
    if is_none(node):
        return ()
    parts = node.elts if isinstance(node, ast.Tuple | ast.List) else [node]
    axes = [part.value for part in parts if isinstance(part, ast.Constant)]
    numbers = [axis for axis in axes if isinstance(axis, int)]
    return tuple(sorted(numbers)) if len(numbers) == len(parts) else None


def checked(program: Program, routine: Routine, node: ast.expr | None) -> Checked:
    """The axes that a `boundary_check` names."""
    if node is None:
        return ()
    if isinstance(node, ast.IfExp):
        arms = (checked(program, routine, arm) for arm in (node.body, node.orelse))
        return ConditionalAxes(node.test, *arms)
    values: dict[str, tuple[ast.expr, tuple[int, ...]]] = {}
    for each in origins(program, routine, node):
        if each is None or (axes := _literal_axes(each)) is None:
            raise Unreadable(f"the axes in `boundary_check={ast.unparse(node)}` are not known")
        values[ast.unparse(each)] = each, axes
    *others, (_, last) = sorted(values.values(), key=lambda pair: not is_none(pair[0]))
    found: Checked = last
    are_tuples = all(isinstance(n, ast.Tuple | ast.List) or is_none(n) for n, _ in values.values())
    for value, axes in reversed(others) if any(a != last for _, a in others) else ():
        if not is_none(value) and not are_tuples:
            raise Unreadable(f"`{ast.unparse(node)}` is a tuple only at times")
        test = ast.Compare(node, [ast.Is() if is_none(value) else ast.Eq()], [value])
        found = ConditionalAxes(test, axes, found)
    return found


def alternatives(found: Checked) -> list[tuple[int, ...]]:
    if isinstance(found, ConditionalAxes):
        return alternatives(found.body) + alternatives(found.orelse)
    return [found]
