"""splatkit export, for a neural field: its own file, or what a fitted one stands for."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from splatkit.core.errors import InputError

if TYPE_CHECKING:
    from splatkit.cli.export import Flags
    from splatkit.formats.field_file import Field

_USED = ("model", "out", "device", "json")


def export_field(model: Field, flags: Flags) -> dict[str, Any]:
    from splatkit.fields.fitted import FittedField
    from splatkit.fitting.run import DECODERS
    from splatkit.formats import write_model
    from splatkit.kernels.backend import choose_device
    from splatkit.products.whereabouts import check_coordinates, map_position

    plain = type(flags)(flags.model, flags.out)
    for name in (each.name for each in dataclasses.fields(flags) if each.name not in _USED):
        if getattr(flags, name) != getattr(plain, name):
            what = (
                f"The flags for {name}"
                if dataclasses.is_dataclass(getattr(plain, name))
                else f"--{name}"
            )
            remedy = "Leave that out; a field's size is chosen when it is trained"
            raise InputError(what.replace("_", "-"), "cannot go with a neural field", remedy)
    if isinstance(model, FittedField) and flags.out.suffix.lower() != ".safetensors":
        DECODERS[model.method](model.to(choose_device(flags.device)), flags.out)
    else:
        write_model(model, flags.out)
    position = None if isinstance(model, FittedField) else map_position([model.space.centre])
    return {
        "file": str(flags.out),
        "bytes": flags.out.stat().st_size,
        "shows_place": check_coordinates(flags.out, position),
    }
