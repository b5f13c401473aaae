"""Writes a lowered chain as a Triton kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from xeforge._edit.editor import LINE_WIDTH
from xeforge._passes.offload.chains import ChainStep, Untranslatable, fresh
from xeforge._passes.offload.lowering import HALVES, LoweredValue, Lowering, substituted

WHOLE_ROW = 1 << 14
LONGEST_ROW = 1 << 25
"""The first fits in registers. The tiles of the second fit in a grid's second axis."""
LIBRARIES = ("torch", "triton", "tl", "libdevice", "np")
_OWN = ("n", "rows", "row", "column", "at", "mask", "inside", "start")
_NEUTRAL = {"sum": "0.0", "max": 'float("-inf")', "min": 'float("inf")'}
_LONGEST_INLINE = 50


def wrapped(head: str, items: Sequence[str], tail: str = "", indent: int = 0) -> str:
    """A call or a signature, over as many lines as it needs at that indent."""
    joined = ", ".join(items)
    room = LINE_WIDTH - indent
    if len(f"{head}({joined}){tail}") <= room:
        return f"{head}({joined}){tail}"
    inner = joined if len(joined) + 4 <= room else ",\n    ".join(items) + ","
    return f"{head}(\n    {inner}\n){tail}"


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {each}" if each else "" for line in lines for each in line.split("\n")]


def _behind(
    values: Sequence[LoweredValue], *, through_reductions: bool = True
) -> Iterator[LoweredValue]:
    """Each of them, once for every use."""
    left = list(values)
    seen = set()
    for value in left:
        yield value
        if value not in seen and (through_reductions or value.role != "reduction"):
            seen.add(value)
            for position, operand in enumerate(value.operands):
                left += [operand] * max(1, value.code.count(f"_{position}"))


class Kernel:
    """Raises `Untranslatable`."""

    def __init__(self, lowered: Lowering) -> None:
        self._lowered = lowered
        self._forms = lowered.forms
        self.outputs = [step for step in lowered.chain.outputs if self._forms[step].is_array]
        self._uses = Counter(_behind([lowered.values[step] for step in self.outputs]))
        self.arrays = [step for step in lowered.arrays if lowered.values[step] in self._uses]
        self.numbers = {step: v for step, v in lowered.numbers.items() if v in self._uses}
        is_whole = (lowered.values[s].axes in (lowered.every, frozenset()) for s in self.arrays)
        # A copy to the GPU closes any gaps.
        spaced = [
            s for s in self.arrays if self._forms[s].layout == "rows" and lowered.place == "gpu"
        ]
        self.is_flat = not lowered.has_rows and all(is_whole) and not spaced
        self.loops = lowered.has_rows and lowered.shape[-1] > WHOLE_ROW
        if not self.outputs or not lowered.shape:
            raise Untranslatable("it gives no array")
        if lowered.shape[-1] > LONGEST_ROW and not self.is_flat:
            raise Untranslatable(f"its rows are longer than {LONGEST_ROW:,}")
        self.sizes = [f"size{-axis}" for axis in sorted(lowered.every - {-1})]
        self._taken = {*LIBRARIES, *_OWN, *self.sizes, "ROWS", "BLOCK", "range", "float"}
        self._names: dict[LoweredValue, str] = {}
        self.pointers = {s: fresh(f"{s.name}_ptr", self._taken) for s in self.arrays}
        self.pointers |= {
            step: fresh("out_ptr" if len(self.outputs) == 1 else f"{step.name}_ptr", self._taken)
            for step in self.outputs
        }
        self.strides = {step: fresh(f"{step.name}_stride", self._taken) for step in spaced}
        self._loads = {lowered.values[step]: step for step in self.arrays}
        self._lines: list[str] = []
        self._ready = {value: self._name(value) for value in self.numbers.values()}

    def _name(self, value: LoweredValue) -> str:
        if value not in self._names:
            usual = {"sum": "total", "max": "largest", "min": "least"}.get(value.code, "value")
            self._names[value] = fresh(value.name or usual, self._taken)
        return self._names[value]

    def _row_of(self, axes: frozenset[int]) -> str:
        """Which of an array's own rows goes with `row`."""
        leading = sorted(self._lowered.every - {-1})
        if axes >= set(leading):
            return "row"
        index = ""
        for axis in (axis for axis in leading if axis in axes):
            own = "row" + "".join(f" // size{-inner}" for inner in leading if inner > axis)
            own += f" % size{-axis}" * (axis != leading[0])
            index = f"({index}) * size{-axis} + {own}" if index else own
        return index

    def _place(self, step: ChainStep, axes: frozenset[int]) -> tuple[str, str]:
        """The addresses, and the mask."""
        pointer = self.pointers[step]
        row = self._row_of(axes)
        if not axes and step not in self.outputs:
            return pointer, ""
        if step in self.strides and row:
            start = substituted(f"{pointer} + _0 * {self.strides[step]}", {"_0": row})
            return (
                (f"{start} + column", ", mask=mask") if -1 in axes else (start, ", mask=row < rows")
            )
        if axes == self._lowered.every:
            return f"{pointer} + at", ", mask=mask"
        if axes == {-1}:
            return f"{pointer} + column", ", mask=inside"
        if -1 in axes:
            return substituted(f"{pointer} + _0 * n + column", {"_0": row}), ", mask=mask"
        return substituted(f"{pointer} + _0", {"_0": row}), ", mask=row < rows"

    def _load(self, step: ChainStep) -> str:
        (address, mask) = self._place(step, self._lowered.values[step].axes)
        dtype = self._forms[step].dtype
        widened = ".to(tl.float32)" * (dtype in HALVES) + " != 0" * (dtype == "bool")
        return f"tl.load({address}{mask}{', other=0' * bool(mask)}){widened}"

    def _loop(self, wanted: LoweredValue) -> int:
        """Starts a pass over the columns, once all that is the same for a whole row is ready."""
        for value in _behind([wanted], through_reductions=False):
            if -1 not in value.axes and (value.role != "step" or value.name):
                self._text(value)
        return len(self._lines)

    def _end_loop(self, first: int, ready: dict[LoweredValue, str]) -> None:
        body = [*self._columns("start + "), *self._lines[first:]]
        self._lines[first:] = ["for start in range(0, n, BLOCK):", *indented(body)]
        self._ready = ready

    def _reduction(self, value: LoweredValue) -> str:
        how = value.code
        (operand,) = value.operands
        first, ready = (self._loop(operand), dict(self._ready)) if self.loops else (0, {})
        masked = f"tl.where(inside, {self._text(operand)}, {_NEUTRAL[how]})"
        if how == "sum" and not self.loops:
            return f"tl.sum({masked}, 1, keep_dims=True)"
        part = fresh("partial" if self.loops else "kept", self._taken)
        if self.loops:
            both = f"tl.{how}imum({part}, {masked}, tl.PropagateNan.ALL)"
            self._lines.append(f"{part} += {masked}" if how == "sum" else f"{part} = {both}")
            self._end_loop(first, ready)
            empty = f"{part} = tl.full((ROWS, BLOCK), {_NEUTRAL[how]}, tl.{value.dtype})"
            self._lines.insert(first, empty)
        else:
            self._lines.append(f"{part} = {masked}")
        if how == "sum":
            return f"tl.sum({part}, 1, keep_dims=True)"
        nan = fresh("nan", self._taken)
        self._lines += [
            f"# tl.{how} passes over a NaN, so it is added back.",
            f"{nan} = tl.sum(tl.where({part} != {part}, {part}, 0.0), 1, keep_dims=True)",
        ]
        return f"tl.{how}({part}, 1, keep_dims=True) + {nan}"

    def _text(self, value: LoweredValue) -> str:
        """An expression for it, after the lines that this needs."""
        if value in self._ready or value.role == "literal":
            return self._ready.get(value, value.code)
        if value.role == "array":
            text = self._load(self._loads[value])
        elif value.role == "reduction":
            text = self._reduction(value)
        else:
            operands = {f"_{n}": self._text(each) for n, each in enumerate(value.operands)}
            text = substituted(value.code, operands).replace("'", '"')
            if not value.name and self._uses[value] == 1 and len(text) < _LONGEST_INLINE:
                return text
        self._lines.append(f"{self._name(value)} = {text}")
        return self._ready.setdefault(value, self._name(value))

    def _columns(self, start: str) -> list[str]:
        return [
            f"column = {start}tl.arange(0, BLOCK)[None, :]",
            "inside = column < n",
            "at, mask = row * n + column, (row < rows) & inside",
        ]

    def _store(self, step: ChainStep) -> None:
        value = self._lowered.values[step]
        loops = self.loops and -1 in value.axes
        first, ready = (self._loop(value), dict(self._ready)) if loops else (0, {})
        if value.code.endswith("float16).to(tl.float32)") and self._uses[value] == 1:
            value = value.operands[0]  # The store rounds it.
        text = self._text(value)
        (address, mask) = self._place(step, value.axes)
        self._lines.append(f"tl.store({address}, {text}{mask})")
        if loops:
            self._end_loop(first, ready)

    def _body(self) -> list[str]:
        for step in self.outputs:
            self._store(step)
        if self.is_flat:
            head = [
                "at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)",
                "mask = at < n",
            ]
        else:
            head = ["row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]"]
            start = "" if self._lowered.has_rows else "tl.program_id(1) * BLOCK + "
            head += [] if self.loops else self._columns(start)
        return head + self._lines

    def write(self, name: str) -> str:
        body = self._body()
        self.sizes = [size for size in self.sizes if any(size in line for line in body)]
        numbers = [
            self._name(value) + ": tl.float64" * (value.dtype == "float64")
            for value in self.numbers.values()
        ]
        extents = ["n"] if self.is_flat else ["rows", "n", *self.sizes, "ROWS: tl.constexpr"]
        given = [
            *self.pointers.values(),
            *numbers,
            *self.strides.values(),
            *extents,
            "BLOCK: tl.constexpr",
        ]
        return "\n".join(["@triton.jit", wrapped(f"def {name}", given, ":", 4), *indented(body)])
