"""The work that Triton's own passes remove, so that no rewrite is credited with it."""

from __future__ import annotations

from collections.abc import Mapping

from xeforge._compat.ir import Block, Op, walk
from xeforge._execution.interpreter.analysis import READS, UPDATES, WRITES

_EFFECTS = (*WRITES, *UPDATES, "gpu.barrier", "ttg.barrier", "tt.call")


def _is_load(op: Op) -> bool:
    return op.name == "tt.load" and op.attributes.get("isVolatile") != "true"


def _is_pure(op: Op) -> bool:
    has_effects = op.name in (*READS, *_EFFECTS) or op.attributes.get("pure") == "false"
    return bool(op.results) and not op.regions and not has_effects


def _writes(op: Op) -> bool:
    inner = (each for region in op.regions for each in walk(region))
    return any(each.name in _EFFECTS for each in (op, *inner))


def _counts(op: Op) -> bool:
    """Integer arithmetic is left as it is, since the model's constants were fitted with it."""
    return _is_load(op) or (op.types[0].is_float and op.name != "arith.constant")


def _repeats(blocks: list[Block], seen: dict[object, int], same: dict[int, int]) -> list[Op]:
    """Ops that equal an earlier one. Loads do only within a block, with no write between them."""
    found = []
    for block in blocks:
        known = dict(seen)
        loads = dict[object, int]()
        for op in block.ops:
            found += [each for region in op.regions for each in _repeats(region, known, same)]
            if _writes(op):
                loads.clear()
            if _is_pure(op) or _is_load(op):
                operands = tuple(same.get(value, value) for value in op.operands)
                key = (op.name, operands, tuple(op.attributes.items()), tuple(op.types))
                first = (loads if _is_load(op) else known).setdefault(key, op.results[0])
                if first != op.results[0]:
                    same[op.results[0]] = first
                    found.append(op)
    return found


def _invariants(loop: Op) -> list[Op]:
    """A load leaves only a loop that writes nothing."""
    body = loop.regions[0][0]
    found = []
    varying = set(body.arguments)
    may_load = not _writes(loop)
    for op in body.ops:
        if (_is_pure(op) or (may_load and _is_load(op))) and varying.isdisjoint(op.operands):
            found.append(op)
        else:
            varying.update(op.results)
    return found


def spared(body: list[Block], runs: Mapping[Op, float]) -> dict[Op, float]:
    """How often each op runs that the compiler hoists out of a loop, or merges with another."""
    loops = [op for op in walk(body) if op.name == "scf.for" and op in runs]
    found = {op: min(runs[loop], runs.get(op, 0)) for loop in loops for op in _invariants(loop)}
    found |= dict.fromkeys(_repeats(body, {}, {}), 0.0)
    return {op: count for op, count in found.items() if op in runs and _counts(op)}
