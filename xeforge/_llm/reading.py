"""Parses an LLM's reply: its code, the findings that it cites, and the stage order it wants."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xeforge._analysis.files import parse
from xeforge._core.errors import Fault, InputError

_FENCE = re.compile(r"[ \t>]*(`{3,}|~{3,})\s*([\w+-]*)[^`]*")
_PYTHON = ("", "python", "python3", "py", "triton")
_NUMBERED = re.compile(r"^ *\d+ ?[|:] ?", re.MULTILINE)
_DEFINES = re.compile(r"^[ \t]*(def|class) \w", re.MULTILINE)
_CODE_LIMIT = 200_000
_AFTER = {
    "tiles": ("algorithmic", "dtype", "fusion"),
    "persistent": ("algorithmic", "fusion"),
    "device": ("algorithmic", "dtype", "fusion", "tiles", "persistent"),
}
"""What is computed, and in which types, is settled before it is fitted to the hardware."""


@dataclass(frozen=True)
class CodeBlock:
    language: str
    text: str
    is_closed: bool


def _labelled(prose: str, labels: str) -> Iterator[str]:
    """The items on lines such as `**Cites:** F1, F2`."""
    for line in re.findall(rf"^\W*(?:{labels})\W*:(.*)", prose, re.MULTILINE | re.IGNORECASE):
        for item in re.split(r"[,;>→]| and | then ", re.sub(r"\(.*?\)", "", line)):
            yield from re.findall(r"[A-Za-z](?:[\w-]*\w)?", item)[:1]


@dataclass(frozen=True)
class Answer:
    """A reply, split into prose and fenced code."""

    prose: str
    blocks: tuple[CodeBlock, ...]

    @classmethod
    def of(cls, text: str) -> Answer:
        """Leaves out a reasoning model's `<think>` section, which may hold drafts."""
        text = text.rpartition("</think>")[2].partition("<think>")[0]
        prose = []
        blocks = []
        fence = language = ""
        inside = list[str]()
        for line in re.split(r"\r\n|\r|\n", text):
            found = _FENCE.fullmatch(line)
            if not fence and found:
                fence = found[1]
                language = found[2].lower()
                inside = []
            elif not fence:
                prose.append(line)
            elif found and found[1].startswith(fence) and not found[2]:
                blocks.append(CodeBlock(language, "\n".join(inside), True))
                fence = ""
            else:
                inside.append(line)
        if fence:
            blocks.append(CodeBlock(language, "\n".join(inside), False))
        return cls("\n".join(prose).strip(), tuple(blocks))

    @property
    def citations(self) -> list[str]:
        """Whatever it names as a finding, whether or not there is such a one."""
        groups = re.findall(r"(?<![\w\])])[\[(]((?:F\d+[, ]*)+)[\])]", self.prose)
        named = [label for group in groups for label in re.findall(r"F\d+", group)]
        named += re.findall(r"(?<![\w\])`])\[([a-z]+(?:-[a-z]+)+)\](?!\()", self.prose)
        listed = _labelled(self.prose, "cites|citations?|findings?(?: (?:cited|addressed))?")
        named += [word for word in listed if word.lower() not in ("none", "no", "n", "nothing")]
        return list(dict.fromkeys(word[:60] for word in named))

    @property
    def order(self) -> list[str]:
        return [word.lower() for word in _labelled(self.prose, "order|stages?")]

    @property
    def declines(self) -> bool:
        return not self.blocks and bool(re.search(r"\bno changes?\b", self.prose, re.IGNORECASE))

    def code(self) -> list[str]:
        """The blocks that hold definitions or imports, and not those that only show a line."""
        found = []
        for block in (each for each in self.blocks if each.language in _PYTHON):
            lines = [line for line in block.text.splitlines() if line.strip()]
            is_numbered = lines and all(map(_NUMBERED.match, lines))
            text = textwrap.dedent(_NUMBERED.sub("", block.text) if is_numbered else block.text)
            if _DEFINES.search(text) or re.match(r"\s*(import|from) \w", text):
                found.append(_checked(text + "\n"))
        if not found:
            what = "a diff" if any(b.language in ("diff", "patch") for b in self.blocks) else "none"
            reason = f"it needs a fenced Python block of whole functions, and has {what}"
            raise Fault("reply", reason)
        return found


def _checked(text: str) -> str:
    if len(text) > _CODE_LIMIT:
        raise Fault("reply", f"its code is longer than {_CODE_LIMIT:,} characters")
    try:
        tree = parse(text, "your block")
        compile(tree, "your block", "exec", dont_inherit=True)
        ast.dump(tree)
    except (InputError, SyntaxError, RecursionError) as error:
        message = str(error) if isinstance(error, InputError) else f"syntax error: {error}"
        place = re.search(r"(?:block:|line )(\d+)", message)
        quoted = text.split("\n")[int(place[1]) - 1 :][:1] if place else []
        raise Fault("syntax", message + "".join(f": {q.strip()[:200]}" for q in quoted)) from None
    return text


def ordered(stages: Sequence[str], wish: Sequence[str]) -> list[str]:
    """The stages in the order that a reply asks for, as far as their dependencies allow."""
    left = [s for s in dict.fromkeys([*wish, *stages]) if s in stages]
    found = []
    while left:
        found.append(next(s for s in left if not set(_AFTER.get(s, ())) & set(left)))
        left.remove(found[-1])
    return found
