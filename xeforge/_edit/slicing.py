"""Cuts a script down to what a replay needs: its definitions and its set-up."""

from __future__ import annotations

import ast
import copy

from xeforge._analysis.index import (
    Module,
    bound,
    bound_by,
    is_main_block,
    loaded,
    loaded_by,
    mentioned,
    own_nodes,
)

DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SET_UP = ("sys.path", "os.environ", "triton.set_", "triton.knobs", "torch.set_", "torch.backends")


def _flatten(statements: list[ast.stmt]) -> list[ast.stmt]:
    """The statements, with those that hold definitions opened up."""
    flat: list[ast.stmt] = []
    for statement in statements:
        if _is_container(statement):
            for block in _blocks(statement):
                flat += _flatten(block)
        else:
            flat.append(statement)
    return flat


def _is_container(statement: ast.stmt) -> bool:
    holds = any(isinstance(node, DEFINITIONS) for node in own_nodes(statement))
    return isinstance(statement, ast.If | ast.Try) and (holds or is_main_block(statement))


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    blocks = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
    return blocks + [handler.body for handler in getattr(statement, "handlers", [])]


def _sets_up(module: Module, statement: ast.stmt) -> bool:
    """Whether it changes a setting of Python's or of a library's, or patches one."""
    return any(
        module.dotted(node).startswith(_SET_UP)
        or (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and loaded(node) <= set(module.imports)
        )
        for node in ast.walk(statement)
    )


def changed(statement: ast.stmt) -> set[str]:
    """The names that a statement binds, or whose objects it may change."""
    roots = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            roots |= loaded(node.value)
        match node:
            case ast.Expr(ast.Call(ast.Attribute(owner))):
                roots |= loaded(owner)
    return bound(statement) | roots


def _read_at_import(module: Module, definitions: list[ast.stmt]) -> set[str]:
    """The names that kernels read, or that are read while the definitions are being made."""
    names = loaded_by(module.jitted)
    for node in definitions:
        for part in (node, *(node.body if isinstance(node, ast.ClassDef) else [])):
            header = copy.copy(part)
            if isinstance(header, ast.FunctionDef | ast.ClassDef):
                header.body = []
            names |= loaded(header)
    conditions = [n for n in own_nodes(module.tree) if isinstance(n, ast.If) and _is_container(n)]
    return names | loaded_by(node.test for node in conditions)


def drop_workload(module: Module, kernels: set[str], wanted: set[str], recorded: Module) -> None:
    """Removes from the tree the top-level statements that a replay of `wanted` does not need.

    A statement that `recorded` does not have is part of an edit, so it stays unless it launches.
    """
    known = {ast.dump(statement) for statement in _flatten(recorded.tree.body)}
    launching = module.reaching(kernels | set(module.kernels))
    work = {part for name in launching for part in name.split(".")}
    statements = _flatten(module.tree.body)
    definitions: list[ast.stmt] = [s for s in statements if isinstance(s, DEFINITIONS)]
    needed = loaded_by(module.reachable({*wanted, *launching})) | _read_at_import(
        module, definitions
    )
    needed |= {site.kernel for site in module.sites} | set(module.wrappers) | kernels | wanted
    imported = bound_by(s for s in definitions if isinstance(s, ast.Import | ast.ImportFrom))
    sites = {site.call for site in module.sites}

    def launches(statement: ast.stmt) -> bool:
        calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
        return any(call in sites or mentioned(call.func) & work for call in calls)

    kept: set[ast.stmt] = set(definitions)
    others = [s for s in statements if s not in kept and not launches(s)]
    while fresh := [
        s
        for s in others
        if s not in kept
        and (changed(s) & needed - imported or _sets_up(module, s) or ast.dump(s) not in known)
    ]:
        kept.update(fresh)
        needed |= loaded_by(fresh)
    # What was computed from a launch is gone, and so is whatever was computed from that.
    missing: set[str] = set()
    for statement in statements:
        if statement in kept and (
            isinstance(statement, DEFINITIONS) or not loaded(statement) & missing
        ):
            missing -= bound(statement)
        else:
            kept.discard(statement)
            missing |= bound(statement) - bound_by(kept)

    def prune(block: list[ast.stmt]) -> None:
        for position, statement in enumerate(block):
            if _is_container(statement):
                for inner in _blocks(statement):
                    prune(inner)
            elif statement not in kept:
                block[position] = ast.copy_location(ast.Pass(), statement)

    prune(module.tree.body)
    module.tree.body = [s for s in module.tree.body if not isinstance(s, ast.Pass)]
