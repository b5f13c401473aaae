"""Makes a pattern of an accepted edit: advice for an LLM, or a template if it is local."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

from xeforge._analysis.index import index
from xeforge._analysis.syntax import first_line
from xeforge._backends import GPUS
from xeforge._core import private
from xeforge._core.calls import Call, Operation, TensorSpec
from xeforge._core.errors import InputError
from xeforge._core.target import Target
from xeforge._edit import changes
from xeforge._llm import structure
from xeforge._llm.generalising import generalise
from xeforge._passes.pattern import Form, Pattern, Provenance
from xeforge._passes.rule import RewriteContext, Subject
from xeforge._store.layouts import digest
from xeforge._worker.env_filter import redacted

_GIVEN = ("import torch", "import triton", "import triton.language as tl")
_LABELLED = re.compile(r"\W*(cites|order)\W*:", re.IGNORECASE)
_LONGEST_WHY = 1200
_LONGEST_TITLE = 80
_LIMITS = (
    "An LLM wrote this for one kernel, where it was verified. Nothing shows that it holds "
    "elsewhere, so each use is verified and judged afresh.\n"
)


def _argument(value: object, family: str, source: str) -> str | None:
    if type(value) is str:
        return repr(value) if private.may_be_shown(value, source) else None
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    if not isinstance(value, TensorSpec) or not value.is_float or "8" in value.dtype:
        return None
    layout = f'{value.shape}, {value.strides}, dtype=torch.{value.dtype}, device="{family}"'
    return f"torch.empty_strided({layout}).normal_()"


def _run(operation: Operation, family: str, source: str) -> str:
    """A call like the smallest recorded one, if that takes only floats and plain values."""
    entry = operation.entry
    call = min(operation.calls, key=Call.elements)
    given = {name: _argument(value, family, source) for name, value in call.arguments.items()}
    if entry.site is not None or not entry.function.isidentifier() or None in given.values():
        return ""
    return "".join([f"{entry.function}(\n", *(f"    {n}={v},\n" for n, v in given.items()), ")\n"])


@dataclass(frozen=True)
class Lesson:
    """An LLM's accepted edit to one operation, with the reason that it gave."""

    before: str
    after: str
    operation: Operation
    file: str
    target: Target
    stage: str
    prose: str
    finding: str
    is_lossy: bool
    origin: Provenance

    def _example(self, text: str) -> str:
        module = index(text)
        needed = structure.needed(module, [self.operation], self.file)
        around = {n for node in needed for n in (node, *module.enclosing(node))}
        tops = [statement for statement in module.tree.body if statement in around]
        imports = [ast.unparse(n) for n in tops if isinstance(n, ast.Import | ast.ImportFrom)]
        head = sorted((line for line in imports if line not in _GIVEN), reverse=True)
        code = (n for n in tops if not isinstance(n, ast.Import | ast.ImportFrom))
        parts = [head, *(module.lines[first_line(n) - 1 : n.end_lineno] for n in code)]
        texts = ("".join(line.rstrip("\r\n") + "\n" for line in part) for part in parts if part)
        return redacted("\n\n".join(texts))

    def advice(self) -> Pattern:
        lines = (line for line in self.prose.splitlines() if not _LABELLED.match(line))
        why = "".join(filter(str.isprintable, " ".join(" ".join(lines).split())))[:_LONGEST_WHY]
        title = re.split(r"(?<=\w)[.:](?: |$)", why)[0][:_LONGEST_TITLE]
        before = self._example(self.before)
        after = self._example(self.after)
        return Pattern(
            name=f"learned-{digest(before, after)[:8]}",
            title=title or f"An edit to {self.operation.name}",
            stage=self.stage,
            targets=(self.target.family,),
            finding=self.finding or "learned",
            loses_precision=self.is_lossy,
            why=why or "The LLM gave no reason.",
            limits=_LIMITS,
            before=before,
            after=after,
            run=_run(self.operation, self.target.family, self.before),
            example_target=self.target.name if self.target.sources else "",
            learned=self.origin,
        )

    def _forms(self, context: RewriteContext) -> tuple[Sequence[Form], str]:
        old = index(self.before)
        new = index(self.after)
        forms = list[Form]()
        definitions = list[str]()
        for name in sorted(changes.edited_functions(old, new) & old.functions.keys()):
            if old.functions[name] in old.reachable(old.named({context.kernel})):
                subjects = (Subject(each, each.functions[name], context) for each in (old, new))
                own, defined = generalise(*subjects)
                forms += own
                definitions.append(defined)
        return list(dict.fromkeys(forms)), "\n\n\n".join(dict.fromkeys(filter(None, definitions)))

    def template(self, context: RewriteContext) -> tuple[Pattern, str] | None:
        """The edit as a template, if it is local, and the unverified source that this makes."""
        forms, definitions = self._forms(context) if self.stage != "port" else ((), "")
        if not forms:
            return None
        name = f"learned-{digest([(f.match, f.replace) for f in forms], self.is_lossy)[:8]}"
        written = " ".join([*(form.replace for form in forms), definitions])
        vendors = "|".join(f"{gpu.family}|{gpu.vendor.lower()}" for gpu in GPUS.values())
        is_portable = not re.search(rf"inline_asm|\.({vendors})\b", written)
        family = self.target.family
        advice = self.advice()
        fields = advice.model_dump() | {
            "name": name,
            "finding": name,
            "message": f"an LLM found a faster way to write this ({advice.title})",
            "targets": (family, *(other for other in GPUS if other != family))
            if is_portable
            else (family,),
            "forms": forms,
            "definitions": f"{definitions}\n" if definitions else "",
        }
        try:
            text = Pattern.model_validate(fields).propose(self.before, context)
            pattern = Pattern.model_validate(fields | {"after": self._example(text)})
        except InputError:
            return None
        return (pattern, text) if text != self.before else None
