"""What a user has added to a model in the browser: its scale and level, marks and viewpoints.

None of it changes the model, which stays in its capture's coordinates, so cameras and checkpoints
stay valid. viewer/src/core/survey.js reads and writes the same record.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from splatkit.core.geometry import quaternion_to_matrix

Vector = tuple[float, float, float]
VERSION = 1
# The least and the most points of each kind of mark.
_POINTS = {
    "label": (1, 1),
    "point": (1, 1),
    "height": (2, 2),
    "distance": (2, 2),
    "area": (3, 1000),
}


@dataclass(frozen=True)
class Similarity:
    """Takes a point p to `scale * rotation * p + shift`. The quaternion is (w, x, y, z)."""

    scale: float = 1.0
    rotation: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0)
    shift: tuple[float, ...] = (0.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        _numbers(self.shift)
        if not (1e-12 <= self.scale <= 1e12 and np.linalg.norm(_numbers(self.rotation, 4)) > 1e-6):
            raise ValueError("a scale must be positive, and a rotation a quaternion")

    @property
    def axes(self) -> np.ndarray:
        return quaternion_to_matrix(np.array(self.rotation, np.float64))

    @property
    def matrix(self) -> np.ndarray:
        return np.vstack([np.column_stack([self.scale * self.axes, self.shift]), [0, 0, 0, 1]])

    def placed(self, points: np.ndarray) -> np.ndarray:
        return self.scale * points @ self.axes.T + self.shift


@dataclass(frozen=True)
class Calibration(Similarity):
    """From the capture's coordinates to those that users measure and export in.

    Attributes:
        scaled: a known length gave the scale.
        levelled: three points gave the level, and z is up.
        on_map: it was made on a geo-referenced model, which keeps its place. The result is then
            east, north and up, from the origin of the geo-reference.
        metres: the length of the result's unit, where known. Off a map it is a metre.
    """

    scaled: bool = False
    levelled: bool = False
    on_map: bool = False
    metres: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metres is not None and not 0 < self.metres < 1e6:
            raise ValueError(f"there is no unit of {self.metres} metres")


@dataclass(frozen=True)
class Mark:
    """A label, or the points of a measurement."""

    kind: str
    name: str
    points: tuple[Vector, ...]

    def __post_init__(self) -> None:
        least, most = _POINTS.get(self.kind, (1, 0))
        if not least <= len(self.points) <= most:
            raise ValueError(f"there is no {self.kind!r:.20} of {len(self.points)} points")


@dataclass(frozen=True)
class Viewpoint:
    """Angles are in degrees."""

    name: str
    position: Vector
    target: Vector
    up: Vector
    field_of_view: float
    roll: float

    def __post_init__(self) -> None:
        is_lens = 0 < self.field_of_view < 180 and np.isfinite(self.roll)
        if self.position == self.target or not (any(self.up) and is_lens):
            raise ValueError(f"the viewpoint {self.name!r:.40} looks nowhere")


@dataclass(frozen=True)
class Survey:
    """All places are in the capture's coordinates. An empty one is false."""

    calibration: Calibration | None = None
    marks: tuple[Mark, ...] = ()
    viewpoints: tuple[Viewpoint, ...] = ()

    def __bool__(self) -> bool:
        return self != Survey()

    def __or__(self, other: Survey) -> Survey:
        """The marks and the viewpoints of both, each once, under this one's calibration."""
        marks, views = self.marks + other.marks, self.viewpoints + other.viewpoints
        return Survey(self.calibration, tuple(dict.fromkeys(marks)), tuple(dict.fromkeys(views)))

    @property
    def up(self) -> Vector | None:
        """In the capture's coordinates, where the calibration says."""
        known = self.calibration
        return _numbers(known.axes[2]) if known and (known.levelled or known.on_map) else None

    def calibrated(self, points: np.ndarray) -> np.ndarray:
        return self.calibration.placed(points) if self.calibration else points

    def direction(self, vector: Vector) -> Vector:
        """A direction of the capture's, in calibrated coordinates."""
        if self.calibration is None:
            return vector
        return _numbers((self.calibration.axes @ vector).round(12) + 0.0)

    def moved(self, linear: np.ndarray, shift: np.ndarray) -> Survey:
        """Along with its model. Of the calibration, a scale outlasts a move that keeps lengths."""

        def place(point: Vector) -> Vector:
            return _numbers(linear @ point + shift)

        def view(old: Viewpoint) -> Viewpoint:
            up = _numbers(linear @ old.up)
            return replace(old, position=place(old.position), target=place(old.target), up=up)

        marks = tuple(replace(mark, points=tuple(map(place, mark.points))) for mark in self.marks)
        known, kept = self.calibration, None
        if known and (known.scaled or known.metres) and np.allclose(linear @ linear.T, np.eye(3)):
            kept = Calibration(known.scale, scaled=known.scaled, metres=known.metres)
        return Survey(kept, marks, tuple(map(view, self.viewpoints)))

    def to_record(self) -> dict[str, Any]:
        return {"version": VERSION} | asdict(self)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Survey:
        """Call it inside `parsing`."""
        if record["version"] != VERSION:
            raise ValueError(f"version {record['version']!r:.20} needs a newer splatkit")
        calibration = None
        if known := record["calibration"]:
            calibration = Calibration(
                float(known["scale"]),
                _numbers(known["rotation"], 4),
                _numbers(known["shift"]),
                scaled=bool(known["scaled"]),
                levelled=bool(known["levelled"]),
                on_map=bool(known["on_map"]),
                metres=known["metres"] and float(known["metres"]),
            )
        marks = tuple(
            Mark(mark["kind"], str(mark["name"]), tuple(map(_numbers, mark["points"])))
            for mark in record["marks"]
        )
        viewpoints = tuple(
            Viewpoint(
                str(view["name"]),
                *(_numbers(view[name]) for name in ("position", "target", "up")),
                *(float(view[name]) for name in ("field_of_view", "roll")),
            )
            for view in record["viewpoints"]
        )
        return cls(calibration, marks, viewpoints)

    def describe(self) -> dict[str, Any]:
        """For `splatkit info`."""
        labels = [mark.name for mark in self.marks if mark.kind == "label"]
        return {
            "calibration": self.calibration and asdict(self.calibration),
            "labels": labels,
            "measurements": len(self.marks) - len(labels) or None,
            "viewpoints": [view.name for view in self.viewpoints],
        }


def box_under(matrix: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The corners [2, 3] of the box that holds another once a 4x4 `matrix` has moved it."""
    box, linear = box.clip(-1e12, 1e12), matrix[:3, :3]
    middle, reach = linear @ box.mean(0) + matrix[:3, 3], np.abs(linear) @ np.ptp(box, axis=0) / 2
    return np.stack([middle - reach, middle + reach])


def _numbers(values: Any, count: int = 3) -> Any:
    numbers = tuple(map(float, values))
    if len(numbers) != count or not all(abs(number) < 1e30 for number in numbers):
        raise ValueError(f"{numbers!r:.60} is not {count} finite numbers")
    return numbers
