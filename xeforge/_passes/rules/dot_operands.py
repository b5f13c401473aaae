"""Skips the conversions to float32 that only `tl.dot` sees, for types that it takes as they are."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial

from xeforge._analysis.flow import Flow, flow_of
from xeforge._analysis.index import Module
from xeforge._analysis.language import called
from xeforge._analysis.syntax import calls_in, covers
from xeforge._edit.editor import Editor
from xeforge._edit.names import claim, used_in
from xeforge._passes.rule import Match, Subject, rule
from xeforge._passes.rules.kernel_edits import above_comments


def operands(module: Module, node: ast.AST) -> list[ast.expr]:
    """The two operands, if the node is a dot."""
    given = called(module, node, "dot")
    return [given["input"], given["other"]] if {"input", "other"} <= given.keys() else []


def dots_at(module: Module, line: int) -> Iterator[tuple[Flow, list[ast.expr]]]:
    """The operands of each dot on a line, with the analysis of its function."""
    for function in (each for each in module.jitted if covers(each, [line])):
        for call in calls_in(function):
            if covers(call, [line]) and (found := operands(module, call)):
                yield flow_of(module, function), found


_Pairs = list[list[ast.expr]]


def _widened(flow: Flow, node: ast.expr) -> ast.expr | None:
    """The value that `node` converts to float32, if that is what it does."""
    given = called(flow.module, node, "cast")
    if given.keys() != {"input", "dtype"}:
        return None
    is_float32 = flow.module.dotted(flow.resolve(given["dtype"])).endswith(".float32")
    return given["input"] if is_float32 else None


def _untransposed(flow: Flow, node: ast.expr) -> ast.expr:
    inner = called(flow.module, node, "trans", "permute").get("input")
    return _untransposed(flow, inner) if inner else node


def _linked(flow: Flow, dot: list[ast.expr]) -> list[list[ast.expr]]:
    """The operands of this dot, and of all that share a variable with it, since those go along."""
    pairs = [operands(flow.module, node) for node in ast.walk(flow.scope)]
    others = [[_untransposed(flow, operand) for operand in pair] for pair in pairs if pair]
    group = [[_untransposed(flow, operand) for operand in dot]]
    for linked in group:
        names = {operand.id for operand in linked if isinstance(operand, ast.Name)}
        sharing = (pair for pair in others if names & {*map(ast.unparse, pair)})
        group += [pair for pair in sharing if pair not in group]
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
    is_same = ast.unparse(statement) == f"{ast.unparse(inner)} = {ast.unparse(conversion)}"
    if is_same and isinstance(inner, ast.Name):
        editor.remove_lines(statement)
    else:
        editor.splice(*editor.span(conversion), editor.operand(inner))


def _can_choose(flow: Flow, pair: list[ast.expr]) -> bool:
    """Whether lines above the dot can choose its operands' type, and its result keeps its own."""
    statement = flow.module.statement(pair[0])
    nodes = list(ast.walk(statement))
    results = (n.value for n in nodes if isinstance(n, ast.keyword) and n.arg == "out_dtype")
    dots = [node for node in nodes if operands(flow.module, node)]
    return (
        isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr | ast.Return)
        and not flow.module.lines[statement.lineno - 1][: statement.col_offset].strip()
        and not any(isinstance(node, ast.IfExp | ast.BoolOp) for node in nodes)
        and not any(dot in ast.walk(operand) for dot in dots for operand in pair)
        and all(flow.module.dotted(each).endswith(".float32") for each in results)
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
    flow: Flow, pairs: _Pairs, conversions: list[ast.expr], taken: set[str], editor: Editor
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
