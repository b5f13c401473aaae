"""Skips the conversions to float32 that only `tl.dot` sees, for types that it takes as they are."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial

from xeforge._analysis.flow import Flow
from xeforge._edit.editor import Editor
from xeforge._edit.names import claim, used_in
from xeforge._passes.registry import rule
from xeforge._passes.rules.dots import dots_at, operands
from xeforge._passes.rules.kernel_edits import above_comments
from xeforge._passes.subject import Match, Subject


def _widened(flow: Flow, node: ast.expr) -> ast.expr | None:
    """The value that `node` converts to float32, if that is what it does."""
    if not isinstance(node, ast.Call):
        return None
    given = [*node.args, *(keyword.value for keyword in node.keywords)]
    if flow.module.builtin(node) != "cast":
        if not isinstance(node.func, ast.Attribute) or node.func.attr not in ("to", "cast"):
            return None
        given.insert(0, node.func.value)
    is_float32 = len(given) == 2 and flow.module.dotted(flow.resolve(given[1])).endswith(".float32")
    return given[0] if is_float32 else None


def _untransposed(flow: Flow, node: ast.expr) -> ast.expr:
    match node:
        case ast.Call(_, [inner, *_]) if flow.module.builtin(node) in ("trans", "permute"):
            return _untransposed(flow, inner)
        case ast.Attribute(inner, "T") | ast.Call(ast.Attribute(inner, "trans" | "permute")):
            return _untransposed(flow, inner)
    return node


def _linked(flow: Flow, dot: list[ast.expr]) -> list[list[ast.expr]]:
    """The operands of this dot, and of all that share a variable with it, since those go along."""
    pairs = [operands(flow.module, node) for node in ast.walk(flow.scope)]
    others = [[_untransposed(flow, operand) for operand in pair] for pair in pairs if pair]
    group = [[_untransposed(flow, operand) for operand in dot]]
    for linked in group:
        names = {operand.id for operand in linked if isinstance(operand, ast.Name)}
        group += [
            pair for pair in others if pair not in group and names & {*map(ast.unparse, pair)}
        ]
    return group


def _conversion(flow: Flow, node: ast.expr, group: list[ast.expr]) -> ast.expr | None:
    """The conversion behind an operand, if nothing but the dots of `group` reads its result."""
    if not isinstance(node, ast.Name):
        return node if _widened(flow, node) is not None else None
    binding = flow.reaching(node)
    if binding is None or binding.value is None:
        return None
    readers = [use for use in flow.uses(node.id) if flow.reaching(use) in (binding, None)]
    if any(use is not node and use not in group for use in readers):
        return None
    return _conversion(flow, _untransposed(flow, binding.value), group)


def _remove(editor: Editor, conversion: ast.expr, inner: ast.expr) -> None:
    statement = editor.module.statement(conversion)
    match statement, inner:
        case ast.Assign([ast.Name(name)], value), ast.Name(same) if (
            value is conversion and name == same
        ):
            editor.remove_lines(statement)
        case _:
            editor.splice(*editor.span(conversion), editor.operand(inner))


def _can_choose(flow: Flow, pair: list[ast.expr]) -> bool:
    """Whether lines above the dot can choose its operands' type, and its result keeps its own."""
    module = flow.module
    statement = flow.module.statement(pair[0])
    nodes = list(ast.walk(statement))
    results = (n.value for n in nodes if isinstance(n, ast.keyword) and n.arg == "out_dtype")
    dots = [node for node in nodes if operands(module, node)]
    return (
        isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr | ast.Return)
        and not module.lines[statement.lineno - 1][: statement.col_offset].strip()
        and not any(isinstance(node, ast.IfExp | ast.BoolOp) for node in nodes)
        and not any(dot in ast.walk(operand) for dot in dots for operand in pair)
        and all(module.dotted(each).endswith(".float32") for each in results)
    )


def _choose_type(editor: Editor, flow: Flow, pair: list[ast.expr], taken: set[str]) -> None:
    """Has the kernel widen the operands, as it did, unless they are 16-bit floats of one type."""
    half = claim("half", taken)
    chosen = claim("dot_type", taken)
    wide = editor.tl("float32")
    lines = []
    names = []
    for operand, wish in zip(pair, ("lhs", "rhs"), strict=True):
        source = _widened(flow, operand) or operand
        if isinstance(source, ast.Name):
            names.append(source.id)
        else:
            names.append(claim(wish, taken))
            lines.append(f"{names[-1]} = {editor.excerpt(source)}")
        editor.replace(operand, f"{names[-1]}.to({chosen})")
    first, second = (f"{name}.dtype" for name in names)
    # Intel's Triton 3.3 has no `or` for the results of such tests.
    lines += [
        f"{half} = {first} if {first}.is_fp16() | {first}.is_bf16() else {wide}",
        f"{chosen} = {half} if {second} == {half} else {wide}",
    ]
    above_comments(editor, flow.module.statement(pair[0]), "\n".join(lines))


def _narrow(
    flow: Flow,
    pairs: list[list[ast.expr]],
    conversions: list[ast.expr],
    taken: set[str],
    editor: Editor,
) -> None:
    taken |= used_in(flow.scope)
    for conversion in conversions:
        if inner := _widened(flow, conversion):
            _remove(editor, conversion, inner)
    for pair in pairs:
        _choose_type(editor, flow, pair, taken)


@rule("narrow_dot_operands", whole_file=True)
def narrow_dot_operands(subject: Subject) -> Iterator[Match]:
    done = set[ast.expr]()
    taken = set[str]()
    for flow, dot in (d for line in subject.context.lines for d in dots_at(subject.module, line)):
        pairs = _linked(flow, dot)
        group = [operand for pair in pairs for operand in pair]
        conversions = [_conversion(flow, operand, group) for operand in group]
        if group[0] not in done and all(conversions) and all(_can_choose(flow, p) for p in pairs):
            done.update(group)
            earlier = [each for each in conversions if each and each not in group]
            yield Match(dot[0], partial(_narrow, flow, pairs, earlier, taken))
