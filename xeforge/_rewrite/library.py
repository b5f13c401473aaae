"""The pattern library: one file a pattern, each naming the rule that applies it."""

from __future__ import annotations

import tomllib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from xeforge._rewrite import port_host, port_kernels
from xeforge._rewrite.descriptors import describe_tiles
from xeforge._rewrite.dot_operands import narrow_dot_operands
from xeforge._rewrite.occasion import Occasion
from xeforge._rewrite.tile_order import group_tile_order
from xeforge._source.edits import Editor
from xeforge._source.index import index

Rule = Callable[[Editor, Occasion], None]
"""Makes its edits for the findings at some lines, but none that it cannot show to be safe."""
_RULES: dict[str, Rule] = {
    rule.__name__: rule
    for rule in (
        *(narrow_dot_operands, group_tile_order, describe_tiles),
        *(port_kernels.use_portable_libdevice, port_kernels.replace_ptx, port_kernels.narrow_fp64),
        *(port_host.follow_tensors, port_host.switch_options, port_host.respell_grf_mode),
    )
}


class Pattern(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    title: str
    stage: str
    targets: tuple[Literal["cuda", "xpu"], ...]
    finding: str
    rule: str = ""
    searches: tuple[str, ...] = ()
    """In place of a rule, the settings that a search may change: `tiles`, or options by name."""
    retune: bool = False
    """Whether it changes which settings are best, so that it is also judged after a search."""
    loses_precision: bool = False
    """If so, it is tried only under `--precision` or `--max-error`."""
    guidance: str = ""
    """The vendor's current advice that agrees, so that an older compiler's evidence counts."""
    why: str
    limits: str
    before: str
    after: str

    def edit(self, editor: Editor, occasion: Occasion) -> None:
        if occasion.lines:
            _RULES[self.rule](editor, occasion)

    def propose(self, text: str, occasion: Occasion) -> str:
        """The source with the rule applied, which may be the same source."""
        editor = Editor(index(text))
        self.edit(editor, occasion)
        return editor.result()


@cache
def patterns() -> list[Pattern]:
    packaged = Path(__file__).parent / "patterns"
    folder = packaged if packaged.is_dir() else Path(__file__).parents[2] / "patterns"
    return [
        Pattern(name=path.stem, **tomllib.loads(path.read_text(encoding="utf-8")))
        for path in sorted(folder.glob("*.toml"))
    ]
