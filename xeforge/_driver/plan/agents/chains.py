"""Finds chains of operations in a caller, and redirects the caller to a fused replacement.

A chain is a launcher whose result goes straight to torch operations, to another launcher, or both.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xeforge._analysis.flow import Flow, flow_of
from xeforge._analysis.index import Module, bound, loaded, own_nodes, parameters
from xeforge._driver.project.inventory import Node
from xeforge._edit.editor import Editor
from xeforge._edit.names import claim

HOLE = "__result__"
Launchers = Callable[[str], tuple[Node, ast.FunctionDef] | None]
"""From a name as the caller writes it, to the recorded launcher that it means."""
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension, ast.NamedExpr, ast.Await)


@dataclass(frozen=True)
class OperationChain:
    """What a chain computes. Callers that compute the same thing share one."""

    producer: Node
    given: tuple[str, ...]
    """The producer's parameters that the caller passes."""
    tail: str = HOLE
    """The torch operations that follow, with `HOLE` for the producer's result."""
    operands: tuple[str, ...] = ()
    consumer: Node | None = None
    receives: str = ""
    passed: tuple[tuple[str, str], ...] = ()
    """The consumer's other parameters that are passed, each with its name in the chain."""

    @property
    def parameters(self) -> list[str]:
        return [*self.given, *self.operands, *(name for _, name in self.passed)]

    def expression(self) -> str:
        call = f"{self.producer[1]}({', '.join(f'{name}={name}' for name in self.given)})"
        text = self.tail.replace(HOLE, call)
        rest = "".join(f", {theirs}={ours}" for theirs, ours in self.passed)
        return f"{self.consumer[1]}({self.receives}={text}{rest})" if self.consumer else text

    def __str__(self) -> str:
        text = self.tail.replace(HOLE, f"{self.producer[1]}(...)")
        return f"{self.consumer[1]}({text})" if self.consumer else text


@dataclass(frozen=True)
class ChainSite:
    """One place where a chain is written."""

    chain: OperationChain
    path: str
    callee: ast.expr
    whole: ast.expr
    arguments: Sequence[ast.expr]
    absorbed: Sequence[ast.stmt]
    """The assignments that only carry the value on."""

    @property
    def nodes(self) -> set[ast.AST]:
        nodes = (node for part in (self.whole, *self.absorbed) for node in ast.walk(part))
        return {node for node in nodes if isinstance(node, ast.expr)}


def _is_plain(node: ast.AST) -> bool:
    """Whether it reads no tensor's values, so that it may be evaluated before the producer runs."""
    match node:
        case ast.Attribute(owner):
            return _is_plain(owner)
        case ast.Subscript(owner, position):
            return _is_plain(owner) and not loaded(position)
        case ast.Call(ast.Attribute(owner, "size" | "stride" | "numel"), given, []):
            return all(map(_is_plain, [owner, *given]))
        case ast.Tuple(items):
            return all(map(_is_plain, items))
    is_constant = not loaded(node) and not any(isinstance(n, ast.Call) for n in ast.walk(node))
    return isinstance(node, ast.Name) or is_constant


def _bound(call: ast.Call, function: ast.FunctionDef) -> Mapping[str, ast.expr] | None:
    """The arguments by parameter, if it is safe to evaluate them in the parameters' order."""
    names = [each.arg for each in parameters(function)]
    found = dict(zip(names, call.args, strict=False))
    found |= {keyword.arg or "": keyword.value for keyword in call.keywords}
    is_whole = len(found) == len(call.args) + len(call.keywords) and found.keys() <= set(names)
    if not is_whole or any(isinstance(each, ast.Starred) for each in call.args):
        return None
    ordered = {name: found[name] for name in names if name in found}
    return ordered if list(found) == list(ordered) or all(map(_is_plain, found.values())) else None


@dataclass
class _Follower:
    """Follows a producer's result through its caller, one torch operation at a time."""

    module: Module
    flow: Flow
    launchers: Launchers
    taken: set[str]
    at: ast.expr
    tail: str = HOLE
    operands: dict[str, ast.expr] = field(default_factory=dict)
    absorbed: list[ast.stmt] = field(default_factory=list)

    def next_use(self) -> tuple[ast.expr, list[ast.stmt]]:
        """The value's next use, past an assignment that only the next statement reads."""
        statement = self.module.parents[self.at]
        match statement:
            case ast.Assign([ast.Name()]) if statement in self.flow.made:
                readers = self.flow.readers(self.flow.made[statement][0])
                block = self.module.block_of(statement)
                after = block[block.index(statement) + 1 :][:1]
                if len(readers) == 1 and after == [self.module.statement(readers[0])]:
                    around = set(self.flow.around(readers[0]))
                    computed = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript)
                    others = (n for n in ast.walk(after[0]) if isinstance(n, computed))
                    is_simple = isinstance(after[0], ast.Assign | ast.Return | ast.Expr)
                    is_sure = not any(isinstance(n, _CONDITIONAL) for n in ast.walk(after[0]))
                    if is_simple and is_sure and all(n in around or _is_plain(n) for n in others):
                        return readers[0], [statement]
        return self.at, []

    def _spelled(self, node: ast.expr) -> str:
        if (dotted := self.module.dotted(node)).startswith("torch."):
            return dotted
        if not loaded(node):
            return ast.unparse(node)
        self.operands[name := claim("operand", self.taken, numbered=True)] = node
        return name

    def step(self) -> bool:
        """Takes in one more of torch's operations, if one follows."""
        value, absorbed = self.next_use()
        up: ast.AST = self.module.parents[value]
        call = self.module.parents.get(up)
        if isinstance(up, ast.Attribute) and isinstance(call, ast.Call) and call.func is up:
            up = call
            others = [*call.args, *(each.value for each in call.keywords)]
        elif isinstance(up, ast.Call) and self.module.dotted(up.func).startswith("torch."):
            others = [up.func, *up.args, *(each.value for each in up.keywords)]
        elif isinstance(up, ast.BinOp):
            others = [up.left, up.right]
        elif isinstance(up, ast.Attribute) and up.attr in ("T", "mT"):
            others = []
        else:
            return False
        others = [each for each in others if each is not value]
        if not all(map(_is_plain, others)):
            return False
        editor = Editor(self.module)
        parts: dict[ast.AST, str] = {each: self._spelled(each) for each in others}
        text = editor.excerpt(up, parts | {value: f"({self.tail})"})
        self.tail = ast.unparse(ast.parse(f"({text})"))
        self.at = up
        self.absorbed += absorbed
        return True


def _names(function: ast.FunctionDef) -> set[str]:
    return {getattr(n, "id", None) or getattr(n, "arg", None) or "" for n in ast.walk(function)}


def _site(path: str, follower: _Follower, call: ast.Call, producer: Node) -> ChainSite | None:
    found = follower.launchers(ast.unparse(call.func))
    if not found or (given := _bound(call, found[1])) is None:
        return None
    while follower.step():
        continue
    value, absorbed = follower.next_use()
    outer = follower.module.parents[value]
    outer = follower.module.parents[outer] if isinstance(outer, ast.keyword) else outer
    own = (producer, tuple(given), follower.tail, tuple(follower.operands))
    arguments = [*given.values(), *follower.operands.values()]
    if isinstance(outer, ast.Call) and (second := follower.launchers(ast.unparse(outer.func))):
        theirs = _bound(outer, second[1]) or {}
        others = {name: each for name, each in theirs.items() if each is not value}
        if len(others) < len(theirs) and all(map(_is_plain, others.values())):
            passed = tuple((name, claim(name, follower.taken, numbered=True)) for name in others)
            (receives,) = theirs.keys() - others.keys()
            chain = OperationChain(*own, second[0], receives, passed)
            arguments += others.values()
            return ChainSite(chain, path, call.func, outer, arguments, follower.absorbed + absorbed)
    if follower.tail == HOLE:
        return None
    chain = OperationChain(*own)
    return ChainSite(chain, path, call.func, follower.at, arguments, follower.absorbed)


def sites(path: str, module: Module, function: str, launchers: Launchers) -> Iterator[ChainSite]:
    """The chains in a function. They overlap where one's consumer is another's producer."""
    flow = flow_of(module, scope := module.functions[function])
    for call in (node for node in own_nodes(scope) if isinstance(node, ast.Call)):
        if found := launchers(ast.unparse(call.func)):
            follower = _Follower(module, flow, launchers, _names(found[1]), call)
            if site := _site(path, follower, call, found[0]):
                yield site


def _importing(module: Module, name: str) -> ast.ImportFrom | None:
    found = (s for s in module.tree.body if isinstance(s, ast.ImportFrom) and name in bound(s))
    return next(found, None)


def can_redirect(module: Module, site: ChainSite) -> bool:
    """Whether the caller can import the new function in the way that it imports the producer."""
    is_local = site.path == site.chain.producer[0]
    name = getattr(site.callee, "id", "")
    return is_local or not name or _importing(module, name) is not None


def redirected(
    module: Module,
    sites: Sequence[ChainSite],
    names: Mapping[OperationChain, str],
    homes: Mapping[OperationChain, str],
) -> str:
    """The caller's new text. `homes` has the modules of functions that need a new import."""
    editor = Editor(module)
    imports = dict[ast.ImportFrom, list[str]]()
    for site in sites:
        name = spelled = names[site.chain]
        if site.path == site.chain.producer[0]:
            pass
        elif home := homes.get(site.chain):
            editor.add_import(f"from {home} import {name}")
        elif isinstance(site.callee, ast.Attribute):
            spelled = f"{editor.source(site.callee.value)}.{name}"
        elif statement := _importing(module, ast.unparse(site.callee)):
            imports.setdefault(statement, []).append(name)
        arguments = list(map(editor.excerpt, site.arguments))
        editor.replace(site.whole, editor.call(spelled, arguments, site.whole))
        for absorbed in site.absorbed:
            editor.remove_lines(absorbed)
    for statement, added in imports.items():
        last: Any = statement.names[-1]
        has_own_lines = last.lineno > statement.lineno and editor.source(statement).endswith(")")
        joint = f",{editor.newline}{editor.indent(last)}" if has_own_lines else ", "
        end = editor.span(last)[1]
        editor.splice(end, end, "".join(joint + name for name in sorted(set(added))))
    return editor.result()
