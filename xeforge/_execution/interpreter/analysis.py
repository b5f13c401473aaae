"""What can be told about a kernel from its IR, before it runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from xeforge._compat.ir import Block, Lowered, Op, Where, walk
from xeforge._execution.interpreter import formats

READS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather", "tt.atomic_load")
WRITES = ("tt.store", "tt.descriptor_store", "tt.descriptor_scatter", "tt.atomic_store")
UPDATES = ("tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce")
_MOVES = ("tt.splat", "tt.broadcast", "tt.expand_dims", "tt.trans", "tt.reshape")
_ARITHMETIC = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "math.fma")
_COMPUTES = (*_ARITHMETIC, "arith.extf", "tt.fp_to_fp", "tt.dot", "tt.reduce")
_BATCH_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class Analysis:
    """What `analyse` finds in one specialisation of a kernel."""

    read: frozenset[int]
    """The positions of the arguments through which the kernel may read."""
    written: frozenset[int]
    """The same for writes. An atomic update both reads and writes."""
    used: frozenset[int]
    """The values that some op takes."""
    spins: bool
    """Whether a loop polls memory that another program may change."""
    largest_tile: int
    lines: frozenset[Where]
    narrowings: dict[str, Op]
    """The ways in which it computes in less than float32, each with an op that does."""
    vendor_ops: frozenset[tuple[str, str, int]]
    """What not every GPU has: `fp64` or `PTX`, with its file and line."""

    @property
    def batch_size(self) -> int:
        """How many programs run together: as many as keep their largest tiles in cache."""
        return 1 if self.spins else max(1, _BATCH_ELEMENTS // self.largest_tile)


def _blocks(blocks: list[Block]) -> Iterator[Block]:
    yield from blocks
    for op in walk(blocks):
        for region in op.regions:
            yield from region


def _flows(op: Op) -> Iterator[tuple[int, int]]:
    """Pairs of values such that an address in the first may reach the second."""
    if op.name in READS + UPDATES:
        return
    if not op.regions:
        yield from ((source, result) for source in op.operands for result in op.results)
        return
    # Control flow hands values on by position, counted from the end.
    sources = [op.operands] + [b.ops[-1].operands for r in op.regions for b in r if b.ops]
    targets = [op.results] + [region[0].arguments for region in op.regions if region]
    for passed in sources:
        for received in targets:
            yield from zip(reversed(passed), reversed(received), strict=False)


def _edges(body: list[Block]) -> dict[int, list[int]]:
    edges = defaultdict(list)
    merged = [value for block in _blocks(body) if block is not body[0] for value in block.arguments]
    for op in walk(body):
        for source, result in _flows(op):
            edges[source].append(result)
        if op.successors:
            for source in op.operands:
                edges[source] += merged
    return edges


def _polls(op: Op) -> bool:
    return op.name.startswith("tt.atomic") or op.attributes.get("isVolatile") == "true"


def origin(value: int, producers: dict[int, Op]) -> Op | None:
    """The op that computed a value, looking through those that only move it about."""
    op = producers.get(value)
    while op is not None and op.name in _MOVES:
        op = producers.get(op.operands[0])
    return op


def widened_from(value: int, producers: dict[int, Op]) -> str:
    """The type that a value was converted up from, if it was."""
    op = origin(value, producers)
    if op is None or op.name not in ("arith.extf", "tt.fp_to_fp"):
        return ""
    before, after = (formats.stored(t.element).itemsize for t in (op.operand_types[0], op.types[0]))
    return op.operand_types[0].element if before < after else ""


def _rounds(op: Op, producers: dict[int, Op]) -> bool:
    """Whether the op's result is a computed value that has lost bits to a narrow type."""
    narrow = op.types[0].element
    if not formats.is_narrow(narrow) or widened_from(op.results[0], producers):
        return False
    if op.name not in ("arith.truncf", "tt.fp_to_fp"):
        return op.name in _ARITHMETIC
    source = origin(op.operands[0], producers)
    is_computed = source is not None and source.name != "arith.constant"
    return is_computed and widened_from(op.operands[0], producers) != narrow


def _narrowings(ops: list[Op]) -> Iterator[tuple[str, Op]]:
    """Each way in which the ops lose precision, but for rounding a result as it is stored."""
    producers = {result: op for op in ops for result in op.results}
    for op in ops:
        if op.name == "tt.dot" and op.operand_types[0].element == "f32":
            exact = all(widened_from(operand, producers) for operand in op.operands[:2])
            if op.number("inputPrecision", 2) == 0 and not exact:
                yield "multiplies in tf32", op
        summing = [op] if op.name == "tt.dot" else []
        if op.name in ("tt.reduce", "tt.scan", "scf.for"):
            carried = (origin(value, producers) for value in op.regions[0][0].ops[-1].operands)
            summing = [each for each in carried if each and each.name == "arith.addf"]
        for adder in summing:
            if formats.is_narrow(element := adder.types[0].element):
                yield f"accumulates in {formats.NAMES[element]}", adder
        inputs = (origin(operand, producers) for operand in op.operands if op.name in _COMPUTES)
        for producer in inputs:
            if producer is not None and _rounds(producer, producers):
                what = "an operand of tl.dot" if op.name == "tt.dot" else "an intermediate value"
                yield f"rounds {what} to {formats.NAMES[producer.types[0].element]}", producer


def _vendor_ops(ops: list[Op]) -> Iterator[tuple[str, str, int]]:
    for op in ops:
        if op.name == "tt.elementwise_inline_asm":
            yield "PTX", *op.where
        elif any(kind.element == "f64" for kind in op.types):
            yield "fp64", *op.where


@cache
def analyse(kernel: Lowered) -> Analysis:
    ops = list(walk(kernel.body))
    edges = _edges(kernel.body)
    read = set()
    written = set()
    entry = kernel.body[0]
    for position, (argument, kind) in enumerate(zip(entry.arguments, entry.types, strict=True)):
        if kind.element not in ("ptr", "desc"):
            continue
        reached = {argument}
        frontier = [argument]
        while frontier:
            fresh = set(edges[frontier.pop()]) - reached
            reached |= fresh
            frontier += fresh
        names = {op.name for op in ops if op.operands and op.operands[0] in reached}
        if names.intersection(READS + UPDATES):
            read.add(position)
        if names.intersection(WRITES + UPDATES):
            written.add(position)
    used = frozenset(value for op in ops for value in op.operands)
    loops = [walk(region) for op in ops if op.name == "scf.while" for region in op.regions]
    return Analysis(
        read=frozenset(read),
        written=frozenset(written),
        used=used,
        spins=any(_polls(op) and used.intersection(op.results) for loop in loops for op in loop),
        largest_tile=max((math.prod(t.shape) for op in ops for t in op.types), default=1),
        lines=frozenset(line for block in _blocks(kernel.body) for line in block.lines),
        narrowings=dict(_narrowings(ops)),
        vendor_ops=frozenset(_vendor_ops(ops)),
    )
