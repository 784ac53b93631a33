"""Allowed ranges for the numeric fields of settings."""

import dataclasses
import math
from typing import Any, Literal, get_args, get_origin, get_type_hints

from splatkit.core.errors import InputError

MAX_IMAGE_SIDE = 32_768


def check_fields(settings: Any, **ranges: tuple[float, float]) -> None:
    """Check a dataclass: choices are among those typed, and numbers finite and within `ranges`.

    A number with no range of its own must not be negative.
    """
    hints = get_type_hints(type(settings))
    for field in dataclasses.fields(settings):
        name, value = field.name, getattr(settings, field.name)
        if get_origin(hints[name]) is Literal and value not in get_args(hints[name]):
            raise InputError(name, f"is {value!r}", f"Use {' or '.join(get_args(hints[name]))}")
        low, high = ranges.get(name, (0, math.inf))
        for number in value if isinstance(value, tuple) else [value]:
            if isinstance(number, int | float) and not (low <= number <= high and number < 2**63):
                wanted = f"{low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
                raise InputError(name, f"is {value}", f"Choose a finite number, {wanted}")
