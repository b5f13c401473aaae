"""Turns an edit to a kernel into templates: local rewrites with holes for their operands."""

from __future__ import annotations

import ast
import builtins
import difflib
import itertools
import string
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial

from xeforge._analysis.flow import Value
from xeforge._analysis.index import Module, loaded, own_nodes
from xeforge._analysis.language import Effect, effect
from xeforge._passes.matching import HOLE, written
from xeforge._passes.pattern import Form
from xeforge._passes.rule import Subject

_SHORT = {"triton.language": "tl", "triton": "triton", "torch": "torch"}
_MATCHABLE = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare)
_LONGEST = 400
_MOST_NODES = 2000
_DEEPEST = 4


class _NotLocal(Exception):
    """The edit cannot be stated as a template."""


def _head(statement: ast.stmt) -> ast.expr | None:
    """A statement's own expression, apart from those in its body."""
    found = (getattr(statement, name, None) for name in ("iter", "test", "value"))
    return next(filter(None, found), None)


def _copy(node: ast.AST, change: Callable[[ast.AST], ast.AST | None]) -> ast.AST:
    """A copy of a tree, with each node replaced by what `change` gives for it, if anything."""
    if (changed := change(node)) is not None:
        return changed

    def part(value: object) -> object:
        if isinstance(value, list):
            return list(map(part, value))
        return _copy(value, change) if isinstance(value, ast.AST) else value

    return type(node)(**{name: part(value) for name, value in ast.iter_fields(node)})


def _library_name(module: Module, node: ast.AST) -> ast.AST | None:
    """A name from torch or Triton as a pattern spells it, however the file imports it."""
    root = ast.unparse(node).partition(".")[0] if isinstance(node, ast.Name | ast.Attribute) else ""
    if root not in module.imports:
        return None
    dotted = module.dotted(node)
    for full, short in _SHORT.items():
        if dotted.startswith(f"{full}."):
            return ast.parse(short + dotted[len(full) :], mode="eval").body
    raise _NotLocal


@dataclass
class _Side:
    """The function before or after the edit, whose local names can be expanded in place."""

    subject: Subject
    inlined: set[Value] = field(default_factory=set)
    origins: dict[ast.AST, ast.AST] = field(default_factory=dict)
    """For each expression of an expansion, the one in the source."""

    def statements(self) -> list[tuple[ast.stmt, tuple[object, ...]]]:
        found = (n for n in own_nodes(self.subject.function) if isinstance(n, ast.stmt))
        depth = self.subject.flow.around
        return [(s, (len(list(depth(s))), ast.unparse(s).partition(":\n")[0])) for s in found]

    def results(self, hunk: list[ast.stmt], changed: set[ast.stmt]) -> dict[str, ast.expr | None]:
        """What the statements give to unchanged code. Their other values are to be inlined."""
        flow = self.subject.flow
        found = dict[str, ast.expr | None]()
        unnamed = itertools.count()
        for statement in hunk:
            if not isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
                found[str(next(unnamed))] = _head(statement)
                continue
            for value in flow.made[statement]:
                uses = flow.readers(value)
                stays = (flow.of[n] is value and flow.statement(n) in changed for n in uses)
                if not all(stays):
                    found[value.name] = value.expression
                elif value.expression:
                    self.inlined.add(value)
        return found

    def is_local(self, node: ast.AST) -> bool:
        value = self.subject.flow.of.get(self.origins.get(node, node))
        return bool(value and (value.statement or value.name in self.subject.parameters))

    def locals_in(self, node: ast.AST) -> dict[str, Value]:
        of = self.subject.flow.of
        found = (of[self.origins[n]] for n in ast.walk(node) if self.is_local(n))
        return {value.name: value for value in found}

    def expand(self, node: ast.AST) -> ast.AST:
        if len(self.origins) > _MOST_NODES:
            raise _NotLocal
        value = self.subject.flow.of.get(node)
        if value in self.inlined and value and value.expression:
            return self.expand(value.expression)
        named = None if self.is_local(node) else _library_name(self.subject.module, node)
        made = named or _copy(node, lambda part: None if part is node else self.expand(part))
        self.origins[made] = node
        return made

    def _is_load(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Call) and Effect.READS in effect(self.subject.name_of(node))

    def inline(self, tree: ast.AST, names: Collection[str]) -> bool:
        """Marks these names for expansion. Returns whether any was new, and reads no memory."""
        found = (value for name, value in self.locals_in(tree).items() if name in names)
        pure = {v for v in found if v.expression and not self._is_load(v.expression)}
        added = pure - self.inlined
        self.inlined |= added
        return bool(added)

    def open_up(self, tree: ast.AST, missing: set[str]) -> bool:
        """Inlines the names in the tree that are computed from a missing one."""
        behind = partial(self.subject.flow.upstream, through_loads=False)
        names = [
            name
            for name, value in self.locals_in(tree).items()
            if value.expression
            and missing & {getattr(n, "id", "") for n in behind(value.expression)}
        ]
        return self.inline(tree, names)


def _differences(old: ast.AST, new: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """The smallest parts that hold all that differs, and then each pair around them."""
    ours, theirs = (list(ast.iter_child_nodes(node)) for node in (old, new))
    if type(old) is type(new) and len(ours) == len(theirs):
        pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if _key(a) != _key(b)]
        named = (getattr(old, n, None) == getattr(new, n, None) for n in ("attr", "arg"))
        if len(pairs) == 1 and all(named):
            yield from _differences(*pairs[0])
    if isinstance(old, _MATCHABLE) and isinstance(new, ast.expr):
        yield old, new


def _key(node: ast.AST) -> str:
    return ast.dump(node).replace("Store()", "Load()")


def _conditions(side: _Side, holes: dict[str, ast.AST]) -> Iterator[str]:
    """A hole stands only for the kind of value that the edit was verified with."""
    types = side.subject.types
    for name, node in ((name, side.origins[node]) for name, node in holes.items()):
        if types.is_float(node):
            yield f"is_float(${name})"
        elif (element := types.element(node)) and not element.startswith("*"):
            yield f'has_type(${name}, "{element}")'
        is_constant = isinstance(node, ast.Name) and all(each.constant for each in types.of(node))
        if is_constant and not types.is_float(node):
            yield f"is_constant(${name})"


def _form(ours: _Side, old: ast.AST, theirs: _Side, new: ast.AST) -> Form | set[str]:
    """The template from `old` to `new`, or else the names that only the new code reads."""
    # If the new code is a part of the old, that part's own shape may be why the rest could go.
    shared = {_key(node) for node in ast.walk(new) if node is not new}
    called = {node.func for node in ast.walk(old) if isinstance(node, ast.Call)}
    names = dict[str, str]()
    holes = dict[str, ast.AST]()

    def to_hole(node: ast.AST) -> ast.AST | None:
        is_part = isinstance(node, ast.expr) and node is not old and node not in called
        is_shared = _key(node) in shared and not isinstance(node, ast.Tuple | ast.Slice)
        if not is_part or not (ours.is_local(node) or (is_shared and ours.locals_in(node))):
            return None
        if len(names) == len(string.ascii_lowercase):
            raise _NotLocal
        name = names.setdefault(_key(node), string.ascii_lowercase[len(names)])
        holes.setdefault(name, node)
        return ast.Name(HOLE + name)

    match = _copy(old, to_hole)
    filled = _copy(new, lambda n: ast.Name(HOLE + names[_key(n)]) if _key(n) in names else None)
    left = {node.id for node in ast.walk(filled) if isinstance(node, ast.Name)}
    if (missing := left & theirs.locals_in(new).keys()) or not holes:
        return missing
    if len(written(match)) + len(written(filled)) > _LONGEST:
        raise _NotLocal
    return Form(match=written(match), when=tuple(_conditions(ours, holes)), replace=written(filled))


def _generalised(ours: _Side, old: ast.expr, theirs: _Side, new: ast.expr) -> Form | None:
    for _ in range(_DEEPEST):
        trees = ours.expand(old), theirs.expand(new)
        if _key(trees[0]) == _key(trees[1]):
            return None
        for was, now in _differences(*trees):
            if isinstance(found := _form(ours, was, theirs, now), Form):
                return found
            # What the new code reads may lie behind a name in the old, or the other way around.
            if ours.open_up(was, found) or theirs.inline(now, found):
                break
        else:
            return None
    return None


def _pairs(ours: _Side, theirs: _Side) -> Iterator[tuple[ast.expr, _Side, ast.expr]]:
    """Each old expression, with the new one in its place and the version that this is from."""
    lists = [side.statements() for side in (ours, theirs)]
    before, after = ([key for _, key in each] for each in lists)
    codes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    hunks = [
        ([s for s, _ in lists[0][i:j]], [s for s, _ in lists[1][k:m]])
        for kind, i, j, k, m in codes
        if kind != "equal"
    ]
    gone, come = ({s for hunk in hunks for s in hunk[side]} for side in (0, 1))
    results = [(ours.results(old, gone), theirs.results(new, come)) for old, new in hunks]
    for was, now in results:
        for name, old in was.items():
            if old and (new := now.get(name)):
                yield old, theirs, new
            elif old and name in loaded(old) and name not in now:
                # An assignment that is simply gone leaves its name as it was before.
                yield old, ours, next(n for n in ours.subject.flow.names(old) if n.id == name)


def _definitions(module: Module, forms: list[Form]) -> str:
    """The helpers that the replacements call."""
    written = (ast.parse(form.replace.replace("$", HOLE)) for form in forms)
    names = [name for tree in written for name in sorted(loaded(tree))]
    found = list[str]()
    for name in names:
        if name in module.kernels:
            helper = _copy(module.kernels[name], lambda node: _library_name(module, node))
            found.insert(0, ast.unparse(ast.fix_missing_locations(helper)))
            names += sorted(loaded(helper) - set(names))
        elif not (name.startswith(HOLE) or name in _SHORT.values() or hasattr(builtins, name)):
            raise _NotLocal
    return "\n\n\n".join(dict.fromkeys(found))


def generalise(old: Subject, new: Subject) -> tuple[list[Form], str]:
    """The forms of an edit to one function, and their definitions. They are yet to be verified."""
    ours = _Side(old)
    try:
        pairs = list(_pairs(ours, _Side(new)))
        forms = [form for pair in pairs if (form := _generalised(ours, *pair))]
        return list(dict.fromkeys(forms)), _definitions(new.module, forms)
    except (_NotLocal, RecursionError):
        return [], ""
