"""How records are stored: their names, their JSON envelope, and the digests that name files.

Users' files hold the names, so they are literals: a class or a field may be renamed in Python, and
nothing on disk changes. `tests/store/test_formats.py` checks them against files of each format.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from xeforge._core.results import Key, Origin
from xeforge._core.verdicts import Tolerance
from xeforge._edit import withheld
from xeforge._store.damaged import LaterFormat

Record = TypeVar("Record")
_TAGS: dict[type, str] = {}
_ATTRIBUTES: dict[type, dict[str, str]] = {}
"""For each class, the attribute behind each stored name."""
_TENSOR = r"\w+\[\d+\](\([\d,+*]*\))?#\d+'?(@host)?"
_PLAIN = rf"{_TENSOR}|int|int64|float|None|True|False|-?\d{{1,3}}|torch\.\w+"
_PLAIN_WORD = re.compile(rf"(\w+=({_PLAIN}|\((\d+:({_PLAIN}),?)*\))|grad|torch\.\w+)")
_OF_A_KERNEL = re.compile(r" grid\[\d\]\([\w,]*\)$")


def register(cls: type, tag: str, names: str) -> None:
    """Gives a dataclass its stored tag, and a stored name for each of its fields, in order.

    `-` stands for a field that is not stored.
    """
    _TAGS[cls] = tag
    pairs = zip(names.split(), fields(cls), strict=True)
    _ATTRIBUTES[cls] = {name: each.name for name, each in pairs if name != "-"}


def tag_of(cls: type) -> str:
    return _TAGS[cls]


def stored_fields(record: Any) -> dict[str, Any]:
    return {name: getattr(record, own) for name, own in _ATTRIBUTES[type(record)].items()}


def build(cls: type[Record], stored: Mapping[str, Any]) -> Record:
    """The inverse of `stored_fields`. A field that is missing takes its default."""
    return cls(**{_ATTRIBUTES[cls][name]: value for name, value in stored.items()})


def as_json(value: Any) -> Any:
    """Like `dataclasses.asdict`, with the stored names."""
    if is_dataclass(value):
        value = stored_fields(value)
    if isinstance(value, Mapping):
        return {name: as_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    return value


def _spelled(value: Any) -> str:
    """Like `repr`, with the stored names, and with a `StrEnum` as its string."""
    if type(value) in _TAGS:
        parts = (f"{name}={_spelled(each)}" for name, each in stored_fields(value).items())
        return f"{tag_of(type(value))}({', '.join(parts)})"
    if isinstance(value, list | tuple):
        items = ", ".join(map(_spelled, value))
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    return str.__repr__(value) if isinstance(value, str) else repr(value)


def checksum(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def seal(content: Mapping[str, Any], version: int) -> bytes:
    """A JSON document with a format number and a checksum."""
    document = {"format": version, **content}
    return (json.dumps({**document, "sha256": checksum(document)}, indent=1) + "\n").encode()


def unseal(data: bytes, latest: int) -> tuple[int, dict[str, Any]]:
    """The format and the content. Raises `ValueError`, which says what is wrong."""
    try:
        document: dict[str, Any] = json.loads(data)
        claimed, version = document.pop("sha256"), int(document["format"])
    except (ValueError, KeyError, AttributeError, TypeError, RecursionError):
        raise ValueError("it is damaged, or is not xeforge's") from None
    if version > latest:
        raise LaterFormat(version)
    if checksum(document) != claimed:
        raise ValueError("it is damaged: its checksum does not match")
    del document["format"]
    return version, document


def digest(*parts: object) -> str:
    """A short name for a stored thing. A record among the parts must be registered."""
    return hashlib.sha256(_spelled(parts).encode(errors="backslashreplace")).hexdigest()[:24]


def storable_kind(kind: str) -> str:
    """Puts a digest in place of a launcher's strings and objects. A kernel's kind stays."""
    words = kind.split(" ")
    plain = list(filter(_PLAIN_WORD.fullmatch, words))
    if plain == words or _OF_A_KERNEL.search(kind):
        return kind
    return " ".join([*plain, withheld.marker_of(kind)])


def file_name(key: Key) -> str:
    return f"{key.source}-{checksum(as_json(key))[:24]}"


register(Tolerance, "Tolerance", "precision max_error")
register(Key, "Key", "source allows kind sizes target triton")
register(Origin, "Origin", "file name digest")
