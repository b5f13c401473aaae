"""Decides which of a kernel's tile accesses can go through a descriptor, and when."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xeforge._analysis.addresses import Addresses, Point
from xeforge._analysis.flow import flow_of
from xeforge._analysis.index import Module, defaults
from xeforge._analysis.polynomials import ONE, Atom, Polynomial
from xeforge._analysis.syntax import calls_in, covers, keywords, start_of
from xeforge._analysis.tile_access import Axis, TileAccess, TileReader
from xeforge._core.evidence import LaunchView


@dataclass(frozen=True)
class DescriptorPlan:
    """How one tile access goes through a descriptor, and what a launch must test first."""

    access: TileAccess
    rows: Axis
    columns: Axis
    """The axis along which elements are neighbours."""
    conditions: tuple[Polynomial, ...]
    """The helper's rows, width, pitch and step, then its offsets."""
    place: ast.stmt
    """The descriptor is made above this statement."""

    @property
    def transposed(self) -> bool:
        return self.rows is self.access.axes[1]


def recorded(number: Polynomial, view: LaunchView) -> int:
    """The value of a polynomial for the scalars of a recorded launch."""
    return sum(f * math.prod(view.scalars.get(a.text, 0) for a in p) for p, f in number.terms)


class DescriptorPlanner:
    """Decides which of a kernel's tile accesses can go through a descriptor."""

    def __init__(self, module: Module, kernel: ast.FunctionDef, view: LaunchView) -> None:
        self.module = module
        self.kernel = kernel
        self.view = view
        self.addresses = Addresses(self.module, kernel)
        nodes = (node for each in kernel.decorator_list for node in ast.walk(each))
        keys = (key for node in nodes if isinstance(node, ast.Dict) for key in node.keys)
        later = {key.value for key in keys if isinstance(key, ast.Constant)}
        later.update(defaults(kernel), *view.declared)
        self.reader = TileReader(self.addresses, view.tensors, set(view.scalars) - later)

    def _whole_tiles(self, number: Polynomial, tile: str) -> bool:
        """Whether every term is a multiple of the tile, and so of 16 bytes."""
        size = self.reader.size_of(tile)
        for term in number.terms:
            loops = [self.addresses.loops[atom] for atom in term[0] if atom in self.addresses.loops]
            steps = any(all(n.over(size) is not None for n in (x.start, x.step)) for x in loops)
            if not steps and Polynomial((term,)).over(size) is None:
                return False
        return True

    def _conditions(self, access: TileAccess, rows: Axis, columns: Axis) -> tuple[Polynomial, ...]:
        offsets = []
        for product, factor in (access.offset + columns.start).terms:
            term = Polynomial(((product, factor),))
            if term.over(rows.stride) is None and not self._whole_tiles(term, columns.tile):
                known = [atom for atom in product if atom in self.reader.known]
                offsets.append(Polynomial.of([(known, factor)]))
        width = columns.size or rows.stride
        return (rows.size or ONE, width, rows.stride, columns.stride, *dict.fromkeys(offsets))

    def _place(self, access: TileAccess, rows: Axis, columns: Axis) -> ast.stmt | None:
        """Where to make the descriptor: outside as many loops as can be, but inside any branch."""
        atoms = rows.size.atoms | rows.stride.atoms | columns.size.atoms
        places = [access.statement]
        while isinstance(outer := self.module.parents[places[-1]], ast.For | ast.While):
            places.append(outer)
        for place in reversed(places):
            point = self.addresses.before[place]
            if base_of(access, point) and all(atom.holds_at(point.versions) for atom in atoms):
                return place
        return None

    def plan(self, access: TileAccess) -> DescriptorPlan | None:
        point = self.addresses.before[access.statement]
        element = self.view.tensors[access.pointer.text][2]
        for rows, columns in (access.axes, access.axes[::-1]):
            conditions = self._conditions(access, rows, columns)
            _, width, pitch, step, *offsets = (recorded(each, self.view) for each in conditions)
            aligned = all(n * element % 16 == 0 for n in (width, pitch, *offsets))
            if step != 1 or not aligned or not 64 <= width * element <= pitch * element:
                continue
            starts = all(a.holds_at(point.versions) for a in (rows.start + columns.start).atoms)
            if starts and (place := self._place(access, rows, columns)):
                return DescriptorPlan(access, rows, columns, conditions, place)
        return None

    def _is_cut_off(self, axis: Axis, stores: Sequence[ast.Call]) -> bool:
        """Whether every store leaves out what was computed from the indices that wrap round."""
        wanted = axis.start - axis.size
        for store in stores:
            nodes = (*store.args[2:], *keywords(store).values())
            masks = (self.addresses.at(node, self.module.statement(store)) for node in nodes)
            bounds = (bound for mask in masks if mask and mask.is_mask for bound in mask.bounds)
            if not any(bound.without_indices == wanted for bound in bounds):
                return False
        return bool(stores)

    def plans(self, lines: Sequence[int]) -> Iterator[DescriptorPlan]:
        flow = flow_of(self.module, self.kernel)
        builtin = self.module.builtin
        calls = sorted(calls_in(self.kernel), key=start_of)
        writes = [call for call in calls if builtin(call).startswith(("store", "atomic_"))]
        for call in calls:
            is_found = builtin(call) == "load" and covers(call, lines)
            access = self.reader.read(call) if is_found or builtin(call) == "store" else None
            if access is None:
                continue
            if access.stored is not None:
                # A store in a branch may be one that no recorded call reaches.
                in_branch = any(isinstance(n, ast.If) for n in self.module.enclosing(call))
                from_dot = any(builtin(n) == "dot" for n in flow.behind(access.stored))
                if in_branch or not from_dot or any(axis.wraps for axis in access.axes):
                    continue
            simple = isinstance(access.statement, ast.Assign | ast.AugAssign | ast.Expr)
            safe = all(self._is_cut_off(axis, writes) for axis in access.axes if axis.wraps)
            plan = simple and safe and self.module.is_alone(access.statement) and self.plan(access)
            if plan and not (access.stored and plan.transposed):
                yield plan


def base_of(access: TileAccess, point: Point, widen: str = "") -> str:
    """The matrix's first address, in the author's own names where those hold parts of it."""
    rest = Polynomial.single(access.pointer) + access.offset
    names: list[str] = []
    known = ((name, value) for name, value in point.values.items() if value)
    scalars = [(n, v) for n, v in known if v.is_scalar and v.number and not v.is_mask]
    scalars.sort(key=lambda pair: (-len(pair[1].number.terms), not pair[1].wide))
    for name, value in scalars:
        is_pointer = access.pointer in value.number.atoms
        if value.number in rest and (is_pointer or value.wide or not access.wide):
            rest -= value.number
            names.insert(0 if is_pointer else len(names), name)
    if access.pointer in rest.atoms or not all(a.holds_at(point.versions) for a in rest.atoms):
        return ""
    for product, factor in rest.terms:
        if access.wide and product and not any(atom.wide for atom in product):
            product = (Atom(widen.format(product[0].text), wide=True), *product[1:])
        names.append(Polynomial.of([(product, factor)]).spelled())
    return " + ".join(names)
