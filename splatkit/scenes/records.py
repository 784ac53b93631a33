"""Views and what they are made of, as JSON and arrays.

The record follows the dataclasses' names and fields, so renaming one changes the stored format.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np

from splatkit.core.camera import Camera
from splatkit.scenes.images import Turn
from splatkit.scenes.scene import View


class Recorder:
    """Whatever several views share is recorded once. `number_of` numbers a file."""

    def __init__(self, number_of: Callable[[Path], int]) -> None:
        self.parts: list[dict[str, Any]] = []
        self.arrays: dict[str, np.ndarray] = {}
        self._number_of, self._kinds = number_of, _kinds()
        self._known: dict[int, dict[str, Any]] = {}

    def record(self, value: Any) -> Any:
        """Raises TypeError for a class of the user's own."""
        if isinstance(value, Turn):
            return {"turn": value.value}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, tuple):
            return [self.record(each) for each in value]
        if isinstance(value, Path):
            return {"file": self._number_of(value)}
        if isinstance(value, Camera):
            matrices = {"world_to_camera": value.world_to_camera.tolist(), "K": value.K.tolist()}
            fields = (vars(value) | matrices).items()
            return {"camera": {name: each for name, each in fields if each != math.inf}}
        if id(value) not in self._known:
            self._known[id(value)] = self._stored(value)
        return self._known[id(value)]

    def _stored(self, value: Any) -> dict[str, Any]:
        if isinstance(value, np.ndarray):
            self.arrays[name := str(len(self.arrays))] = value
            return {"array": name}
        if type(value) not in self._kinds.values():
            raise TypeError(f"it has a {type(value).__name__}")
        fields = {
            field.name: self.record(own)
            for field in dataclasses.fields(value)
            if (own := getattr(value, field.name)) is not field.default
        }
        self.parts.append({"kind": type(value).__name__, "fields": fields})
        return {"part": len(self.parts) - 1}


def recorded_views(
    parts: list[dict[str, Any]], arrays: Mapping[str, np.ndarray], files: list[Path]
) -> list[View]:
    """The views among a Recorder's parts, in their order. Call it inside `reading`."""
    kinds, made = _kinds(), list[Any]()
    forms: dict[str, Callable[[Any], Any]] = {
        "turn": Turn,
        "file": files.__getitem__,
        "camera": _camera,
        "array": arrays.__getitem__,
        "part": made.__getitem__,
    }

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            ((form, content),) = value.items()
            return forms[form](content)
        return tuple(map(restored, value)) if isinstance(value, list) else value

    for part in parts:
        made.append(kinds[part["kind"]](**{n: restored(v) for n, v in part["fields"].items()}))
    return [each for each in made if isinstance(each, View)]


def _camera(fields: dict[str, Any]) -> Camera:
    for name in ("world_to_camera", "K"):
        fields = fields | {name: np.array(fields[name], float)}
    return Camera(**fields)


def _kinds() -> dict[str, type]:
    """The only classes that a record may name."""

    def within(hint: Any) -> Iterator[type]:
        others = list(get_args(hint))
        if dataclasses.is_dataclass(hint) and hint.__module__.startswith(__package__):
            assert isinstance(hint, type)
            yield hint
            own = get_type_hints(hint, localns={"Camera": Camera})
            others += [*hint.__subclasses__(), *own.values()]
        for other in others:
            yield from within(other)

    return {kind.__name__: kind for kind in within(View)}
