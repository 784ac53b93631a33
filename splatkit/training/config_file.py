"""Settings to and from TOML, and the presets that ship in `configs/`."""

from __future__ import annotations

import dataclasses
import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from splatkit.core.errors import InputError
from splatkit.core.files import write_text
from splatkit.core.resources import resource_folder
from splatkit.scenes.text import read_text
from splatkit.training.config import Config

VERSION = 1
# Each setting that release 0.1 did not store, with the value under which its runs trained.
RELEASE_VALUES = {
    "capture": {"test_by": "photo", "seed_from_test": True, "downscale_from": "photo"},
}
_LARGEST_FILE = 1_000_000
_BARE_VALUE = re.compile(r"^(\s*[\w.-]+\s*=\s*)([\w.+-]+)(?=[ \t]*(?:#|$))", re.MULTILINE)
Settings = TypeVar("Settings")


def preset_names() -> list[str]:
    return sorted(path.stem for path in resource_folder("configs").glob("*.toml"))


def read_config(source: str | os.PathLike[str], base: Config) -> Config:
    """`base` with the settings of a preset or a file laid over it."""
    name = os.fspath(source)
    is_preset = isinstance(source, str) and name in preset_names()
    path = resource_folder("configs") / f"{name}.toml" if is_preset else Path(name)
    if not path.is_file():
        remedy = f"Pass a TOML file or one of {', '.join(preset_names())}"
        raise InputError(name, "is neither a preset nor a file", remedy)
    if path.stat().st_size > _LARGEST_FILE:
        raise InputError(path, "is too large for a config file", "Pass a run's config.toml")
    text = read_text(path)
    try:
        values = _parse(text)
    except (ValueError, RecursionError) as error:
        remedy = "Correct it; text needs quotes, and a Windows path single ones"
        raise InputError(path, f"is not valid TOML: {error}", remedy) from error
    if (version := values.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        cause = f"has version {version!r}, and this splatkit reads version {VERSION}"
        raise InputError(path, cause, "Upgrade splatkit")
    try:
        return with_changes(base, values)
    except InputError as error:
        raise InputError(path, f"{error.subject} {error.cause}", error.remedy) from error


def read_stored_config(path: Path) -> Config:
    """The settings that a run began with, which no later default may change."""
    return read_config(path, with_changes(Config(), RELEASE_VALUES))


def write_config(config: Config, path: Path) -> None:
    import tomli_w

    text = tomli_w.dumps({"version": VERSION} | dataclasses.asdict(config))
    # A path that is not valid Unicode cannot be TOML; --scene then gives it again.
    write_text(path, text.encode("utf-8", "replace").decode())


def with_changes(settings: Settings, changes: Mapping[str, Any], prefix: str = "") -> Settings:
    """A copy of a settings dataclass. A nested one takes a mapping, or a whole new instance."""
    current, changed = vars(settings), {}
    for given, value in changes.items():
        name = given.replace("-", "_")
        if name not in current:
            near = difflib.get_close_matches(name, current, 1)
            remedy = f"Use {near[0]} if that was meant" if near else f"Use {', '.join(current)}"
            raise InputError(prefix + given, "is not a setting", remedy)
        changed[name] = _converted(prefix + name, value, current[name])
    return type(settings)(**(current | changed))


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        # Values such as .5, 5., 007 or True are plain in meaning but not TOML. Quoted, they are.
        return tomllib.loads(_BARE_VALUE.sub(r'\1"\2"', text.replace("\N{NO-BREAK SPACE}", " ")))


def _converted(name: str, value: Any, like: Any) -> Any:
    """`value` in the type of `like`. Numbers may be quoted, and whole ones written as 7e3."""
    if dataclasses.is_dataclass(like):
        if isinstance(value, Mapping):
            return with_changes(like, value, f"{name}.")
        if isinstance(value, type(like)):
            return value
        raise InputError(name, f"is {value!r}", "Give it as a table of settings")
    if isinstance(like, tuple):
        if isinstance(value, list | tuple) and len(value) == len(like):
            return tuple(_converted(name, item, like[0]) for item in value)
        raise InputError(name, f"is {value!r}", f"Give a list of {len(like)} numbers")
    if isinstance(like, bool):
        if str(value).lower() in ("true", "false"):
            return str(value).lower() == "true"
        raise InputError(name, f"is {value!r}", "Use true or false")
    if name == "blocks" and type(value) is int:  # A count, or the word auto.
        return str(value)
    if isinstance(like, str):
        if isinstance(value, str | os.PathLike) and "\0" not in str(value):
            return os.fspath(value)
        raise InputError(name, f"is {value!r}", "Give it as text, in quotes")
    return _number(name, value, whole=isinstance(like, int))


def _number(name: str, value: Any, whole: bool) -> int | float:
    try:
        if isinstance(value, bool) or (whole and not float(value).is_integer()):
            raise ValueError
        return (value if isinstance(value, int) else int(float(value))) if whole else float(value)
    except (TypeError, ValueError, OverflowError):
        remedy = "Use a whole number" if whole else "Use a number, with a point for decimals"
        raise InputError(name, f"is {value!r}", remedy) from None
