"""survey.json: the `Survey` that `splatkit view` keeps beside a model, which it never rewrites."""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from splatkit.core.errors import InputError, log
from splatkit.core.files import unused_path, write_text
from splatkit.core.reading import parse_json, parsing, reading
from splatkit.core.survey import Survey

if TYPE_CHECKING:
    from splatkit.core.columns import Columns


Model = TypeVar("Model", bound="Columns")
SURVEY_NAME = "survey.json"
# In a capture whose cameras were exported at a model's scale and level.
CALIBRATION_NAME = "splatkit-calibration.json"
_RESULTS = ("model.safetensors", "scene.ply")
_INDEXES = ("lod-meta.json", "meta.json")
_SAMPLED_BYTES = 1 << 20


def survey_path(model: Path) -> Path:
    """A run shares one with its results, and any other folder with its index."""
    if model.is_dir():
        return model / SURVEY_NAME
    if model.name in (_RESULTS if _is_a_run(model.parent) else _INDEXES):
        return model.with_name(SURVEY_NAME)
    return model.with_name(f"{model.name}.{SURVEY_NAME}")


def read_survey(model: Path) -> Survey | None:
    """None where none was saved beside this model."""
    if not (path := survey_path(model)).is_file():
        return None
    try:
        with reading(path), parsing(path, "record"):
            record = parse_json(path.read_bytes())
            survey = Survey.from_record(record)
    except InputError as error:
        remedy = "Correct it, or remove it to go on without the model's scale, level and labels"
        raise InputError(path, error.cause, remedy) from error
    if record.get("model") not in (None, fingerprint(model)):
        log.warning(f"{path} is not used: it was saved for a model that has since been replaced.")
        return None
    return survey


def write_survey(model: Path, survey: Survey) -> None:
    """An earlier model's survey is set aside, since it may have been a day's work."""
    path, record = survey_path(model), survey.to_record() | {"model": fingerprint(model)}
    if path.is_file() and read_survey(model) is None:
        aside = unused_path(path.parent, f"{path.stem}-earlier", path.suffix)
        write_text(aside, path.read_text("utf-8"))
    write_text(path, json.dumps(record) + "\n")


def with_survey(model: Model, beside: Survey | None) -> Model:
    """The survey beside a model is newer than the one in it."""
    survey = model.survey if beside is None else beside
    return replace(model, survey=survey, up=survey.up or model.up)


def fingerprint(model: Path) -> str | None:
    """Tells a file from a later one of its name. A run keeps its coordinates as it trains on."""
    files, path = [model], survey_path(model)
    if path.name == SURVEY_NAME:
        files = [] if _is_a_run(path.parent) else [path.with_name(name) for name in _INDEXES]
    for file in filter(Path.is_file, files):
        with reading(file), file.open("rb") as content:
            digest = hashlib.sha256(content.read(_SAMPLED_BYTES)).hexdigest()
            return f"{file.stat().st_size}-{digest[:16]}"
    return None


def _is_a_run(folder: Path) -> bool:
    return (folder / "config.toml").is_file()
