"""Turns a live call into one that another process can make. It only reads the caller's tensors."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xeforge._analysis import origins
from xeforge._compat import wrappers
from xeforge._core.calls import Named, TensorSpec
from xeforge._core.paths import working_folder
from xeforge._core.results import Key
from xeforge._edit import withheld
from xeforge._execution.workload.describe import AutogradContext, Describer, Unrecordable
from xeforge._runtime import live_source
from xeforge._runtime.call_target import CallTarget
from xeforge._runtime.keys import AttributeView, Lookup
from xeforge._runtime.notices import Untunable
from xeforge._runtime.snapshot import Snapshot, is_importable
from xeforge._store.saved_calls import SavedCall, without_strings


def _describable(value: Any) -> Any:
    """The value, with each `AttributeView` turned into an object that a worker can rebuild."""
    if not isinstance(value, AttributeView):
        return value
    found = AutogradContext()
    vars(found).update({"needs_input_grad": ()}, **vars(value))
    vars(found).update({name: _describable(each) for name, each in vars(value).items()})
    return found


def _check_copy(snapshot: Snapshot) -> None:
    """A decorator's arguments are evaluated again in the copy, and may have changed since."""
    tuned = {n: c for n, each in snapshot.objects.items() if (c := wrappers.configs_of(each))}
    copy = live_source.load(snapshot.text, {}) if tuned else {}
    for name, configs in tuned.items():
        if wrappers.configs_of(copy[name]) != configs:
            raise Untunable(f"what gave {name} its configs has changed since")


def search_path() -> list[str]:
    """`sys.path` in full paths. Once the working folder has been removed, some lead nowhere."""
    is_there = working_folder()
    return [os.path.abspath(entry) for entry in sys.path if is_there or os.path.isabs(entry)]


def saved_call(
    name: str,
    snapshot: Snapshot,
    key: Key,
    lookup: Lookup,
    where: CallTarget,
    options: Mapping[str, Any],
) -> SavedCall:
    """The call with its function's source, ready to be stored and tuned."""

    def portable(path: str, leaf: Any) -> Any:
        """With no GPU, the call is saved as if its tensors and devices had been on one."""
        if isinstance(leaf, Named) and leaf.file:
            script = getattr(sys.modules["__main__"], "__file__", None) or ""
            if leaf.file == os.path.realpath(script) or not is_importable(leaf.module):
                raise Untunable(f"`{path}` is defined in the script, which a worker must not run")
        if where.index is None and isinstance(leaf, TensorSpec) and not leaf.is_array:
            return replace(leaf, on_device=True)
        return False if where.index is None and path.endswith(".host") else leaf

    _check_copy(snapshot)
    arguments, launch = lookup.describe(snapshot)
    describer = Describer()
    try:
        call = describer.call({n: _describable(value) for n, value in arguments.items()})
    except Unrecordable as error:
        raise Untunable(str(error)) from None
    texts = {file: "".join(lines) for file, lines in snapshot.file_lines.items()}
    saved = SavedCall(
        name,
        key,
        lookup.outline.shapes,
        snapshot.text,
        describer.with_values(call).map(portable),
        {n: v for n, v in options.items() if where.index is None or n not in ("target", "device")},
        search_path(),
        origins.of(snapshot.places, texts),
        launch,
    )
    return without_strings(saved, withheld.Withholder(saved.text, dict(snapshot.places)))
