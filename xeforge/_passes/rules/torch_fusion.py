"""Applies the elementwise torch operations that follow a launch in the kernel, as it stores."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from xeforge._analysis.effects import Access
from xeforge._analysis.values import Value
from xeforge._core.calls import TensorSpec
from xeforge._core.verdicts import Probe
from xeforge._edit.editor import Editor
from xeforge._passes.rules import torch_ops
from xeforge._passes.rules.kernel_edits import tl
from xeforge._passes.rules.outputs import StoredOutput, outputs
from xeforge._passes.rules.port_kernels import libdevice
from xeforge._passes.subject import Match, Subject
from xeforge._passes.templates import define, spelled

_GUARD = '''def _can_fuse(out, *operands):
    """Whether an epilogue gives what torch would. Operands come with a shape, or None."""
    return (
        out.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and out.numel() > 0
        and out.is_contiguous()
        and all(
            (shape is None and isinstance(x, (int, float)))
            or (
                isinstance(x, torch.Tensor)
                and (x.shape, x.dtype, x.device) == (shape, out.dtype, out.device)
                and x.is_contiguous()
                and not (x.requires_grad and torch.is_grad_enabled())
            )
            for x, shape in operands
        )
    )
'''
_SHAPES = {"number": "None", "row": "{}.shape[-1:]", "whole": "{}.shape"}


class _Epilogue:
    def __init__(self, output: StoredOutput) -> None:
        self.output = output
        self.launcher = output.launcher
        self.subject = output.subject
        self.translation = torch_ops.Translation(self.subject.module, self._leaf)
        self.operands: dict[str, str] = {}
        """The kind of each of the launcher's parameters that it takes."""
        self.fused: list[tuple[ast.expr, str]] = []
        """Each of the launcher's expressions that it stands for, with the tensor that goes in."""
        self._current = self.launcher.values.made[output.made][0]
        self._name = "x"
        self.flag = self.launcher.fresh("fused")

    def _kind(self, name: str) -> str:
        """How a parameter was recorded, if always in one way that suits."""
        calls = self.subject.occasion.calls.get(self.launcher.site.function, ())
        views = self.subject.occasion.views
        shapes = [view.tensors[self.output.parameter][0] for view in views]
        kinds = set()
        for given in (call.arguments.get(name) for call in calls):
            if isinstance(given, TensorSpec):
                is_row = any(given.shape == shape[-1:] for shape in shapes)
                kinds.add("whole" if given.shape in shapes else "row" * is_row)
            else:
                kinds.add("number" * (type(given) in (int, float)))
        return kinds.pop() if len(kinds) == 1 else ""

    def _leaf(self, node: ast.expr) -> str:
        if isinstance(node, ast.Subscript) and ast.unparse(node.slice) in ("(None, :)", "None"):
            views = self.subject.occasion.views
            node = node.value
            if (
                any(len(view.tensors[self.output.parameter][0]) < 2 for view in views)
                or self._kind(ast.unparse(node)) != "row"
            ):
                return ""
        value = self.launcher.values.of.get(node)
        if value is self._current:
            return self._name
        if value is None or value.statement or not (kind := self._kind(value.name)):
            return ""
        self.operands[value.name] = kind
        return f"{value.name}_value" if kind != "number" else f"{value.name}_number"

    def _largest(self, statement: ast.stmt, readers: Sequence[ast.Name]) -> ast.expr | None:
        """Translates the largest part of a statement that holds all the reads, and that it can."""
        values = self.launcher.values
        wholes = [whole for whole, update in values.updates.items() if update is statement]
        for node in (*wholes, *ast.walk(statement)):
            if not isinstance(node, ast.expr) or not set(readers) <= set(ast.walk(node)):
                continue
            before = list(self.translation.steps), dict(self.operands)
            if torch_ops.operation(self.subject.module, node) and (
                name := self.translation.add(node)
            ):
                self._name = name
                choices = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.GeneratorExp)
                return None if any(isinstance(n, choices) for n in values.around(node)) else node
            self.translation.steps, self.operands = before
        return None

    def follow(self) -> bool:
        """Takes in the operations on the output, for as long as nothing else sees their input."""
        launcher = self.launcher
        block = self.launcher.neighbours
        for statement in block[block.index(launcher.outer) + 1 :]:
            readers = [
                r for r in launcher.reads_of_data(self._current) if r.lineno > launcher.last_line
            ]
            if not any(reader in ast.walk(statement) for reader in readers):
                if launcher.is_bookkeeping(statement):
                    continue
                break
            kept = list(self.translation.steps), dict(self.operands)
            is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Return)
            if not is_simple or (node := self._largest(statement, readers)) is None:
                self.translation.steps, self.operands = kept
                break
            self.fused.append((node, self._current.name))
            made: list[Value] = [v for v in launcher.values.made[statement] if v.expression is node]
            if len(made) != 1:
                break
            self._current = made[0]
        return bool(self.fused)

    @property
    def is_possible(self) -> bool:
        output = self.output
        kinds = set(self.operands.values()) - {"number"}
        is_placed = all(store.is_plain and output.offsets(store) for store in output.stores)
        return not kinds or (is_placed and output.writes_only_new_tensors)

    def _column(self, editor: Editor, store: Access, width: str) -> str:
        """The index in the last dimension. Leaving the row's term out is cheaper than dividing."""
        output = self.output
        parts = self.output.offsets(store) or []

        def is_row(part: ast.expr) -> bool:
            sides = (
                (part.left, part.right)
                if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Mult)
                else ()
            )
            given = (self.launcher.arguments.get(self.subject.parameter(side)) for side in sides)
            return any(each and self.launcher.is_row_stride(each, output.made) for each in given)

        rest = [part for part in parts if not is_row(part)]
        if len(rest) == len(parts) - 1 and all(
            len(v.tensors[output.parameter][0]) == 2 for v in self.subject.occasion.views
        ):
            return output.offset_text(editor, rest)
        return f"({output.offset_text(editor, parts)}) % {width}"

    def _helper(self, editor: Editor, name: str) -> str:
        kinds = set(self.operands.values())
        wide = ".to(tl.float32)"
        head = [
            "x",
            *["columns", "width"] * ("row" in kinds),
            *["offsets", "mask"] * ("whole" in kinds),
        ]
        lines = ["kind = x.dtype", f"x = x{wide}"]
        for operand, kind in self.operands.items():
            head.append(f"{operand}_number" if kind == "number" else f"{operand}_ptr")
            place = "columns, mask=columns < width" if kind == "row" else "offsets, mask=mask"
            lines += [f"{operand}_value = tl.load({operand}_ptr + {place}, other=0.0){wide}"] * (
                kind != "number"
            )
        *inner, last = self.translation.steps
        lines += ["# torch rounds after each operation."] * bool(inner)
        lines += [
            f"y{n} = {editor.as_operand(step)}.to(kind){wide}" for n, step in enumerate(inner, 1)
        ]
        text = f"@triton.jit\ndef {name}({', '.join(head)}):"
        text = spelled(
            editor,
            text
            + "".join(f"\n    {n}" for n in [*lines, f"return {editor.as_operand(last)}.to(kind)"]),
        )
        return (
            text.replace(torch_ops.TANH, libdevice(editor, "tanh"))
            if torch_ops.TANH in text
            else text
        )

    def _edit_kernel(self, editor: Editor) -> None:
        subject = self.subject
        output = self.output
        kinds = set(self.operands.values())
        helper = subject.fresh(
            f"_{subject.function.name.removesuffix('_kernel').strip('_')}_epilogue"
        )
        editor.define(self._helper(editor, helper), subject.function)
        flag = subject.fresh("FUSED")
        width = subject.fresh("width")
        names = {
            n: subject.fresh(n if kind == "number" else f"{n}_ptr")
            for n, kind in self.operands.items()
        }
        for store in output.stores:
            value = store.given["value"]
            mask = store.given.get("mask")
            given = [output.as_stored(editor, store)]
            given += [self._column(editor, store, width), width] if "row" in kinds else []
            if "whole" in kinds:
                given += [
                    output.offset_text(editor, output.offsets(store) or []),
                    editor.excerpt(mask) if mask else "True",
                ]
            stored = subject.fresh("result")
            call = editor.call(
                helper,
                [stored + given[0][given[0].rindex(".to(") :], *given[1:], *names.values()],
                value,
            )
            lines = (
                f"{stored} = {editor.excerpt(value)}\nif {flag}:\n    {stored} = "
                + call.replace("\n", "\n    ")
            )
            editor.insert_above(subject.values.statement(store.node), lines)
            editor.replace(value, stored)
        added = [(new, "=None", f"{old} if {self.flag} else None") for old, new in names.items()]
        added += [(width, "=0", f"{output.name}.shape[-1] if {self.flag} else 0")] * (
            "row" in kinds
        )
        self.launcher.add_arguments(
            editor, [*added, (flag, f": {tl(editor, 'constexpr')} = False", self.flag)]
        )

    def edit(self, editor: Editor) -> None:
        launcher = self.launcher
        name = self.output.name
        self._edit_kernel(editor)
        define(editor, _GUARD, launcher.function)
        pairs = [
            f"({operand}, {_SHAPES[kind].format(name)})" for operand, kind in self.operands.items()
        ]
        test = f"_can_fuse({', '.join([name, *pairs])})"
        if "row" in self.operands.values() and not launcher.has_rows(self.output.made):
            # A result with fewer axes than `bias[None, :]` would gain one in torch.
            views = self.subject.occasion.views
            rank = min(2, *(len(view.tensors[self.output.parameter][0]) for view in views))
            test += f" and {name}.ndim >= {rank}"
        editor.insert_above(launcher.outer, f"{self.flag} = {test}")
        for node, tensor in self.fused:
            statement = launcher.values.statement(node)
            if (
                node in launcher.values.updates
                or ast.unparse(statement) == f"{tensor} = {ast.unparse(node)}"
            ):
                editor.nest(statement, statement, f"if not {self.flag}:")
            else:
                editor.replace(
                    node,
                    editor.fitted(f"{tensor} if {self.flag} else {editor.excerpt(node)}", node),
                )


def fuse_torch_ops(subject: Subject) -> Iterator[Match]:
    for epilogue in map(_Epilogue, outputs(subject)):
        if epilogue.follow() and epilogue.is_possible:
            test = f"{epilogue.flag} = _can_fuse("
            unfused = Probe(test, test.replace("= ", "= False and "))
            count = len(epilogue.translation.steps)
            words = {
                "count": f"{count} operation{'s' * (count > 1)}",
                "tensor": epilogue.output.name,
            }
            yield Match(epilogue.fused[0][0], epilogue.edit, words, [unfused])
            return
