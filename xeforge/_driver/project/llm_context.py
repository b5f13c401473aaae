"""What an LLM is told of the codebase around one piece of it, most important first."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from xeforge._analysis.files import split_lines
from xeforge._backends import TRITON_PACKAGES
from xeforge._core import private
from xeforge._core.calls import Call, Named
from xeforge._driver.project.codebase import Codebase
from xeforge._driver.project.inventory import Node

_MOST_LINES = 40
_MOST_CALLERS = 4
_MOST_DEFINITIONS = 12
_SWITCH = re.compile(r"""(?:environ(?:\.get)?|getenv)\s*[(\[]\s*["'](\w+)["']""")
_PIN = re.compile(
    rf"(?<![\w-])({'|'.join(TRITON_PACKAGES)}|torch|numpy)"
    r"""\s*([<>=~!]=?[\w.*+]+(?:\s*,\s*[<>=~!]=?[\w.*]+)*)"""
)
_PINNING = ("pyproject.toml", "setup.py", "setup.cfg", "requirements*.txt")


def _code(project: Codebase, node: Node) -> str:
    lines = project.inventory.definitions[node].lines
    source = split_lines(project.source(node[0]).text)
    return "".join(source[max(lines.start - 1, 0) : lines.stop - 1])


def _quoted(project: Codebase, title: str, node: Node) -> str:
    lines = _code(project, node).splitlines()
    more = ["    ..."] if len(lines) > _MOST_LINES else []
    return "\n".join([f"### {title}, in {project.shown(node[0])}", *lines[:_MOST_LINES], *more])


def _pins(folder: Path) -> Iterator[str]:
    for each in (folder, *folder.parents[:2]):
        for file in (file for name in _PINNING for file in each.glob(name) if file.is_file()):
            yield from map("".join, _PIN.findall(file.read_text(errors="replace")))
        if (each / ".git").exists():
            return


def _switches(project: Codebase, nodes: Iterable[Node]) -> Iterator[str]:
    """A value is shown only if it is a flag or the like, or the code names it."""
    code = "".join(_code(project, node) for node in nodes)
    for name in sorted(set(_SWITCH.findall(code))):
        value = project.recording.process.environ.get(name)
        if value is None:
            yield f"{name} is not set"
        elif private.may_be_shown(value, code):
            yield f"{name} = {value!r}"
        else:
            yield f"{name} is set"


def describe_surroundings(
    project: Codebase, path: str, used: set[Node], calls: Sequence[Call], figures: str
) -> list[str]:
    """`used` is its part of the graph, of which the LLM already sees what is in `path`."""
    known = project.inventory.definitions
    ran = (node for call in calls for node in call.stack if node in known and node not in used)
    callers = list(dict.fromkeys(ran))[:_MOST_CALLERS]
    named = (leaf for call in calls for _, leaf in call.leaves() if isinstance(leaf, Named))
    types = [node for leaf in named if (node := (leaf.file, leaf.qualname)) in known]
    near = {each for node in callers for each in project.inventory.graph.successors(node)}
    data = sorted(n for n in {*used, *near} if known[n].kind == "data" and n[0] != path)
    helpers = sorted(n for n in used if n[0] != path and known[n].kind in ("jit", "function"))
    shown_data = list(dict.fromkeys(types + data))[:_MOST_DEFINITIONS]
    pins = ", ".join(dict.fromkeys(_pins(project.walk.folder)))
    switches = "; ".join(_switches(project, {*used, *callers, *data}))
    return [
        f"- {figures}",
        *([f"- The project pins {pins}"] if pins else []),
        *([f"- Environment switches: {switches}"] if switches else []),
        *(_quoted(project, "Called by", node) for node in callers),
        *(_quoted(project, "Uses", node) for node in helpers[:_MOST_DEFINITIONS]),
        *(_quoted(project, "Data", node) for node in shown_data),
    ]
