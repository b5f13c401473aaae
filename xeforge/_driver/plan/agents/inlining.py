"""Drafts one launcher for a chain, with a copy of the producer's kernel, for the rules to fuse.

Further drafts make the producer store the dtype or the layout that the rest of the chain wants.
"""

from __future__ import annotations

import ast
import builtins
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from xeforge._analysis import tuned_objects
from xeforge._analysis.index import (
    Module,
    bound,
    bound_by,
    defaults,
    index,
    loaded,
    loaded_by,
    parameters,
)
from xeforge._analysis.syntax import body_of
from xeforge._driver.plan.agents.chains import HOLE, OperationChain
from xeforge._edit.definitions import definition, importing, needed
from xeforge._edit.editor import Editor

_LEAVES = (ast.Return, ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal)


def _can_inline(module: Module, name: str) -> bool:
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
    """Turns a final `y = x` and `return y`, which fusion leaves behind, into `return x`."""
    return re.sub(r"\n    (\w+) = (\w+)\n    return \1\Z", r"\n    return \2", text)


def with_definitions(text: str, after: str, added: Sequence[str]) -> str:
    """Adds statements below the function `after` and its dependencies, and imports at the top."""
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
    *body, last = body_of(function)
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
    """A draft of the launcher, as its parts in the order in which they run."""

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


def _dependencies(home: Module, other: Module, function: str) -> list[str] | None:
    """The statements that another file's launcher needs. None if names would clash."""
    found = []
    taken = bound_by(home.tree.body)
    statements = [s for s in needed(other, [function]) if function not in bound(s)]
    wanted = loaded_by([other.functions[function], *statements]) - vars(builtins).keys()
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
    if kernel is None or kernel not in home.tree.body or not _can_inline(home, first):
        return None
    definitions, copied = _copies(home, kernel, f"{name}_kernel")
    if "torch." in chain.tail and "torch" not in home.imports:
        definitions.append("import torch")
    producer, produced = _body(home, first, chain.given, copied)
    if not second:
        return Inlined(name, chain, definitions, producer, produced, chain.tail)
    if not _can_inline(other, second):
        return None
    dependencies = [] if other is home else _dependencies(home, other, second)
    taken = {*_locals(home.functions[first]), *chain.parameters}
    function = other.functions[second]
    if dependencies is None or taken & loaded(function):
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
    return Inlined(name, chain, [*dependencies, *definitions], *parts)


_METHODS = {"half": "torch.float16", "bfloat16": "torch.bfloat16", "float": "torch.float32"}
_CAST = re.compile(rf"{HOLE}\.(?:(half|bfloat16|float)\(\)|to\((?:dtype=)?(torch\.b?float\d+)\))")
_TRANSPOSED = re.compile(
    rf"{HOLE}\.(t\(\)|m?T|transpose\((0, 1|1, 0|-1, -2|-2, -1)\)|permute\(1, 0\))\.contiguous\(\)"
)
_VIEW = re.compile(r"(\w+)(\.(?:view|reshape)\(.*\))")


def _allocation(draft: Inlined) -> tuple[int, str, ast.Call] | None:
    """The statement that makes the producer's result: its position, its name and its call."""
    name = view[1] if (view := _VIEW.fullmatch(draft.produced)) else draft.produced
    for number, line in enumerate(draft.producer):
        match ast.parse(line).body:
            case [ast.Assign([ast.Name(made)], ast.Call(ast.Attribute(_, how)) as call)]:
                if made == name and how in ("empty", "empty_like", "new_empty"):
                    return number, name, call
    return None


def _allocating(draft: Inlined, number: int, line: str) -> Inlined:
    return replace(draft, producer=[*draft.producer[:number], line, *draft.producer[number + 1 :]])


def _casts(draft: Inlined) -> Iterator[tuple[str, Inlined]]:
    if not (cast := _CAST.search(draft.tail)):
        return
    dtype = cast[2] or _METHODS[cast[1]]
    uncast = replace(draft, tail=_CAST.sub(HOLE, draft.tail))
    # A narrowing is never dropped, since its rounding may be meant.
    if dtype == "torch.float32" and draft.consumer:
        yield "drops the cast", uncast
    if found := _allocation(draft):
        number, name, call = found
        call.keywords = [each for each in call.keywords if each.arg != "dtype"]
        call.keywords.append(ast.keyword("dtype", ast.Name(dtype)))
        line = f"{name} = {ast.unparse(call)}"
        yield "stores the wanted dtype", _allocating(uncast, number, line)


def _layouts(draft: Inlined) -> Iterator[tuple[str, Inlined]]:
    if draft.consumer and draft.tail.endswith(".contiguous()"):
        yield "reads through strides", replace(draft, tail=draft.tail.removesuffix(".contiguous()"))
    if _TRANSPOSED.search(draft.tail) and (found := _allocation(draft)):
        number, name, call = found
        sizes = getattr(call.args[0], "elts", call.args) if call.args else []
        if len(sizes) == 2:
            sizes.reverse()
            line = f"{name} = {ast.unparse(call)}.t()"
            yield "stores the wanted layout", _allocating(draft, number, line)


def _unviewed(draft: Inlined) -> Inlined:
    """A consumer that maps elements can take the producer's tensor before it is reshaped."""
    view = _VIEW.fullmatch(draft.produced)
    if not view or draft.tail != HOLE or not draft.returned.isidentifier():
        return draft
    return replace(draft, produced=view[1], returned=draft.returned + view[2])


def drafts(draft: Inlined) -> list[tuple[str, Inlined]]:
    """Unverified variants of a draft, each with the name of the change that it makes, if any."""
    if draft.tail == HOLE:
        copy = f"{draft.received} = {draft.received}.contiguous()"
        draft = replace(draft, consumer=[line for line in draft.consumer if line != copy])
    plain = [draft] if _unviewed(draft) == draft else [_unviewed(draft), draft]
    return [*_casts(draft), *_layouts(draft), *(("", each) for each in plain)]
