"""Applies an elementwise kernel in the kernel that produces its input, as each value is stored."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace

from xeforge._analysis.addresses import Polynomial
from xeforge._analysis.effects import Access, terms
from xeforge._analysis.index import constexprs
from xeforge._analysis.language import ELEMENTWISE, allocation
from xeforge._analysis.syntax import body_of, calls_in, keywords
from xeforge._edit.editor import Editor
from xeforge._passes.launcher import Launcher
from xeforge._passes.rule import Match, Subject, rule
from xeforge._passes.rules.coalescing import axis_of
from xeforge._passes.rules.kernel_edits import in_copy
from xeforge._passes.rules.outputs import StoredOutput, outputs

_PLAIN = {*ELEMENTWISE, "rand", "randn"}


@dataclass(frozen=True)
class Elementwise:
    """A kernel that maps each element of one tensor to an element of another."""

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
        jit = editor.require("triton.jit")
        names = {role: self._name(role) for role in self.needs}
        changes = {node: names[role] for node, role in self.given.items()}
        declared = [editor.excerpt(self.subject.flow.parameters[each]) for each in self.parameters]
        lines = [editor.excerpt(statement, changes) for statement in self.body]
        lines.append(f"return {editor.excerpt(self.result, changes)}")
        head = ", ".join([*names.values(), *declared])
        return f"@{jit}\n" + "\n".join([f"def {name}({head}):", *lines]).replace("\n", "\n    ")

    def _name(self, role: str) -> str:
        """The kernel's own name for a role, if the helper has no other use for that name."""
        assigned = {value.name for s in self.body for value in self.subject.flow.made[s]}
        nodes = (node for node, its in self.given.items() if its == role)
        own = {node.id for node in nodes if isinstance(node, ast.Name)}
        return own.pop() if len(own) == 1 and not own & assigned else self.subject.fresh(role)


def _flat_offsets(subject: Subject, store: Access) -> tuple[str, ast.expr, str, str] | None:
    """The pointer, offsets, count and tile of a masked store to `p + id * tile + arange(tile)`."""
    statement = subject.flow.statement(store.node)
    parts = terms(subject.flow.expand(store.given["pointer"]))
    mask = store.given.get("mask")
    pointers = [part for part in parts if subject.parameter(part)]
    if len(parts) != 2 or len(pointers) != 1 or mask is None:
        return None
    offsets = parts[1] if parts[0] is pointers[0] else parts[0]
    found = subject.addresses.at(offsets, statement)
    indices = found.number.indices if found and not found.bounds else []
    if not found or len(indices) != 1 or indices[0].text not in subject.parameters:
        return None
    tile = Polynomial.single(subject.addresses.parameters[indices[0].text])
    start = (found.number - Polynomial.single(indices[0])).over(tile) or Polynomial()
    ids = [atom for atom in start.atoms if start == Polynomial.single(atom)]
    if not ids or axis_of(subject, ids[0], statement) != 0:
        return None
    match subject.flow.expand(mask):
        case ast.Compare(index, [ast.Lt()], [count]) if subject.flow.same(index, offsets):
            pointer, size = map(subject.parameter, (pointers[0], count))
            return pointer, offsets, size, indices[0].text
    return None


def _is_plain_call(subject: Subject, call: ast.Call, depth: int = 0) -> bool:
    helper = subject.module.kernels.get(ast.unparse(call.func))
    if helper is None or depth > 8:
        return subject.name_of(call) in _PLAIN or (depth == 0 and subject.name_of(call) == "load")
    inner = [node for statement in helper.body for node in ast.walk(statement)]
    is_plain = all(_is_plain_call(subject, each, depth + 1) for each in calls_in(*helper.body))
    return is_plain and not any(isinstance(node, ast.Subscript) for node in inner)


def _elementwise(subject: Subject, source: str) -> Elementwise | None:
    """Reads a kernel as a function of the elements of its parameter `source`, if it is one."""
    flow = subject.flow
    body = body_of(subject.function)
    writes = [access for access in subject.effects.accesses if access.writes]
    is_straight = all(isinstance(s, ast.Assign | ast.AnnAssign | ast.AugAssign) for s in body[:-1])
    if len(writes) != 1 or writes[0].kind != "store" or flow.parent(writes[0].node) is not body[-1]:
        return None
    if not is_straight or not (flat := _flat_offsets(subject, writes[0])):
        return None
    output, offsets, count, tile = flat
    mask = writes[0].given["mask"]
    result = writes[0].given["value"]
    cast = subject.called(result, "cast")
    if cast and ast.unparse(cast["dtype"]) == f"{output}.dtype.element_ty":
        result = cast["input"]

    def role(node: ast.expr) -> str:
        load = subject.called(flow.expand(node), "load")
        parts = terms(flow.expand(load["pointer"])) if load else []
        if len(parts) == 2 and source in map(subject.parameter, parts):
            return "element" if any(flow.same(part, offsets) for part in parts) else ""
        if flow.same(node, offsets):
            return "offsets"
        return "mask" if flow.same(node, mask) else ""

    nodes: list[ast.AST] = [result]
    given = dict[ast.AST, str]()
    needed = set[ast.AST]()
    used = set[str]()
    for node in nodes:
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if isinstance(node, ast.expr) and is_read and (found := role(node)):
            given[node] = found
        elif value := flow.of.get(node):
            used.add(value.name if value.statement is None else "")
            if value.statement and value.statement not in needed:
                needed.add(value.statement)
                made = flow.made[value.statement]
                nodes += [each.expression or value.statement for each in made]
        elif isinstance(node, ast.Subscript | ast.stmt) or (
            isinstance(node, ast.Call) and not _is_plain_call(subject, node)
        ):
            return None
        else:
            nodes += ast.iter_child_nodes(node)
    if not count or used & {source, output, tile} or "element" not in given.values():
        return None
    parameters = tuple(name for name in subject.parameters if name in used)
    kept = tuple(statement for statement in body if statement in needed)
    return Elementwise(subject, output, count, tile, result, kept, given, parameters)


def _dtype(made: ast.Assign) -> ast.expr | None:
    return keywords(made.value).get("dtype") if isinstance(made.value, ast.Call) else None


@dataclass(frozen=True)
class _Fusion:
    """A producer's output, and the elementwise kernel that consumes it next."""

    output: StoredOutput
    producer: Launcher
    consumer: Launcher
    function: Elementwise
    result: ast.Assign
    """What makes the consumer's output. It is the producer's own if the consumer works in place."""

    def _layout(self, made: ast.Assign) -> list[object]:
        """Equal for allocations that differ in no more than their dtype."""
        flow = self.producer.flow
        call = made.value
        assert isinstance(call, ast.Call)
        given = [(None, each) for each in call.args] + [(k.arg, k.value) for k in call.keywords]
        keys = [(name, flow.key(each)) for name, each in given if name not in ("dtype", "device")]
        return [flow.key(call.func), *keys]

    @property
    def has_same_layout(self) -> bool:
        made = self.output.made
        call = self.result.value
        assert isinstance(call, ast.Call)
        is_bare = len(self._layout(self.result)) == 2
        is_like = is_bare and allocation(self.producer.module, call) == "empty_like"
        if is_like and call.args and self.producer.flow.expand(call.args[0]) is made.value:
            return True
        return self._layout(made) == self._layout(self.result)

    @property
    def new_dtype(self) -> ast.expr | None:
        """The result's dtype, unless it is plainly that of the tensor in between."""
        own = _dtype(self.result)
        theirs = _dtype(self.output.made)
        if own is None or ast.unparse(own) == f"{self.output.name}.dtype":
            return None
        return None if theirs and self.producer.flow.same(own, theirs) else own

    @property
    def has_usable_dtype(self) -> bool:
        made = self.output.made
        theirs = _dtype(made)
        is_like = self._layout(made) != self._layout(self.result)
        if (own := self.new_dtype) is None:
            return is_like or _dtype(self.result) is not None or theirs is None
        # Nothing is lost by skipping float32, and the tensor's dtype must matter to nothing else.
        is_wide = theirs is not None and self.producer.module.dotted(theirs) == "torch.float32"
        casts = (self.output.subject.called(s.given["value"], "cast") for s in self.output.stores)
        mentions = ast.unparse(self.output.subject.function).count(f"{self.output.parameter}.dtype")
        in_casts = [c for c in casts if c and self.output.parameter in ast.unparse(c["dtype"])]
        return (
            is_wide
            and mentions == len(in_casts)
            and f"{self.output.name}.dtype" not in ast.unparse(self.producer.function)
            and made.lineno < self.result.lineno
            and self.producer.flow.holds_at(own, made)
        )

    @property
    def covers_all(self) -> bool:
        """Whether the consumer runs over every element."""
        sizes = [self.consumer.in_kernel(size, "cdiv") for size in self.consumer.axes]
        count = self.consumer.arguments.get(self.function.count)
        tiles = f"cdiv({self.function.count}, {self.function.tile})"
        if count is None or sizes[:1] != [tiles] or set(sizes[1:]) - {"1"}:
            return False
        return any(self.producer.counts(count, m) for m in (self.output.made, self.result))

    @property
    def can_move(self) -> bool:
        """Whether the consumer would do the same at the time of the producer's launch."""
        block = self.producer.neighbours
        between = block[block.index(self.producer.outer) + 1 : block.index(self.consumer.outer)]
        extras = [self.consumer.arguments.get(name) for name in self.function.parameters]
        allocations = map(self.producer.made_here, self.producer.arguments)
        made = {each.value for each in allocations if each}
        readers = self.producer.data_readers(self.result)
        early = [each for each in readers if each.lineno < self.consumer.outer.lineno]
        offsets = (self.output.offsets(store) for store in self.output.stores)
        return (
            all(map(self.producer.is_bookkeeping, between))
            and len(early) == (1 if self.result is self.output.made else 0)
            and (not extras or self.output.writes_only_new_tensors)
            and all(
                each is not None
                and self.producer.flow.holds_at(each, self.producer.statement)
                and self.producer.origin(each) not in {*made, self.result.value}
                for each in extras
            )
            and all(store.is_plain for store in self.output.stores if self.function.needs[1:])
            and ("offsets" not in self.function.needs or None not in offsets)
        )

    def _element(self, editor: Editor, value: ast.expr, rounded: str) -> str:
        if self.new_dtype is None:
            return rounded
        cast = self.output.subject.called(value, "cast")
        if cast and self.output.parameter in ast.unparse(cast["dtype"]):
            value = cast["input"]
        return f"{self.output.subject.text(editor, value)}.to({editor.tl('float32')})"

    def edit(self, editor: Editor) -> None:
        output = self.output
        function = self.function
        subject = self.output.subject
        helper = subject.fresh("_" + self.consumer.kernel.name.removesuffix("_kernel").strip("_"))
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
        added = []
        for old, new in names.items():
            argument = editor.excerpt(self.consumer.arguments[old])
            added.append((new, constant if old in fixed else "=None", argument))
        self.producer.add_arguments(editor, added)
        editor.remove_lines(self.consumer.outer)
        first, second = sorted((output.made, self.result), key=lambda made: made.lineno)
        if first is not second:
            editor.replace(second.value, ast.unparse(first.targets[0]))
        if (dtype := self.new_dtype) and (between := _dtype(output.made)):
            editor.replace(between, editor.excerpt(dtype))


def _fusion(output: StoredOutput) -> _Fusion | None:
    launcher = output.launcher
    module = output.subject.module
    own = launcher.arguments[output.parameter]
    later = [each for each in launcher.data_readers(output.made) if each is not own]
    site = next((s for s in module.sites if later and later[0] in ast.walk(s.call)), None)
    if site is None or site.scope is not launcher.function or site.kernel not in module.kernels:
        return None
    consumer = Launcher(module, site, module.kernels[site.kernel])
    names = [name for name, value in consumer.arguments.items() if value in later]
    if not consumer.is_plain or consumer.outer not in launcher.neighbours:
        return None
    context = replace(output.subject.context, views=(), kernel=site.kernel, is_new=False)
    functions = (_elementwise(Subject(module, consumer.kernel, context), name) for name in names)
    if (function := next(filter(None, functions), None)) is None:
        return None
    result = consumer.made_here(function.output)
    is_private = len(later) == 1 or result is output.made
    return _Fusion(output, launcher, consumer, function, result) if result and is_private else None


@rule("fuse_kernels")
def fuse_kernels(subject: Subject) -> Iterator[Match]:
    if not subject.can_change_meaning:
        return
    for fusion in filter(None, map(_fusion, outputs(subject))):
        is_alike = fusion.has_same_layout and fusion.has_usable_dtype
        if is_alike and fusion.covers_all and fusion.can_move:
            words = {"consumer": fusion.consumer.kernel.name, "tensor": fusion.output.name}
            comment = f"{subject.function.name}, and then {words['consumer']} on what it stores."
            copy = in_copy(subject, "fused", comment)
            yield Match(fusion.consumer.statement, fusion.edit, words, copy=copy)
            return
