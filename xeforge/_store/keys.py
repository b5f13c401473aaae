"""How the key of a result or a saved call is written down."""

import re

from xeforge._core.results import Key, Origin
from xeforge._edit import withheld
from xeforge._store import layouts

_TENSOR = r"\w+\[\d+\](\([\d,+*]*\))?#\d+'?(@host)?"
_PLAIN = rf"{_TENSOR}|int|int64|float|None|True|False|-?\d{{1,3}}|torch\.\w+"
_PLAIN_WORD = re.compile(rf"(\w+=({_PLAIN}|\((\d+:({_PLAIN}),?)*\))|grad|torch\.\w+)")
_OF_A_KERNEL = re.compile(r" grid\[\d\]\([\w,]*\)$")

layouts.register(Key, "Key", "source allows kind sizes target triton")
layouts.register(Origin, "Origin", "file name digest")


def storable_kind(kind: str) -> str:
    """Puts a digest in place of a launcher's strings and objects. A kernel's kind stays."""
    words = kind.split(" ")
    plain = list(filter(_PLAIN_WORD.fullmatch, words))
    if plain == words or _OF_A_KERNEL.search(kind):
        return kind
    return " ".join([*plain, withheld.marker_of(kind)])


def file_name(key: Key) -> str:
    return f"{key.source}-{layouts.checksum(layouts.as_json(key))[:24]}"
