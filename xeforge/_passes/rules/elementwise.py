"""Reads a kernel as a function of single elements, if that is all it is."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from xeforge._analysis.addresses import Addresses
from xeforge._analysis.effects import Access, terms
from xeforge._analysis.language import ELEMENTWISE
from xeforge._analysis.polynomials import Polynomial
from xeforge._edit.editor import Editor
from xeforge._passes.rules.coalescing import axis_of
from xeforge._passes.rules.kernel_edits import statements
from xeforge._passes.subject import Subject

_PLAIN = {*ELEMENTWISE, "rand", "randn"}


@dataclass(frozen=True)
class Elementwise:
    subject: Subject
    output: str
    count: str
    tile: str
    """Three of its parameters."""
    result: ast.expr
    body: tuple[ast.stmt, ...]
    """The statements that compute the result."""
    given: dict[ast.AST, str]
    """The parts of those that a caller supplies: `element`, `offsets` or `mask`."""
    parameters: tuple[str, ...]
    """Those of its own that it still needs."""

    @property
    def needs(self) -> list[str]:
        return [role for role in ("element", "offsets", "mask") if role in self.given.values()]

    def as_helper(self, editor: Editor, name: str) -> str:
        subject = self.subject
        jit = editor.require("triton.jit")
        names = {role: self._name(role) for role in self.needs}
        changes = {node: names[role] for node, role in self.given.items()}
        declared = {
            p.arg: editor.excerpt(p)
            for p in ast.walk(subject.function.args)
            if isinstance(p, ast.arg)
        }
        lines = [editor.excerpt(statement, changes) for statement in self.body]
        lines.append(f"return {editor.excerpt(self.result, changes)}")
        head = ", ".join([*names.values(), *(declared[each] for each in self.parameters)])
        return f"@{jit}\ndef {name}({head}):" + "".join(
            f"\n    {n}" for n in "\n".join(lines).split("\n")
        )

    def _name(self, role: str) -> str:
        """The kernel's own name for it, if the helper has no other use for that."""
        assigned = {value.name for s in self.body for value in self.subject.flow.made[s]}
        own = {
            node.id
            for node, its in self.given.items()
            if its == role and isinstance(node, ast.Name)
        }
        return own.pop() if len(own) == 1 and not own & assigned else self.subject.fresh(role)


def _flat_offsets(subject: Subject, store: Access) -> tuple[str, ast.expr, str, str] | None:
    """The pointer, offsets, count and tile of a masked store to `p + id * tile + arange(tile)`."""
    flow = subject.flow
    statement = subject.flow.statement(store.node)
    parts = terms(flow.expand(store.given["pointer"]))
    mask = store.given.get("mask")
    pointers = [part for part in parts if subject.parameter(part)]
    if len(parts) != 2 or len(pointers) != 1 or mask is None:
        return None
    offsets = parts[parts[0] is pointers[0]]
    addresses = Addresses(subject.module, subject.function)
    found = addresses.value(offsets, addresses.before[statement])
    indices = (
        [atom for atom in found.number.atoms if atom.is_index] if found and not found.bounds else []
    )
    if not found or len(indices) != 1 or indices[0].text not in subject.parameters:
        return None
    tile = Polynomial.single(addresses.parameters[indices[0].text])
    start = (found.number - Polynomial.single(indices[0])).over(tile) or Polynomial()
    ids = [
        a
        for a in start.atoms
        if start == Polynomial.single(a) and axis_of(subject, a, statement) == 0
    ]
    match flow.expand(mask):
        case ast.Compare(index, [ast.Lt()], [count]) if ids and flow.same(index, offsets):
            return (
                subject.parameter(pointers[0]),
                offsets,
                subject.parameter(count),
                indices[0].text,
            )
    return None


def _is_plain_call(subject: Subject, call: ast.Call, depth: int = 0) -> bool:
    helper = subject.module.kernels.get(ast.unparse(call.func))
    if helper is None or depth > 8:
        return subject.name_of(call) in _PLAIN
    inner = [node for statement in helper.body for node in ast.walk(statement)]
    calls = (node for node in inner if isinstance(node, ast.Call))
    return not any(isinstance(node, ast.Subscript) for node in inner) and all(
        _is_plain_call(subject, each, depth + 1) for each in calls
    )


def read(subject: Subject, source: str) -> Elementwise | None:
    """`source` is the parameter whose elements it is to be a function of."""
    flow = subject.flow
    body = statements(subject.function)
    writes = [access for access in subject.effects.accesses if access.writes]
    is_straight = all(isinstance(s, ast.Assign | ast.AnnAssign | ast.AugAssign) for s in body[:-1])
    if len(writes) != 1 or writes[0].kind != "store" or flow.parent(writes[0].node) is not body[-1]:
        return None
    if not is_straight or not (flat := _flat_offsets(subject, writes[0])):
        return None
    (output, offsets, count, tile) = flat
    mask = writes[0].given["mask"]
    result = writes[0].given["value"]
    if (cast := subject.called(result, "cast")) and ast.unparse(
        cast["dtype"]
    ) == f"{output}.dtype.element_ty":
        result = cast["input"]

    def role(node: ast.expr) -> str:
        load = subject.called(flow.expand(node), "load")
        parts = terms(flow.expand(load["pointer"])) if load else []
        if len(parts) == 2 and source in map(subject.parameter, parts):
            return "element" * any(flow.same(part, offsets) for part in parts)
        return "offsets" * flow.same(node, offsets) or "mask" * flow.same(node, mask)

    nodes: list[ast.AST] = [result]
    given = dict[ast.AST, str]()
    needed = set[ast.AST]()
    used = set[str]()
    for node in nodes:
        is_read = isinstance(node, ast.expr) and isinstance(
            getattr(node, "ctx", ast.Load()), ast.Load
        )
        if isinstance(node, ast.expr) and is_read and (found := role(node)):
            given[node] = found
        elif value := flow.of.get(node):
            used.add(value.name if value.statement is None else "")
            if value.statement and value.statement not in needed:
                needed.add(value.statement)
                nodes += [each.expression or value.statement for each in flow.made[value.statement]]
        elif isinstance(node, ast.Subscript | ast.stmt) or (
            isinstance(node, ast.Call)
            and subject.name_of(node) != "load"
            and not _is_plain_call(subject, node)
        ):
            return None
        else:
            nodes += ast.iter_child_nodes(node)
    if not count or used & {source, output, tile} or "element" not in given.values():
        return None
    parameters = tuple(name for name in subject.parameters if name in used)
    kept = tuple(statement for statement in body if statement in needed)
    return Elementwise(subject, output, count, tile, result, kept, given, parameters)
