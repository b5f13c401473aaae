"""Reorders a matmul's programs so that those which run together share operands."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from xeforge._analysis.flow import Flow
from xeforge._edit.editor import Editor
from xeforge._edit.names import unused, used_in
from xeforge._passes.rule import Match, Subject, rule
from xeforge._passes.rules.dot_operands import dots_at

_GROUP = 8
_COMMENT = (
    f"# Visit tiles in groups of {_GROUP}, so that neighbouring programs share operands in L2."
)


@dataclass(frozen=True)
class _Sizes:
    """The extent of the two tile indices, as arguments for `tl.swizzle2d`."""

    text: str
    """How many tiles there are along each index."""
    test: str = ""
    """What the grid must pass, for another order to visit the same tiles."""

    def swizzle(self, editor: Editor, pair: str) -> str:
        """The statement that gives a pair of indices their new order."""
        line = f"{pair} = {editor.tl('swizzle2d')}({pair}, {self.text}, {_GROUP})"
        nested = line.replace("\n", "\n    ")
        return f"if {self.test}:\n    {nested}" if self.test else line


def _sizes(editor: Editor, flow: Flow, slow: ast.AST, fast: ast.AST) -> _Sizes | None:
    """The extent of two tile indices. None unless `fast` runs through its range first."""
    count = editor.tl("num_programs")
    match slow, fast:
        case ast.BinOp(left, ast.FloorDiv(), right), ast.BinOp(same_left, ast.Mod(), same_right):
            alike = ast.dump(left) == ast.dump(same_left)
            alike = alike and ast.dump(right) == ast.dump(same_right)
            pair = (ast.dump(slow), ast.dump(fast))
            # Any other quotient or remainder of them means that the author has chosen an order.
            reordered = any(
                isinstance(n, ast.BinOp)
                and isinstance(n.op, ast.FloorDiv | ast.Mod)
                and ast.dump(n) not in pair
                and ast.dump(flow.resolve(n.left)) in (*pair, ast.dump(flow.resolve(left)))
                for n in ast.walk(flow.scope)
            )
            axis = flow.program_axis(flow.resolve(left))
            if alike and not reordered and axis is not None:
                total = f"{count}({axis})"
                across = editor.operand(right)
                return _Sizes(f"{total} // {across}, {across}", f"{total} % {across} == 0")
    axes = flow.program_axis(slow), flow.program_axis(fast)
    if axes[0] is not None and axes[1] is not None and axes[0] > axes[1]:
        return _Sizes(f"{count}({axes[0]}), {count}({axes[1]})")
    return None


def _named(flow: Flow, node: ast.expr) -> str | None:
    bindings = filter(None, map(flow.only, flow.bindings))
    return next((each.name for each in bindings if each.value is node), None)


def _reorder(editor: Editor, flow: Flow, slow: ast.expr, fast: ast.expr, sizes: _Sizes) -> None:
    body = flow.scope.body
    nodes = [node for node in ast.walk(flow.scope) if isinstance(node, ast.expr)]
    copies = [[n for n in nodes if ast.dump(n) == ast.dump(index)] for index in (slow, fast)]
    statements = [editor.module.statement(node) for node in (slow, fast)]
    if any(statement not in body for statement in statements):
        return
    names = [_named(flow, node) for node in (slow, fast)]
    last = max(map(body.index, statements))
    uses = [use for name in names if name for use in flow.uses(name)]
    is_used_later = all(use.lineno > (body[last].end_lineno or 0) for use in uses)
    if all(names) and sum(map(len, copies)) == 2 and is_used_later:
        pair = f"{names[0]}, {names[1]}"
        editor.insert_below(body[last], f"{_COMMENT}\n{sizes.swizzle(editor, pair)}")
        return
    fresh = [unused(wish, used_in(flow.scope)) for wish in ("tile_i", "tile_j")]
    first = next(s for s in body if any(n in copies[0] + copies[1] for n in ast.walk(s)))
    pair = ", ".join(fresh)
    start = f"{pair} = {editor.source(slow)}, {editor.source(fast)}"
    editor.insert_above(first, f"{_COMMENT}\n{start}\n{sizes.swizzle(editor, pair)}")
    for name, nodes in zip(fresh, copies, strict=True):
        for node in nodes:
            editor.replace(node, name)


def _group(flow: Flow, operands: list[ast.expr], editor: Editor) -> None:
    """Looks for the two tile indices: each feeds one of the dot's operands and not the other."""
    left, right = map(flow.behind, operands)
    own = []
    for mine, theirs in ((left, set(right)), (right, set(left))):
        nodes = [n for n in mine if n not in theirs and isinstance(n, ast.BinOp | ast.Call)]
        ids = [node for node in nodes if flow.program_axis(node) is not None]
        own.append([node for node in nodes if isinstance(node, ast.BinOp) or node in ids])
    for pair in itertools.product(*own):
        for slow, fast in (pair, pair[::-1]):
            if sizes := _sizes(editor, flow, slow, fast):
                _reorder(editor, flow, slow, fast, sizes)
                return


@rule("group_tile_order", whole_file=True)
def group_tile_order(subject: Subject) -> Iterator[Match]:
    for line in subject.context.lines:
        for flow, operands in itertools.islice(dots_at(subject.module, line), 1):
            yield Match(operands[0], partial(_group, flow, operands))
