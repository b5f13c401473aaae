"""Makes a draft of what a reply or an agent's file defines, with the checks that run none of it."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xeforge._analysis.index import Module, index, parameters
from xeforge._analysis.syntax import code_of
from xeforge._core.errors import Fault, XeforgeError
from xeforge._core.target import Target
from xeforge._llm import allocators, guard, parsing, pruning, splicing, wiring
from xeforge._llm.reading import Answer
from xeforge._llm.splicing import Spliced
from xeforge._passes.old_triton.respelling import respelled
from xeforge._passes.old_triton.usage import Outside


@dataclass(frozen=True)
class Edit:
    """A file's new text, and what its proposer should know of how that was made."""

    text: str
    notes: tuple[str, ...] = ()


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + ", and more" * (len(names) > 6)


@dataclass(frozen=True)
class Drafter:
    """Applies edits to one version of an operation. Its methods raise `Fault`."""

    root: Module
    """The user's code."""
    parent: Module
    editable: Collection[ast.stmt]
    """Among the parent's statements."""
    entries: Sequence[str]
    """The functions by which other code uses the operation: its launchers, or else its kernels."""
    target: Target
    encoding: str = "utf-8"
    given: Collection[str] = ()
    """Names that the edit may use, and that will be defined for it."""

    def from_reply(self, answer: Answer) -> Edit:
        return self._edit(parsing.from_reply(answer, self.parent, self.editable))

    def from_file(self, text: str) -> Edit:
        return self._edit(parsing.from_file(text))

    def _has_launcher(self, code: parsing.Code) -> bool:
        """Whether it defines a function by which the operation is called."""
        names = {*self.entries, *(entry.rpartition(".")[2] for entry in self.entries)}
        return any(names & block.functions.keys() for block in code.blocks)

    def _renames_launcher(self, spliced: Spliced) -> str:
        return (
            f"nothing calls {_listed(spliced.unused_launchers)}: other code calls "
            f"{' and '.join(map(self._heading, self.entries))}, so keep that name and launch there"
        )

    def _heading(self, entry: str) -> str:
        names = ", ".join(each.arg for each in parameters(self.parent.functions[entry]))
        return f"{entry}({names[:200]})"

    def _why_unchanged(self, code: parsing.Code, spliced: Spliced) -> Fault | None:
        """Why a reply with new code has changed nothing."""
        if code.skipped:
            return code.skipped
        entries = " and ".join(self.entries)
        if spliced.unused_launchers and not self._has_launcher(code):
            return Fault("structure", self._renames_launcher(spliced))
        if spliced.unused and not self._has_launcher(code):
            said = f"it only adds {_listed(spliced.unused)}, which nothing uses"
            return Fault("structure", f"{said}: send {entries} too, changed so as to use that")
        if spliced.fixed:
            said = f"it changes only {_listed(spliced.fixed)}, which must stay as it is"
            return Fault("structure", f"{said}: edit {entries}, or what that uses")
        if spliced.text != self.parent.text or spliced.unused:
            said = f"{entries} and all that it uses are as they were"
            return Fault("structure", f"{said}: it changes only code that nothing uses")
        return None

    def _respelled(self, text: str) -> str:
        """LLMs learned from older Tritons, with `tl.libdevice` and plain globals in kernels."""
        before = self.parent
        own = index(text).functions
        left = [
            n for n, f in before.functions.items() if n in own and code_of(f) == code_of(own[n])
        ]
        result = respelled(text, Outside(), left)
        if result == text:
            return text
        editable = set(map(before.top_level, self.editable))
        fixed = {ast.dump(node) for node in before.tree.body if node not in editable}
        return result if fixed <= set(map(ast.dump, index(result).tree.body)) else text

    def _spliced(self, code: parsing.Code) -> tuple[Spliced, str]:
        try:
            spliced = splicing.splice(self.parent, code.blocks, self.editable)
            compile(index(spliced.text).tree, "<draft>", "exec", dont_inherit=True)
            text = pruning.pruned(self.root, self._respelled(spliced.text), self.entries)
            index(text).text.encode(self.encoding)
        except UnicodeEncodeError:
            raise Fault("syntax", f"the file is {self.encoding}: use ASCII only") from None
        except (XeforgeError, SyntaxError, RecursionError) as error:
            raise Fault("structure", f"it cannot be put into the file: {error}") from None
        return spliced, text

    def _edit(self, code: parsing.Code) -> Edit:
        spliced, text = self._spliced(code)
        known = self.root.text + f"\n{self.parent.text}" * (self.parent.text != self.root.text)
        guard.check(index(known), index(spliced.text))
        if ast.dump(index(text).tree) == ast.dump(self.parent.tree):
            if fault := self._why_unchanged(code, spliced):
                raise fault
            return Edit(self.parent.text)
        is_renamed = spliced.unused_launchers and not self._has_launcher(code)
        try:
            wiring.check(self.parent, index(text), self.entries, self.given)
        except Fault as fault:
            if is_renamed:
                reason = f"{self._renames_launcher(spliced)}. As it is, {fault.reason}"
                raise Fault(fault.check, reason) from None
            raise
        lent = allocators.lent(self.root, text, self.target)
        if lent != text:
            text = pruning.pruned(self.root, lent, self.entries)
        notes = [f"Note that {self._renames_launcher(spliced)}."] if is_renamed else []
        if spliced.fixed:
            left_out = f"The changes to {_listed(spliced.fixed)} were left out"
            notes.append(f"{left_out}, since that is no part of the operation.")
        known_hints = set(wiring.hints(self.root, self.entries))
        notes += [
            each for each in wiring.hints(index(text), self.entries) if each not in known_hints
        ]
        return Edit(text, tuple(dict.fromkeys(notes)))
