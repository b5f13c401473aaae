"""Settings: flags, then `XEFORGE_*` variables, then `[tool.xeforge]` in `pyproject.toml`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from xeforge._core.choices import check_choice, nearest
from xeforge._core.errors import InputError
from xeforge._core.settings import DEVICES, STAGES, ModelSettings, Settings
from xeforge._core.triton_versions import release
from xeforge._core.verdicts import PRECISIONS, Tolerance
from xeforge._store import preferences

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_OTHER_VARIABLES = ("XEFORGE_HOME", "XEFORGE_TOOLCHAIN", "XEFORGE_MODE", "XEFORGE_BUNDLE")


class _Given(BaseModel):
    target: str | None = None
    device: str | None = None
    stages: str | list[str] = list(STAGES)
    precision: str | None = None
    max_error: Positive | None = None
    budget: Positive | None = None
    autotune: bool = True
    workload_timeout: Positive = Settings.workload_timeout
    triton_version: str | None = None
    ray: str | None = None
    patterns: str | list[Path] = []
    model: str | None = None
    candidates: PositiveInt = ModelSettings.candidates
    repairs: NonNegativeInt = ModelSettings.repairs
    max_tokens: PositiveInt = ModelSettings.max_tokens
    prompt_tokens: PositiveInt = ModelSettings.prompt_tokens
    reply_tokens: PositiveInt = ModelSettings.reply_tokens
    model_timeout: Positive = ModelSettings.timeout
    evidence: bool = ModelSettings.evidence
    ncu: bool = Settings.ncu
    keep_env: str | list[str] = []
    keep_values: bool = False
    """The store reads it for itself, since the decorator needs it too."""


def _listed(given: str | list[str]) -> list[str]:
    return [each.strip() for each in given.split(",")] if isinstance(given, str) else given


def _model(given: _Given) -> ModelSettings | None:
    if not given.model:
        return None
    limits = {"candidates", "repairs", "max_tokens", "prompt_tokens", "reply_tokens", "evidence"}
    return ModelSettings(
        given.model, timeout=given.model_timeout, **given.model_dump(include=limits)
    )


def _from_file() -> dict[str, Any]:
    path, table = preferences.table()
    for name in table:
        check_choice(
            f"setting in {path}:",
            name.replace("_", "-"),
            (n.replace("_", "-") for n in _Given.model_fields),
        )
    if isinstance(folders := table.get("patterns"), str | list):
        listed = [folders] if isinstance(folders, str) else folders
        table["patterns"] = [
            path.parent / each if isinstance(each, str) else each for each in listed
        ]
    return {name.replace("-", "_"): value for name, value in table.items()}


def _from_variables() -> dict[str, str]:
    """Only a name that looks like a slip is refused, since others may use the prefix too."""
    own = {f"XEFORGE_{name.upper()}": name for name in _Given.model_fields}
    known = [name.removeprefix("XEFORGE_") for name in (*own, *_OTHER_VARIABLES)]
    for name in (name for name in os.environ if name.startswith("XEFORGE_")):
        near = nearest(name.removeprefix("XEFORGE_"), known, 0.8)
        if near and name != f"XEFORGE_{near}":
            raise InputError(f"unknown variable {name}", f"Did you mean XEFORGE_{near}?")
    return {name: value for variable, name in own.items() if (value := os.environ.get(variable))}


def resolve(profiles: Iterable[Path] = (), gpu: int | None = None, **flags: Any) -> Settings:
    given = {name: value for name, value in flags.items() if value is not None}
    return replace(resolve_alone(_from_file() | _from_variables() | given, profiles), gpu=gpu)


def resolve_alone(values: Mapping[str, Any], profiles: Iterable[Path] = ()) -> Settings:
    """With no regard to variables or to the project's file."""
    try:
        given = _Given.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]).replace("_", "-")
        raise InputError(
            f"the setting {name} cannot be {first['input']!r}: {first['msg'].lower()}"
        ) from None
    stages = _listed(given.stages)
    for stage in stages:
        check_choice("stage", stage, STAGES)
    check_choice("device", given.device, DEVICES)
    check_choice("precision", given.precision, PRECISIONS)
    if given.precision == "exact" and given.max_error is not None:
        raise InputError("--precision exact allows no error, so it cannot go with --max-error")
    version = given.triton_version
    if version is not None and not (re.match(r"\d+\.\d+", version) and release(version) >= (3, 0)):
        raise InputError(
            f"the Triton version cannot be {version!r}", "Give one from 3.0 on, such as 3.6."
        )
    folders = given.patterns
    if isinstance(folders, str):
        folders = [Path(each) for each in folders.split(os.pathsep) if each]
    return Settings(
        target=given.target,
        device=given.device,
        stages=tuple(dict.fromkeys(stages)),
        tolerance=Tolerance(given.precision or "", given.max_error),
        budget=given.budget,
        autotune=given.autotune,
        workload_timeout=given.workload_timeout,
        triton_version=version,
        ray=given.ray,
        patterns=tuple(folder.expanduser() for folder in folders),
        model=_model(given),
        profiles=tuple(profiles),
        ncu=given.ncu,
        keep_env=tuple(_listed(given.keep_env)),
    )
