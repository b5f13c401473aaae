"""Sums up a traced launch: its bytes, sectors and operations."""

from __future__ import annotations

import math

import numpy as np

from xeforge._compat.ir import Op, Where, walk
from xeforge._devices.interpreter import formats, trace
from xeforge._devices.interpreter.accesses import Access
from xeforge._devices.interpreter.analysis import READS, WRITES, origin, widened_from
from xeforge._devices.interpreter.launch import Prepared
from xeforge._records.calls import Array
from xeforge._records.evidence import DotUse, MemoryUse, Profile

_SECTOR, _TILE_SAMPLES, _FIRST_PROGRAMS = 32, 6, 2048
_SPECIAL = ("math.exp", "math.log", "math.sin", "math.cos", "math.sqrt", "math.rsqrt", "arith.divf")
_LIBRARY = ("math.erf", "tt.extern_elementwise", "tt.precise_divf", "tt.precise_sqrt")
_LIBRARY_OPS = 12
"""A library function is a polynomial of about this many operations."""
_INTEGER_SHARE = 0.15
"""The compiler hoists or vectorises most of the arithmetic on addresses and masks."""


def _footprint(access: Access, active: Array) -> tuple[float, float, float]:
    """Useful bytes, sector bytes and the length of a contiguous run, for the average program."""
    size, shape = formats.stored(access.element).itemsize, (len(active), *access.shape)
    addresses = np.broadcast_to(access.addresses, shape)
    mask = np.broadcast_to(True if access.mask is None else access.mask, shape)
    useful = sectors = runs = 0
    for program in np.flatnonzero(active):
        ordered = np.sort(addresses[program][mask[program]], axis=None)
        if ordered.size:
            steps = np.diff(ordered)
            useful += size * (1 + int(np.count_nonzero(steps)))
            sectors += 1 + int(np.count_nonzero(np.diff(ordered // _SECTOR)))
            runs += 1 + int(np.count_nonzero(steps > size))
    count = max(1, int(active.sum()))
    return useful / count, sectors * _SECTOR / count, useful / max(1, runs)


def _distinct(access: Access | None, count: int) -> tuple[tuple[int, int], ...]:
    if access is None:
        return ((count, count),)
    starts = np.broadcast_to(access.addresses.reshape(len(access.addresses), -1)[:, 0], count)
    firsts = np.sort(np.unique(starts, return_index=True)[1])
    sizes = [*(1 << power for power in range(4, count.bit_length())), count]
    return tuple((n, int(np.searchsorted(firsts, n))) for n in sizes)


def _dot(op: Op, makers: dict[int, Op], runs: float, in_loop: bool) -> DotUse:
    left = op.operand_types[0]
    operand = formats.NAMES.get(left.element, "fp32")
    if operand == "fp32" and op.number("inputPrecision", 2) == 0:
        operand = "tf32"
    sources = {widened_from(value, makers) for value in op.operands[:2]}
    narrow = formats.NAMES.get(sources.pop(), "") if len(sources) == 1 else ""
    batch = math.prod(left.shape[:-2])
    m, k, n = *left.shape[-2:], op.types[0].shape[-1]
    return DotUse(op.where[1], operand, m, n, k, runs * batch, in_loop, narrow)


def _words(op: Op) -> int:
    if not op.types or not op.types[0].is_float:
        return 0
    return math.prod(op.types[0].shape) * max(2, formats.stored(op.types[0].element).itemsize) // 4


def _live_words(ops: list[Op], makers: dict[int, Op], staged: set[Op]) -> int:
    """The most float data alive at once, taking the ops in order. `staged` loads skip registers."""
    last_use = {value: position for position, op in enumerate(ops) for value in op.operands}
    changes = np.zeros(len(ops) + 2)
    for position, op in enumerate(ops):
        if op.name == "scf.for":
            carried = sum(math.prod(kind.shape) for kind in op.types if kind.is_float)
            changes[position] += carried
            changes[position + sum(1 for _ in walk(op.regions[0]))] -= carried
        elif (
            op.results and op.name not in trace.FREE and origin(op.results[0], makers) not in staged
        ):
            end = last_use.get(op.results[0], position)
            # A product that is added to an accumulator goes straight into it.
            adds = op.name == "tt.dot" and ops[end].name in ("arith.addf", "scf.yield")
            if not adds and ops[end].name != "scf.yield":
                changes[position] += _words(op)
                changes[end] -= _words(op)
    return int(np.cumsum(changes).max())


def _memory_use(
    op: Op,
    tiles: trace.Trace,
    first: trace.Trace,
    runs: float,
    feeds_dot: bool,
    block_pointers: set[Where],
) -> MemoryUse:
    access, active = tiles.accesses[op]
    buffer = tiles.memory.find(int(access.addresses.flat[0]))
    useful, sectors, run = _footprint(access, active)
    return MemoryUse(
        line=op.where[1],
        kind="load" if op.name in READS else "store" if op.name in WRITES else "atomic",
        argument=buffer.name if buffer else "",
        runs=runs,
        tile_bytes=math.prod(access.shape) * formats.stored(access.element).itemsize,
        useful_bytes=useful,
        sector_bytes=sectors,
        run_bytes=run,
        buffer_bytes=buffer.storage.size if buffer else 0,
        distinct=_distinct(first.accesses.get(op, (None,))[0], len(first.programs)),
        in_loop=op in tiles.loops,
        feeds_dot=feeds_dot,
        described="descriptor" in op.name or op.where in block_pointers,
    )


def _operations(runs: dict[Op, float], makers: dict[int, Op]) -> tuple[float, float, float]:
    """Element operations of the plain units, the special function units, and those for fp64."""
    plain = special = double = 0.0
    for op, each in runs.items():
        source = origin(op.operands[-1], makers) if op.operands else None
        accumulates_dot = op.name == "arith.addf" and source is not None and source.name == "tt.dot"
        if accumulates_dot or op.name.startswith(("scf.", "tt.dot", "tt.trans", "tt.reshape")):
            continue
        work, kinds = each * trace.elements(op), op.types + op.operand_types
        if any(kind.element == "f64" for kind in kinds):
            double += work
        elif op.name.startswith(_SPECIAL + _LIBRARY):
            special += work
            plain += work * (_LIBRARY_OPS if op.name in _LIBRARY else 1)
        else:
            plain += work * (1 if any(kind.is_float for kind in kinds) else _INTEGER_SHARE)
    return plain, special, double


def profile(prepared: Prepared) -> Profile:
    count = math.prod(prepared.grid)
    given = (prepared.kernel, prepared.arguments, prepared.grid)
    tiles = trace.trace(*given, trace.spread(count, _TILE_SAMPLES))
    counts = trace.trace(*given, trace.spread(count, 256), corner=True)
    first = trace.trace(*given, np.arange(min(count, _FIRST_PROGRAMS)), corner=True)
    ops = list(walk(prepared.kernel.body))
    makers = {result: op for op in ops for result in op.results}
    runs = {op: float(each.mean()) for op, each in counts.runs.items()}
    dots = [op for op in runs if op.name == "tt.dot"]
    operands = {origin(value, makers) for op in dots for value in op.operands[:2]}
    staged = {op for op in operands if op is not None and op.name in READS}
    feeding = staged | {origin(op.operands[0], makers) for op in operands if op and op.operands}

    memory = [
        _memory_use(
            op, tiles, first, runs.get(op, 0.0), op in feeding, prepared.kernel.block_pointers
        )
        for op in tiles.accesses
    ]
    computing = {op: each for op, each in runs.items() if op not in counts.accesses}
    plain, special, double = _operations(computing, makers)
    load = sum((each * trace.elements(op) for op, each in counts.runs.items()), np.zeros(1))
    return Profile(
        programs=count,
        memory=tuple(memory),
        dots=tuple(_dot(op, makers, runs[op], op in counts.loops) for op in dots),
        plain_ops=plain,
        special_ops=special,
        double_ops=double,
        instructions=sum(runs.values()),
        reductions=sum(each for op, each in runs.items() if op.name in ("tt.reduce", "tt.scan")),
        loop_trips=sum(
            {counts.loops[op]: runs[op] for op in counts.accesses if op in counts.loops}.values()
        ),
        imbalance=float(load.max() / max(load.mean(), 1)),
        live_words=_live_words(ops, makers, staged),
    )
