"""Rewrites every web that can be, in one file or across several."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Mapping

from xeforge._analysis.blocks.forms import MAKE, is_none
from xeforge._analysis.blocks.routines import Definition, Program, Routine
from xeforge._analysis.index import Module
from xeforge._analysis.syntax import body_of
from xeforge._edit.block_survey import Survey, is_alone, replacement
from xeforge._edit.editor import Editor
from xeforge._passes.blocks.layout import Layout, Signs
from xeforge._passes.blocks.statements import UNUSED, CodeWriter


class _Function:
    """The edits to one function."""

    def __init__(self, editor: Editor, routine: Routine, every: list[Layout], signs: Signs) -> None:
        self.editor = editor
        self.routine = routine
        self.layouts = [layout for layout in every if routine in layout.web.routines]
        self.writer = CodeWriter(editor, routine, [layout.web for layout in self.layouts], signs)

    def companions(self, layout: Layout, name: str) -> list[str]:
        return [self.writer.names.companion(layout.web, name, c) for c in layout.companions]

    def _fill_in(self, layout: Layout, each: Definition) -> None:
        """Sets companions where a name holds no block pointer, since they are passed on anyway."""
        statement = each.statement
        filler = "None" if is_none(each.value) else UNUSED
        lines = [f"{name} = {filler}" for name in self.companions(layout, each.name)]
        used = {node for _, node in layout.web.uses if node.id == each.name}
        if statement is self.routine.function:
            first = body_of(self.routine.function)[0]
            self.editor.insert_above(first, "\n".join(lines))
        elif not used.isdisjoint(ast.walk(statement)):
            pass  # As in `p += step`: it has them already.
        elif is_alone(self.editor, statement):
            self.editor.insert_below(statement, "\n".join(lines))
        else:
            self.editor.wrap(statement, "", "".join(f"; {line}" for line in lines))

    def _across_calls(self, layout: Layout) -> None:
        web = layout.web
        uses = {node for _, node in web.uses}
        for node in (node for own, node in (*web.returned, *web.received) if own is self.routine):
            texts = ["None" if is_none(node) else UNUSED] * len(layout.companions)
            if isinstance(node, ast.Name) and (node in uses or isinstance(node.ctx, ast.Store)):
                texts = self.companions(layout, node.id)
            self.editor.wrap(node, "", "".join(f", {text}" for text in texts))
        for each in web.others if web.is_passed_on and layout.companions else ():
            if each.routine is self.routine:
                self._fill_in(layout, each)

    def _signatures(self, functions: Mapping[Routine, _Function]) -> None:
        """Companions come last and have defaults, so a call with plain pointers stays as it is."""
        parameters: list[str] = []
        arguments: dict[ast.Call, list[str]] = defaultdict(list)
        for layout, each in ((x, each) for x in self.layouts for each in x.web.passed):
            names = functions[each.invocation.callee].companions(layout, each.parameter)
            if each.invocation.callee is self.routine:
                parameters += [f"{name}=None" for name in names]
            if each.invocation.caller is self.routine:
                pairs = zip(names, self.companions(layout, each.argument.id), strict=True)
                arguments[each.invocation.call] += [f"{name}={value}" for name, value in pairs]
        if parameters:
            self.editor.add_parameters(self.routine.function, list(dict.fromkeys(parameters)))
        for call, texts in arguments.items():
            self.editor.append_items([*call.args, *call.keywords], texts)

    def _discard(self, statement: ast.stmt) -> None:
        """Removes a statement whose block pointer nothing uses."""
        block = self.routine.module.block_of(statement)
        if all(isinstance(each, ast.Expr) for each in block):
            self.editor.replace(statement, "pass")
        else:
            self.editor.remove_lines(statement)

    def write(self, program: Program, functions: Mapping[Routine, _Function]) -> None:
        routine = self.routine
        writer = self.writer
        makes = {
            make.target.statement: (layout, make)
            for layout in self.layouts
            for make in layout.web.makes
            if make.target.routine is routine
        }
        lines = dict(writer.made(makes, routine.function.body, {}))
        discarded = []
        for layout in self.layouts:
            web = layout.web
            for move in (each for each in web.moves if each.target.routine is routine):
                lines[move.target.statement] = writer.moved(layout, move)
            for access in (each for each in web.accesses if each.routine is routine):
                writer.mask_access(program, layout, access)
            discarded += [statement for own, statement in web.discarded if own is routine]
            self._across_calls(layout)
        self._signatures(functions)
        for statement, own in lines.items():
            self.editor.replace(statement, replacement(self.editor, statement, own))
        for statement in discarded:
            self._discard(statement)
        for node, text in writer.changes.items():
            is_kept = routine.module.statement(node) not in (*lines, *discarded)
            if is_kept and isinstance(node, ast.expr):
                self.editor.replace(node, text)


def _without_dead_imports(before: Module, text: str) -> str:
    """Triton 3.9 does not export these names, so importing one is an error in itself."""
    gone = {
        name
        for name, meaning in before.imports.items()
        if meaning.startswith("triton.") and meaning.endswith((f".{MAKE}", ".advance"))
    }
    if not gone:
        return text
    editor = Editor(module := Module(text))
    read = {n.id for n in module.parents if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
    for statement in module.tree.body:
        match statement:
            case ast.Assign([ast.Name(name)]) if name in gone - read:
                editor.remove_lines(statement)
            case ast.ImportFrom(_, aliases):
                doomed = [each for each in aliases if (each.asname or each.name) in gone - read]
                if doomed == aliases:
                    editor.remove_lines(statement)
                elif doomed:
                    editor.remove_items(aliases, doomed)  # type: ignore[arg-type]
    return editor.result()


def migrate(found: Survey) -> dict[str, str]:
    """The new text of each file that changes."""
    webs = [web for web in found.webs if not web.problem]
    routines = [r for r in found.program.routines if any(r in web.routines for web in webs)]
    makes = [make for web in found.webs for make in web.makes]
    signs = {r: Signs(r, (make for make in makes if make.target.routine is r)) for r in routines}
    layouts = [Layout(web, signs) for web in webs]
    editors = {path: Editor(found.program.modules[path]) for path in {r.path for r in routines}}
    functions = {r: _Function(editors[r.path], r, layouts, signs[r]) for r in routines}
    for function in functions.values():
        function.write(found.program, functions)
    return {path: _without_dead_imports(e.module, e.result()) for path, e in editors.items()}
