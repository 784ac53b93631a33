"""Models in and out. docs/formats.md says what each format keeps."""

from splatkit.formats.dispatch import (
    SUFFIXES,
    is_model,
    read_any,
    read_field,
    read_model,
    write_model,
)
from splatkit.formats.skz.writer import write_skz
from splatkit.formats.sog.writer import write_sog
from splatkit.formats.spz import write_spz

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
