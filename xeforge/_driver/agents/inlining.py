"""Writes a chain as one launcher with a kernel of its own, so that rules can see all of it."""

from __future__ import annotations

import ast
import builtins
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from xeforge._analysis import tuned_objects
from xeforge._analysis.index import Module, bound, bound_by, defaults, index, loaded, parameters
from xeforge._driver.agents.chains import HOLE, OperationChain
from xeforge._edit.definitions import definition, importing, needed
from xeforge._edit.editor import Editor

_LEAVES = (ast.Return, ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal)


def can_inline(module: Module, name: str) -> bool:
    function = module.functions.get(name)
    if function is None or function not in module.tree.body or function.decorator_list:
        return False
    *body, last = function.body
    own = (n for s in body if not isinstance(s, ast.FunctionDef) for n in ast.walk(s))
    args = function.args
    return (
        isinstance(last, ast.Return)
        and last.value is not None
        and not any(isinstance(node, _LEAVES) for node in own)
        and not (args.vararg or args.kwarg or args.posonlyargs)
        and not any(map(loaded, defaults(function).values()))
    )


def tidied(text: str) -> str:
    """A fusion leaves the consumer's result as another name for the producer's."""
    return re.sub(r"\n    (\w+) = (\w+)\n    return \1\Z", r"\n    return \2", text)


def with_definitions(text: str, after: str, added: Sequence[str]) -> str:
    """They follow the function `after` and all that it needs. Imports go with the others."""
    editor = Editor(module := index(text))
    known = {ast.unparse(statement) for statement in module.tree.body}
    imports = [each for each in added if each.startswith(("import ", "from "))]
    for statement in (each for each in imports if each not in known):
        editor.add_import(statement)
    rest = "\n\n\n".join(each for each in added if each not in imports)
    editor.insert_below(needed(module, [after])[-1], f"\n\n{rest}")
    return editor.result()


def _body(
    module: Module, name: str, passed: Collection[str], names: Mapping[str, str]
) -> tuple[list[str], str]:
    """A function's statements and what it returns, with names changed."""
    function = module.functions[name]
    editor = Editor(module)
    changes: dict[ast.AST, str] = {
        node: names[old]
        for node in ast.walk(function)
        if isinstance(node, ast.Name | ast.arg)
        if (old := node.id if isinstance(node, ast.Name) else node.arg) in names
    }
    *body, last = function.body[ast.get_docstring(function) is not None :]
    assert isinstance(last, ast.Return) and last.value is not None
    unpassed = ((name, value) for name, value in defaults(function).items() if name not in passed)
    lines = [f"{names.get(name, name)} = {ast.unparse(value)}" for name, value in unpassed]
    lines += [
        definition(module, each).replace(f"def {each.name}", f"def {names[each.name]}", 1)
        if isinstance(each, ast.FunctionDef) and each.name in names and not loaded(each) & {*names}
        else editor.excerpt(each, changes)
        for each in body
    ]
    return lines, ast.unparse(ast.parse(f"({editor.excerpt(last.value, changes)})"))


@dataclass(frozen=True)
class Inlined:
    """The parts of the one launcher, in the order in which they run."""

    name: str
    chain: OperationChain
    definitions: Sequence[str]
    producer: Sequence[str]
    produced: str
    tail: str
    received: str = ""
    """The name under which the consumer's statements know the tail's value."""
    consumer: Sequence[str] = ()
    returned: str = ""

    def _lines(self) -> Iterator[str]:
        yield f'"""`{self.chain}` as one operation."""'
        yield from self.producer
        value = ast.unparse(ast.parse(self.tail.replace(HOLE, f"({self.produced})")))
        if self.received not in ("", value):
            yield f"{self.received} = {value}"
        yield from self.consumer
        yield f"return {self.returned or value}"

    def added(self) -> list[str]:
        body = textwrap.indent("\n".join(self._lines()), "    ")
        return [*self.definitions, f"def {self.name}({', '.join(self.chain.parameters)}):\n{body}"]


def _brought(home: Module, other: Module, function: str) -> list[str] | None:
    """What another file's launcher needs, as new statements. None if names would clash."""
    found = []
    taken = bound_by(home.tree.body)
    statements = [s for s in needed(other, [function]) if function not in bound(s)]
    wanted = (
        loaded(other.functions[function]).union(*map(loaded, statements)) - vars(builtins).keys()
    )
    for statement in statements:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            if bound(statement) & taken or not isinstance(statement, ast.FunctionDef | ast.Assign):
                return None
            found.append(definition(other, statement))
            continue
        for name in sorted(bound(statement) & wanted):
            if (meaning := other.imports[name]) != home.imports.get(name):
                if name in taken or meaning.startswith("."):
                    return None
                found.append(importing(name, meaning))
    return found


def _locals(function: ast.FunctionDef) -> set[str]:
    return {each.arg for each in parameters(function)} | bound_by(function.body)


def _copies(home: Module, kernel: ast.FunctionDef, name: str) -> tuple[list[str], dict[str, str]]:
    """The kernel under a new name, with any tuned object of its own, and all the new names."""
    made = tuned_objects.made_from(home, kernel.name)
    editor = Editor(home)
    names = {kernel.name: name}
    for old in sorted(bound_by(made)):
        stem = kernel.name if kernel.name in old else kernel.name.lstrip("_")
        names[old] = old.replace(stem, name) if stem in old else f"{name}_{old}"
    changes: dict[ast.AST, str] = {
        node: names[node.id]
        for node in home.parents
        if isinstance(node, ast.Name) and node.id in names
    }
    return [definition(home, kernel, name), *(editor.excerpt(s, changes) for s in made)], names


def inline(chain: OperationChain, name: str, home: Module, other: Module) -> Inlined | None:
    """`home` has the producer, and `other` the consumer, if there is one."""
    first = chain.producer[1]
    second = chain.consumer[1] if chain.consumer else ""
    kernels = [site.kernel for site in home.sites if site.function == first]
    kernel = home.kernels.get(kernels[-1]) if kernels else None
    if kernel not in home.tree.body or not can_inline(home, first):
        return None
    assert kernel is not None
    definitions, copied = _copies(home, kernel, f"{name}_kernel")
    definitions += ["import torch"] * ("torch." in chain.tail and "torch" not in home.imports)
    producer, produced = _body(home, first, chain.given, copied)
    if not second:
        return Inlined(name, chain, definitions, producer, produced, chain.tail)
    if not can_inline(other, second):
        return None
    brought = [] if other is home else _brought(home, other, second)
    taken = {*_locals(home.functions[first]), *chain.parameters}
    function = other.functions[second]
    if brought is None or taken & loaded(function):
        return None
    names = dict(chain.passed)
    taken = taken | loaded(home.functions[first])
    made = ast.parse(produced, mode="eval").body
    while isinstance(made, ast.Call | ast.Attribute):
        made = made.func if isinstance(made, ast.Call) else made.value
    if isinstance(made, ast.Name) and made.id in _locals(home.functions[first]):
        names[chain.receives] = made.id
    for old in sorted(_locals(function) & taken - names.keys()):
        names[old] = f"{second.strip('_')}_{old}"
    consumer, returned = _body(other, second, {chain.receives, *dict(chain.passed)}, names)
    received = names.get(chain.receives, chain.receives)
    parts = (producer, produced, chain.tail, received, consumer, returned)
    return Inlined(name, chain, [*brought, *definitions], *parts)
