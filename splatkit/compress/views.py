"""Views whose photos are a model's own renders, and cameras for a model that came with none."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch

from splatkit.core.camera import Camera
from splatkit.core.framing import Framing, frame_model
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.photo import Photo
from splatkit.methods.drawing import draw_model
from splatkit.scenes import PhotoCache, Scene, View

Item = TypeVar("Item")

_SIZE = (800, 600)
_FIELD_OF_VIEW = math.radians(50)  # Across the shorter side.
_MOST_POINTS = 30_000
# A small model has no detail that more pixels than this for each Gaussian would show.
_MOST_PIXELS_PER_GAUSSIAN = 16
_LEAST_SCALE = 0.1


@dataclass(frozen=True, eq=False)
class RenderedView(View):
    """Its photo is a render of `model`. The camera is in world coordinates."""

    source: Any = None
    model: Gaussians = field(kw_only=True)
    with_alpha: bool = False

    @property
    def nbytes(self) -> int:
        return 4 * self.camera.width * self.camera.height

    @torch.no_grad()
    def read(self) -> Photo:
        black = (0.0, 0.0, 0.0) if self.with_alpha else None
        frame = draw_model(self.model, self.camera, background=black)
        rgb, alpha = (plane.clamp(0, 1).mul(255).round() for plane in (frame.rgb, frame.alpha))
        return Photo(rgb.byte().contiguous(), alpha.byte() if self.with_alpha else None).to("cpu")


class RenderCache(PhotoCache):
    """Renders on the caller's thread, since another's launches would break a graph's capture."""

    def get(self, index: int) -> Photo:
        if isinstance(kept := self._entries.get(index), Photo):
            return kept
        view = cast(RenderedView, self._views[index])
        photo = view.read().to(view.model.device)
        if self.used_bytes + photo.nbytes <= self.limit_bytes:
            self._entries[index] = photo
            self.used_bytes += photo.nbytes
        return photo

    def prefetch(self, indices: Iterable[int]) -> None:
        """Nothing is rendered ahead."""


def rendered_views(
    model: Gaussians, cameras: Sequence[Camera], *, with_alpha: bool = False
) -> list[View]:
    return [
        RenderedView(str(index), camera, model=model, with_alpha=with_alpha)
        for index, camera in enumerate(cameras)
    ]


def scene_of(views: Sequence[View], offset: Vector = (0.0, 0.0, 0.0)) -> Scene:
    """Nothing but views, for what asks for a scene."""
    nothing = torch.zeros(0, 3)
    has_alpha = any(
        view.with_alpha if isinstance(view, RenderedView) else view.source.has_alpha
        for view in views
    )
    return Scene(Path(), "views", list(views), nothing, nothing, offset, 1.0, has_alpha)


def evenly(items: Sequence[Item], most: int, phase: int = 0) -> list[Item]:
    """Every k-th item, so that no more than `most` remain. Each `phase` picks others."""
    stride = max(1, -(-len(items) // most))
    return list(items[phase % stride :: stride])


def made_up_cameras(model: Gaussians, count: int, seed: int = 0) -> list[Camera]:
    """Views that a visitor might take: of the subject, away from it, of a detail, and from afar.

    Those from afar also protect a model whose subject was guessed wrongly.
    """
    framing, random = frame_model(model), np.random.default_rng(seed)
    rows = torch.from_numpy(random.integers(len(model), size=min(_MOST_POINTS, 10 * len(model))))
    sample = model[rows.to(model.device)].to("cpu")
    sample = sample[sample.finite_rows()]
    points = np.vstack([sample.means.double().numpy() + model.offset, framing.centre])
    pixels = _MOST_PIXELS_PER_GAUSSIAN * len(model)
    scale = float(np.clip(math.sqrt(pixels / math.prod(_SIZE)), _LEAST_SCALE, 1))
    reach = float(np.quantile(np.linalg.norm(points - framing.centre, axis=1), 0.9))
    farthest = max(1.0, 2.5 * reach / framing.distance)
    cameras = []
    for index in range(count):
        position = _near_the_orbit(framing, random)
        target = points[random.integers(len(points))]
        if index % 8 == 7:
            away = farthest ** random.uniform(0.5, 1)
            position = framing.centre + (position - framing.centre) * away
        elif index % 3 == 0:
            target = framing.centre + 0.3 * framing.radius * random.normal(size=3)
        elif index % 3 == 2:
            position = target + (position - target) * random.uniform(0.4, 0.8)
        cameras.append(_looking_at(position, target, framing.up, scale))
    return cameras


def _near_the_orbit(framing: Framing, random: np.random.Generator) -> np.ndarray:
    # Even over the sphere's area, from a little below the horizon to nearly overhead.
    azimuth, height = random.uniform(0, 2 * math.pi), random.uniform(-0.15, 0.95)
    side = np.cross(framing.up, framing.front)
    level = math.cos(azimuth) * framing.front + math.sin(azimuth) * side
    direction = math.sqrt(1 - height**2) * level + height * framing.up
    return framing.centre + framing.distance * random.uniform(0.6, 1.2) * direction


def _looking_at(position: np.ndarray, target: np.ndarray, up: np.ndarray, scale: float) -> Camera:
    distance = float(np.linalg.norm(target - position))
    forward = (target - position) / distance
    right = np.cross(forward, up)
    right /= np.linalg.norm(right)
    rotation = np.stack([right, np.cross(forward, right), forward])
    width, height = (round(side * scale) for side in _SIZE)
    focal = height / 2 / math.tan(_FIELD_OF_VIEW / 2)
    K = np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
    pose = np.column_stack([rotation, -rotation @ position])
    return Camera(pose, K, width, height, near=0.05 * distance)
