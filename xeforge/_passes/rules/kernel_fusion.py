"""Applies an elementwise kernel in the kernel that produces its input, as each value is stored."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace

from xeforge._analysis.allocations import allocation
from xeforge._analysis.index import constexprs
from xeforge._edit.editor import Editor
from xeforge._passes.launcher import Launcher
from xeforge._passes.registry import rule
from xeforge._passes.rules import elementwise
from xeforge._passes.rules.elementwise import Elementwise
from xeforge._passes.rules.kernel_edits import in_copy
from xeforge._passes.rules.outputs import StoredOutput, outputs
from xeforge._passes.subject import Match, Subject


def _dtype(made: ast.Assign) -> ast.expr | None:
    keywords = getattr(made.value, "keywords", ())
    return next((keyword.value for keyword in keywords if keyword.arg == "dtype"), None)


@dataclass(frozen=True)
class _Fusion:
    output: StoredOutput
    consumer: Launcher
    function: Elementwise
    result: ast.Assign
    """What makes the consumer's output. It is the producer's own if the consumer works in place."""

    def _layout(self, made: ast.Assign) -> list[object]:
        """Equal for allocations that differ in no more than their dtype."""
        launcher = self.output.launcher
        call = made.value
        assert isinstance(call, ast.Call)
        given = [(None, each) for each in call.args] + [(k.arg, k.value) for k in call.keywords]
        keys = [
            (name, launcher.flow.key(each))
            for name, each in given
            if name not in ("dtype", "device")
        ]
        return [launcher.flow.key(call.func), *keys]

    @property
    def has_same_layout(self) -> bool:
        launcher = self.output.launcher
        made = self.output.made
        call = self.result.value
        assert isinstance(call, ast.Call)
        is_like = (
            allocation(launcher.module, call) == "empty_like"
            and len(self._layout(self.result)) == 2
        )
        if is_like and call.args and launcher.flow.expand(call.args[0]) is made.value:
            return True
        return self._layout(made) == self._layout(self.result)

    @property
    def new_dtype(self) -> ast.expr | None:
        """The result's, unless it is plainly the same as that of the tensor in between."""
        own = _dtype(self.result)
        theirs = _dtype(self.output.made)
        if own is None or ast.unparse(own) == f"{self.output.name}.dtype":
            return None
        return None if theirs and self.output.launcher.flow.same(own, theirs) else own

    @property
    def has_usable_dtype(self) -> bool:
        launcher = self.output.launcher
        made = self.output.made
        theirs = _dtype(made)
        is_like = self._layout(made) != self._layout(self.result)
        if (own := self.new_dtype) is None:
            return is_like or _dtype(self.result) is not None or theirs is None
        # Nothing is lost by skipping float32, and the tensor's dtype must matter to nothing else.
        is_wide = theirs is not None and launcher.module.dotted(theirs) == "torch.float32"
        casts = (self.output.subject.called(s.given["value"], "cast") for s in self.output.stores)
        mentions = ast.unparse(self.output.subject.function).count(f"{self.output.parameter}.dtype")
        return (
            is_wide
            and mentions
            == sum(self.output.parameter in ast.unparse(c["dtype"]) for c in casts if c)
            and f"{self.output.name}.dtype" not in ast.unparse(launcher.function)
            and made.lineno < self.result.lineno
            and launcher.flow.holds_at(own, made)
        )

    @property
    def covers_all(self) -> bool:
        """Whether the consumer runs over every element."""
        launcher = self.output.launcher
        consumer = self.consumer
        function = self.function
        sizes = [consumer.in_kernel(size, "cdiv") for size in consumer.axes]
        count = consumer.arguments.get(function.count)
        tiles = f"cdiv({function.count}, {function.tile})"
        return (
            sizes[:1] == [tiles]
            and set(sizes[1:]) <= {"1"}
            and count is not None
            and any(launcher.counts(count, made) for made in (self.output.made, self.result))
        )

    @property
    def can_move(self) -> bool:
        """Whether the consumer would do the same at the time of the producer's launch."""
        launcher = self.output.launcher
        block = self.output.launcher.neighbours
        between = block[block.index(launcher.outer) + 1 : block.index(self.consumer.outer)]
        extras = [self.consumer.arguments.get(name) for name in self.function.parameters]
        made = {getattr(launcher.made_here(name), "value", None) for name in launcher.arguments}
        early = [
            r for r in launcher.data_readers(self.result) if r.lineno < self.consumer.outer.lineno
        ]
        offsets = (self.output.offsets(store) for store in self.output.stores)
        return (
            all(map(launcher.is_bookkeeping, between))
            and len(early) == (self.result is self.output.made)
            and (not extras or self.output.writes_only_new_tensors)
            and all(
                each is not None
                and launcher.flow.holds_at(each, launcher.statement)
                and launcher.origin(each) not in {*made, self.result.value}
                for each in extras
            )
            and all(store.is_plain for store in self.output.stores if self.function.needs[1:])
            and ("offsets" not in self.function.needs or None not in offsets)
        )

    def _element(self, editor: Editor, value: ast.expr, rounded: str) -> str:
        if self.new_dtype is None:
            return rounded
        subject = self.output.subject
        cast = subject.called(value, "cast")
        value = (
            cast["input"] if cast and self.output.parameter in ast.unparse(cast["dtype"]) else value
        )
        return f"{subject.text(editor, value)}.to({editor.tl('float32')})"

    def edit(self, editor: Editor) -> None:
        output = self.output
        function = self.function
        subject = self.output.subject
        helper = subject.fresh(
            f"_{function.subject.function.name.removesuffix('_kernel').strip('_')}"
        )
        editor.define(function.as_helper(editor, helper), subject.function)
        names = {name: subject.fresh(name) for name in function.parameters}
        for store in output.stores:
            value = store.given["value"]
            mask = store.given.get("mask")
            supplied = {
                "element": self._element(editor, value, output.as_stored(editor, store)),
                "offsets": output.offset_text(editor, output.offsets(store) or []),
                "mask": editor.excerpt(mask) if mask else "True",
            }
            given = [*(supplied[role] for role in function.needs), *names.values()]
            result = subject.fresh("result")
            statement = subject.flow.statement(store.node)
            editor.insert_above(statement, f"{result} = {editor.call(helper, given, statement)}")
            editor.replace(value, result)
        fixed = constexprs(function.subject.function)
        constant = f": {editor.tl('constexpr')} = None"
        output.launcher.add_arguments(
            editor,
            [
                (
                    new,
                    constant if old in fixed else "=None",
                    editor.excerpt(self.consumer.arguments[old]),
                )
                for old, new in names.items()
            ],
        )
        editor.remove_lines(self.consumer.outer)
        first, second = sorted((output.made, self.result), key=lambda made: made.lineno)
        if first is not second:
            editor.replace(second.value, ast.unparse(first.targets[0]))
        if (dtype := self.new_dtype) and (old := _dtype(output.made)):
            editor.replace(old, editor.excerpt(dtype))


def _fusion(output: StoredOutput) -> _Fusion | None:
    launcher = output.launcher
    module = output.subject.module
    later = [
        r
        for r in launcher.data_readers(output.made)
        if r is not launcher.arguments[output.parameter]
    ]
    site = next((s for s in module.sites if later and later[0] in ast.walk(s.call)), None)
    if site is None or site.scope is not launcher.function or site.kernel not in module.kernels:
        return None
    consumer = Launcher(module, site, module.kernels[site.kernel])
    names = [name for name, value in consumer.arguments.items() if value in later]
    if not consumer.is_plain or consumer.outer not in launcher.neighbours:
        return None
    context = replace(output.subject.context, views=(), kernel=site.kernel, is_new=False)
    functions = (
        elementwise.read(Subject(module, consumer.kernel, context), name) for name in names
    )
    if (function := next(filter(None, functions), None)) is None:
        return None
    result = consumer.made_here(function.output)
    is_private = len(later) == 1 or result is output.made
    return _Fusion(output, consumer, function, result) if result and is_private else None


@rule("fuse_kernels")
def fuse_kernels(subject: Subject) -> Iterator[Match]:
    for fusion in (
        filter(None, map(_fusion, outputs(subject))) if subject.can_change_meaning else ()
    ):
        if (
            fusion.has_same_layout
            and fusion.has_usable_dtype
            and fusion.covers_all
            and fusion.can_move
        ):
            words = {"consumer": fusion.consumer.kernel.name, "tensor": fusion.output.name}
            comment = f"{subject.function.name}, and then {words['consumer']} on what it stores."
            copy = in_copy(subject, "fused", comment)
            yield Match(fusion.consumer.statement, fusion.edit, words, copy=copy)
            return
