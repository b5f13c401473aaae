"""Applies the elementwise torch operations that follow a launch in the kernel, as it stores."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from xeforge._analysis.effects import Access
from xeforge._analysis.flow import Value
from xeforge._analysis.language import number
from xeforge._core.calls import TensorSpec
from xeforge._core.verdicts import Probe
from xeforge._edit.editor import Editor
from xeforge._passes import torch_ops
from xeforge._passes.rule import Match, Subject, rule
from xeforge._passes.rules.outputs import StoredOutput, outputs
from xeforge._passes.rules.porting import libdevice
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


def _formula(name: str, arguments: torch_ops.Arguments) -> tuple[str, list[ast.expr]]:
    """An operation's formula, which is empty unless it is elementwise, and its operands."""
    formula = torch_ops.OPS[name].formula
    x = arguments["x"]
    if name == "leaky_relu":
        return formula, [x, arguments.get("slope", ast.Constant(torch_ops.LEAKY_RELU_SLOPE))]
    if "approximate" in arguments:
        by_option = {"'tanh'": torch_ops.TANH_GELU, "'none'": formula}
        return by_option.get(ast.unparse(arguments["approximate"]), ""), [x]
    if name == "pow":
        return torch_ops.POWERS.get(number(arguments["y"]), ""), [x]
    return formula, [arguments[role] for role in ("x", "y") if role in arguments]


class _Epilogue:
    """The operations on one output of a kernel, and the edit that moves them into the kernel."""

    def __init__(self, output: StoredOutput) -> None:
        self.output = output
        self.launcher = output.launcher
        self.subject = output.subject
        self._shapes = [view.tensors[output.parameter][0] for view in self.subject.context.views]
        self.steps: list[tuple[str, bool]] = []
        """The code of each, and whether autocast leaves its operation alone."""
        self.operands: dict[str, str] = {}
        """The launcher's parameters that it takes, each a `number`, a `row` or a `whole` tensor."""
        self.fused: list[tuple[ast.expr, str]] = []
        """Each of the launcher's expressions that it stands for, with the tensor that goes in."""
        self._current = self.launcher.flow.made[output.made][0]
        self._name = "x"
        self.flag = self.launcher.fresh("fused")

    def _resolve(self, node: ast.AST) -> str:
        dotted = self.subject.module.dotted(node)
        return dotted if dotted.startswith("torch.") else ""

    def _kind(self, name: str) -> str:
        """The kind of operand that a parameter is in every recorded call, or an empty string."""
        calls = self.subject.context.calls.get(self.launcher.site.function, ())
        kinds = set()
        for given in (call.arguments.get(name) for call in calls):
            if type(given) in (int, float):
                kinds.add("number")
            elif isinstance(given, TensorSpec) and given.shape in self._shapes:
                kinds.add("whole")
            elif isinstance(given, TensorSpec) and any(given.shape == s[-1:] for s in self._shapes):
                kinds.add("row")
            else:
                return ""
        return kinds.pop() if len(kinds) == 1 else ""

    def _leaf(self, node: ast.expr) -> str:
        """The epilogue's name for the output or an operand, or an empty string."""
        if isinstance(node, ast.Subscript) and ast.unparse(node.slice) in ("(None, :)", "None"):
            node = node.value
            if any(len(s) < 2 for s in self._shapes) or self._kind(ast.unparse(node)) != "row":
                return ""
        value = self.launcher.flow.of.get(node)
        if value is self._current:
            return self._name
        if value is None or value.statement or not (kind := self._kind(value.name)):
            return ""
        self.operands[value.name] = kind
        return f"{value.name}_value" if kind != "number" else f"{value.name}_number"

    def _translate(self, node: ast.expr) -> str:
        """Adds the steps that compute `node`. Returns its name, or an empty string."""
        if (literal := number(node)) is not None:
            return f"({ast.unparse(node)})" if literal < 0 else ast.unparse(node)
        if (found := torch_ops.operation(node, self._resolve)) is None:
            return self._leaf(node)
        op, arguments = found
        formula, operands = _formula(op, arguments)
        if not formula or not all(names := [self._translate(each) for each in operands]):
            return ""
        are_numbers = [
            number(operand) is not None or name.endswith("_number")
            for operand, name in zip(operands, names, strict=True)
        ]
        if all(are_numbers):  # Python computes `alpha * beta`, and does not round it as torch does.
            return ""
        is_reciprocal = op == "div" and are_numbers[0]  # As torch computes `2 / x`.
        code = re.sub(r"\b_(\d)\b", lambda hole: names[int(hole[1])], formula)
        self.steps.append((code, torch_ops.OPS[op].ignores_autocast and not is_reciprocal))
        return f"y{len(self.steps)}"

    def _largest(self, statement: ast.stmt, readers: Sequence[ast.Name]) -> ast.expr | None:
        """Translates the largest fusable expression in a statement that holds all of `readers`."""
        flow = self.launcher.flow
        wholes = [whole for whole, update in flow.updates.items() if update is statement]
        for node in (*wholes, *ast.walk(statement)):
            if not isinstance(node, ast.expr) or not set(readers) <= set(ast.walk(node)):
                continue
            before = list(self.steps), dict(self.operands)
            if torch_ops.operation(node, self._resolve) and (name := self._translate(node)):
                self._name = name
                choices = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.GeneratorExp)
                return None if any(isinstance(n, choices) for n in flow.around(node)) else node
            self.steps, self.operands = before
        return None

    def follow(self) -> bool:
        """Takes in the operations on the output, for as long as nothing else sees their input."""
        launcher = self.launcher
        block = self.launcher.neighbours
        for statement in block[block.index(launcher.outer) + 1 :]:
            reads = launcher.reads_of_data(self._current)
            readers = [each for each in reads if each.lineno > launcher.last_line]
            if not any(reader in ast.walk(statement) for reader in readers):
                if launcher.is_bookkeeping(statement):
                    continue
                break
            kept = list(self.steps), dict(self.operands)
            is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Return)
            if not is_simple or (node := self._largest(statement, readers)) is None:
                self.steps, self.operands = kept
                break
            self.fused.append((node, self._current.name))
            made: list[Value] = [v for v in launcher.flow.made[statement] if v.expression is node]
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
            if not (isinstance(part, ast.BinOp) and isinstance(part.op, ast.Mult)):
                return False
            names = map(self.subject.parameter, (part.left, part.right))
            given = map(self.launcher.arguments.get, names)
            return any(each and self.launcher.is_row_stride(each, output.made) for each in given)

        rest = [part for part in parts if not is_row(part)]
        if len(rest) == len(parts) - 1 and all(len(shape) == 2 for shape in self._shapes):
            return output.offset_text(editor, rest)
        return f"({output.offset_text(editor, parts)}) % {width}"

    def _helper(self, editor: Editor, name: str) -> str:
        """The `@triton.jit` function that applies the steps to a tile."""
        kinds = set(self.operands.values())
        widen = ".to(tl.float32)"
        head = ["x"]
        if "row" in kinds:
            head += ["columns", "width"]
        if "whole" in kinds:
            head += ["offsets", "mask"]
        lines = ["kind = x.dtype", f"x = x{widen}"]
        for operand, kind in self.operands.items():
            head.append(f"{operand}_number" if kind == "number" else f"{operand}_ptr")
            place = "columns, mask=columns < width" if kind == "row" else "offsets, mask=mask"
            if kind != "number":
                load = f"tl.load({operand}_ptr + {place}, other=0.0)"
                lines.append(f"{operand}_value = {load}{widen}")
        *inner, last = (editor.as_operand(code) for code, _ in self.steps)
        if inner:
            lines.append("# torch rounds after each operation.")
        lines += [f"y{n} = {code}.to(kind){widen}" for n, code in enumerate(inner, 1)]
        lines.append(f"return {last}.to(kind)")
        text = "\n    ".join([f"@triton.jit\ndef {name}({', '.join(head)}):", *lines])
        text = spelled(editor, text)
        return text.replace("libdevice.", libdevice(editor, "")) if "libdevice." in text else text

    def _edit_kernel(self, editor: Editor) -> None:
        subject = self.subject
        output = self.output
        kinds = set(self.operands.values())
        stem = subject.function.name.removesuffix("_kernel").strip("_")
        helper = subject.fresh(f"_{stem}_epilogue")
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
            if "row" in kinds:
                given += [self._column(editor, store, width), width]
            if "whole" in kinds:
                given.append(output.offset_text(editor, output.offsets(store) or []))
                given.append(editor.excerpt(mask) if mask else "True")
            stored = subject.fresh("result")
            given[0] = stored + given[0][given[0].rindex(".to(") :]
            call = editor.call(helper, [*given, *names.values()], value).replace("\n", "\n    ")
            lines = f"{stored} = {editor.excerpt(value)}\nif {flag}:\n    {stored} = {call}"
            editor.insert_above(subject.flow.statement(store.node), lines)
            editor.replace(value, stored)
        added = [(new, "=None", f"{old} if {self.flag} else None") for old, new in names.items()]
        if "row" in kinds:
            added.append((width, "=0", f"{output.name}.shape[-1] if {self.flag} else 0"))
        added.append((flag, f": {editor.tl('constexpr')} = False", self.flag))
        self.launcher.add_arguments(editor, added)

    def edit(self, editor: Editor) -> None:
        launcher = self.launcher
        name = self.output.name
        self._edit_kernel(editor)
        define(editor, _GUARD, launcher.function)
        pairs = [f"({n}, {_SHAPES[kind].format(name)})" for n, kind in self.operands.items()]
        test = f"_can_fuse({', '.join([name, *pairs])})"
        if "row" in self.operands.values() and not launcher.has_rows(self.output.made):
            # A result with fewer axes than `bias[None, :]` would gain one in torch.
            test += f" and {name}.ndim >= {min(2, *map(len, self._shapes))}"
        if not all(ignores_autocast for _, ignores_autocast in self.steps):
            autocast = spelled(editor, f"torch.is_autocast_enabled({name}.device.type)")
            test += f"\n{self.flag} = {self.flag} and not {autocast}"
        editor.insert_above(launcher.outer, f"{self.flag} = {test}")
        for node, tensor in self.fused:
            statement = launcher.flow.statement(node)
            reassigns = ast.unparse(statement) == f"{tensor} = {ast.unparse(node)}"
            if reassigns or node in launcher.flow.updates:
                editor.nest(statement, statement, f"if not {self.flag}:")
            else:
                choice = f"{tensor} if {self.flag} else {editor.excerpt(node)}"
                editor.replace(node, editor.fitted(choice, node))


@rule("fuse_torch_ops")
def fuse_torch_ops(subject: Subject) -> Iterator[Match]:
    for epilogue in map(_Epilogue, outputs(subject)):
        if epilogue.follow() and epilogue.is_possible:
            test = f"{epilogue.flag} = _can_fuse("
            unfused = Probe(test, test.replace("= ", "= False and "))
            count = len(epilogue.steps)
            operations = "1 operation" if count == 1 else f"{count} operations"
            words = {"count": operations, "tensor": epilogue.output.name}
            yield Match(epilogue.fused[0][0], epilogue.edit, words, [unfused])
            return
