"""Models in and out. docs/formats/models.md says what each format keeps."""

from typing import TYPE_CHECKING, Any

from splatkit.core.lazy import lazy_attribute
from splatkit.formats.dispatch import (
    SUFFIXES,
    is_model,
    read_any,
    read_field,
    read_model,
    write_model,
)
from splatkit.formats.spz import write_spz

if TYPE_CHECKING:
    from splatkit.formats.skz.writer import write_skz
    from splatkit.formats.sog.writer import write_sog

__all__ = [
    "SUFFIXES",
    "is_model",
    "read_any",
    "read_field",
    "read_model",
    "write_model",
    "write_skz",
    "write_sog",
    "write_spz",
]
_HOMES = {"write_skz": "splatkit.formats.skz.writer", "write_sog": "splatkit.formats.sog.writer"}


def __getattr__(name: str) -> Any:
    return lazy_attribute(__name__, name, _HOMES)
