"""Which way is up, where the subject is, and from where it looks good. All in world coordinates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import nearest_to_lines
from splatkit.core.up import camera_axes, depths_ahead, unit, up_by_cameras, up_by_shape

_MOST_GAUSSIANS = 30_000
_MOST_CAMERAS = 128
_FIELD_OF_VIEW = math.radians(45)
_Z = np.array([0.0, 0, 1])
_WIDEST_GAP = math.radians(120)  # Between photos, for the orbit still to go all the way round.


@dataclass(frozen=True, eq=False)
class Framing:
    """An orbit about a subject. Vectors are float64 [3], and angles are in radians.

    Attributes:
        up: A unit vector.
        centre, radius: The sphere that a view on the orbit just takes in.
        front: The level unit vector from the centre towards the first view.
        elevation: Of the orbit above the centre.
        field_of_view: Across the shorter side of a picture.
        swing: How far photos reach to either side of the front; pi where they go all round.
        is_circled: Whether the cameras all look at the centre.
    """

    up: np.ndarray
    centre: np.ndarray
    radius: float
    front: np.ndarray
    elevation: float = math.radians(25)
    field_of_view: float = _FIELD_OF_VIEW
    swing: float = math.pi
    is_circled: bool = False

    @property
    def distance(self) -> float:
        return self.radius / math.sin(self.field_of_view / 2)

    def camera(self, phase: float = 0.0, width: int = 1280, height: int = 720) -> Camera:
        """The upright view at `phase` of the orbit, which closes at 1. Phase 0 is the best view.

        Where only one side was photographed, the orbit swings to and fro in front of it.
        """
        azimuth = 2 * math.pi * phase
        if self.swing < math.pi:
            azimuth = self.swing * math.sin(azimuth)
        level = math.cos(azimuth) * self.front + math.sin(azimuth) * np.cross(self.up, self.front)
        back = math.cos(self.elevation) * level + math.sin(self.elevation) * self.up
        right = np.cross(self.up, level)
        rotation = np.stack([right, np.cross(right, back), -back])
        pose = np.column_stack([rotation, -rotation @ (self.centre + self.distance * back)])
        focal = min(width, height) / 2 / math.tan(self.field_of_view / 2)
        K = np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
        return Camera(pose, K, width, height, near=0.02 * self.distance)


def frame_model(
    model: Gaussians, cameras: Sequence[Camera] = (), *, up: Sequence[float] | None = None
) -> Framing:
    """Frame a model as its `cameras` saw it, or else by its shape. `up` overrides the model's."""
    sample = model[:: len(model) // _MOST_GAUSSIANS + 1].map_columns(torch.Tensor.detach).to("cpu")
    sample = sample[sample.finite_rows()]
    if (solid := sample.opacities > 0.1).sum() >= 0.1 * len(sample):
        sample = sample[solid]
    points = sample.means.double().numpy() + model.offset
    up = model.up if up is None else up
    given = None if up is None else unit(np.asarray(up, float))
    if len(cameras):
        given = up_by_cameras(cameras, points) if given is None else given
        return _by_cameras(points, cameras[:: len(cameras) // _MOST_CAMERAS + 1], given)
    if not len(points):
        given = _Z if given is None else given
        return Framing(given, np.array(model.offset, float), 1.0, _any_level(given))
    sizes = sample.scales.amax(1).numpy()
    centre, radius = _subject(points, sizes)
    radius = max(radius, 3 * float(np.median(sizes)), 1e-20)
    if given is None:
        given = up_by_shape((points - centre) / radius, np.array(model.usual_up))
    return Framing(given, centre, radius, _any_level(given))


def _by_cameras(points: np.ndarray, cameras: Sequence[Camera], up: np.ndarray) -> Framing:
    positions, _, _, forwards = camera_axes(cameras)
    halves = [min(c.width / c.K[0, 0].item(), c.height / c.K[1, 1].item()) / 2 for c in cameras]
    field_of_view = float(np.clip(2 * np.arctan(np.median(halves)), 0.1, 1.5))

    centre = _meeting_point(positions, forwards)
    is_circled = centre is not None
    if centre is None:
        targets = positions + forwards * depths_ahead(points, positions, forwards)[:, None]
        centre = targets.mean(0)
        if np.median(forwards @ up) < -0.6:  # A survey: step back until all of it shows.
            reach = np.quantile(np.linalg.norm(targets - centre, axis=1), 0.9)
            height = np.median(np.linalg.norm(targets - positions, axis=1))
            radius = float(max(reach, height * math.sin(field_of_view / 2)))
            return Framing(up, centre, radius, _any_level(up), math.radians(45), field_of_view)

    backs = positions - centre
    distance = float(np.median(np.linalg.norm(backs, axis=1))) or 1.0
    elevation = float(np.median(np.arcsin(np.clip(unit(backs) @ up, -0.9, 0.9))))
    front, swing = _photographed_arc(backs, up)
    radius = distance * math.sin(field_of_view / 2)
    return Framing(up, centre, radius, front, elevation, field_of_view, swing, is_circled)


def _meeting_point(positions: np.ndarray, forwards: np.ndarray) -> np.ndarray | None:
    """The point that the cameras look at, if there is one."""
    if (point := nearest_to_lines(positions, forwards, 0.02)) is None:
        return None
    cosines = (unit(point - positions) * forwards).sum(1)
    return point if np.quantile(cosines, 0.25) > math.cos(math.radians(20)) else None


def _photographed_arc(backs: np.ndarray, up: np.ndarray) -> tuple[np.ndarray, float]:
    """The level direction to start from, and how far to swing to either side of it."""
    x = _any_level(up)
    y = np.cross(up, x)
    azimuths = np.arctan2(backs @ y, backs @ x)
    ordered = np.sort(azimuths)
    gaps = np.diff(ordered, append=ordered[0] + 2 * math.pi)
    start, swing = azimuths[0], math.pi
    if gaps.max() > _WIDEST_GAP:
        start = ordered[gaps.argmax()] + gaps.max() / 2 + math.pi
        swing = max(0.85 * (math.pi - gaps.max() / 2), math.radians(2))
    return math.cos(start) * x + math.sin(start) * y, float(swing)


def _subject(points: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, float]:
    """The densest clump that stands clear of its surroundings, which may be the whole model.

    Surroundings are coarser. Where much else is as fine as the clump, all of that is the subject.
    """
    fewest = len(points) // 30
    trials = points[:: len(points) // 200 + 1]
    crowding = [np.partition(np.square(points - p).sum(1), fewest)[fewest] for p in trials]
    centre, radius = trials[np.argmin(crowding)], 0.0
    for _ in range(3):
        distances = np.linalg.norm(points - centre, axis=1)
        ordered = np.sort(distances)
        # On a surface, twice the radius holds four times the points. Past a clump it gains few.
        within_twice = np.searchsorted(ordered, 2 * ordered, "right")
        stalls = within_twice <= 1.25 * np.arange(1, len(ordered) + 1)
        in_clump = distances <= 1.5 * ordered[fewest + stalls[fewest:].argmax()]
        centre, radius = _sphere_about(points[in_clump])
    is_fine = sizes <= 1.01 * np.median(sizes[in_clump])
    is_one_of_many = is_fine[~in_clump].sum() > 0.5 * is_fine[in_clump].sum()
    return _sphere_about(points[is_fine]) if is_one_of_many else (centre, radius)


def _sphere_about(points: np.ndarray) -> tuple[np.ndarray, float]:
    """It holds all but the strays."""
    centre = np.quantile(points, [0.02, 0.98], axis=0).mean(0)
    return centre, float(np.quantile(np.linalg.norm(points - centre, axis=1), 0.95))


def _any_level(up: np.ndarray) -> np.ndarray:
    """From the south where z is up; otherwise from behind COLMAP's first camera."""
    front = np.array([0.0, -1, 0] if abs(up[2]) > 0.9 else [0.0, 0, -1])
    return unit(front - (front @ up) * up)
