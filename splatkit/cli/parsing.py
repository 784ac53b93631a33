"""Flags from typed dataclasses."""

import contextlib
import dataclasses
import io
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeVar

import tyro

from splatkit.core.errors import InputError

Flags = TypeVar("Flags")


def parse(flags: type[Flags], command: str, arguments: Sequence[str]) -> Flags:
    """Tyro would cut an InputError from a dataclass's own checks down to its subject."""
    arguments, complaints = list(arguments), io.StringIO()
    while ("--up", "-y") in (pairs := list(pairwise(arguments))):  # It would pass for a flag.
        at = pairs.index(("--up", "-y"))
        arguments[at : at + 2] = ["--up=-y"]
    try:
        with contextlib.redirect_stderr(complaints):
            return tyro.cli(flags, prog=f"splatkit {command}", args=arguments)
    except SystemExit as stop:
        cause = stop.__context__
        while cause and not isinstance(cause, InputError):
            cause = cause.__context__
        if cause is None:
            raise
        complaints.truncate(0)
        raise cause from None
    finally:
        sys.stderr.write(complaints.getvalue())


def given_settings(parsed: Any, arguments: Sequence[str], prefix: str = "") -> dict[str, Any]:
    """The fields of `parsed` that `arguments` set, nested like it.

    A flag must win over a config file even where it repeats the default.
    """
    names = {word.partition("=")[0].replace("_", "-") for word in arguments}
    given = {}
    for name, value in vars(parsed).items():
        flag = name.replace("_", "-")
        if dataclasses.is_dataclass(value):
            if nested := given_settings(value, arguments, f"{prefix}{flag}."):
                given[name] = nested
        elif names & {f"--{prefix}{flag}", f"--{prefix}no-{flag}"}:
            given[name] = value
    return given


def keywords(flags: Any, arguments: Sequence[str]) -> dict[str, Any]:
    """A command's flags for its Python function. Of a run's own capture, only those given win."""
    found: dict[str, Any] = {}
    for name, value in vars(flags).items():
        if name in ("options", "budget", "edits", "page"):  # Their flags have no prefix.
            found |= vars(value)
        elif name != "json":
            found[name] = vars(value) if dataclasses.is_dataclass(value) else value
    return found | {"capture": given_settings(flags.capture, arguments, "capture.")}
