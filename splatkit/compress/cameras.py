"""Cameras for a model that came with none.

Training leaves Gaussians that were a few pixels wide in the photos, and most of them where most
photos looked. So each camera looks at one patch of the model, from as far as the size of its
Gaussians says. Nothing here assumes one subject, one scale, or that the outside is what shows.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from splatkit.compress.contribution import coverage
from splatkit.compress.parts import placed_rows, tree_of
from splatkit.core.camera import Camera
from splatkit.core.framing import frame_model
from splatkit.core.gaussians import Gaussians
from splatkit.raster.render import render_view

_SIZE, _FOCAL = (800, 600), 640
# A small model has no detail that more pixels than this for each Gaussian would show.
_MOST_PIXELS_PER_GAUSSIAN, _LEAST_SCALE = 16, 0.1
_PATCH_ROWS, _ROWS_APART, _PATCH_COUNTS = 16, 32, (256, 16_000)
# The deviation of a patch's Gaussians on screen.
_PIXELS = 1.5, 8.0
# In those deviations: where a patch ends, and the least room that a camera needs before it.
_THICKNESS, _LEAST_ROOM = 4, 12
_DIRECTIONS, _FROM_ABOVE = 4, 0.75
_NEW_PLACES, _KNOWN_PLACES, _UNCHOSEN_EVERY = 3, 3, 8
_PREVIEW_SHRINK = 4
# The pixels that a Gaussian must cover to count as seen, and past which it shows no more.
_SEEN_PIXELS, _RESOLVED_PIXELS = 0.25, 16
_ROWS_PER_EXTRA_TRY = 1000
_FAVOUR = 1 / 3  # The share of the cameras that go to the finest patches.


def made_up_cameras(model: Gaussians, count: int, views: int, seed: int = 0) -> list[Camera]:
    """About `count`, spread as the Gaussians are, and more until each patch shows in `views`."""
    if not placed_rows(model).any():
        return [frame_model(model).camera(0, *_SIZE)]
    visitor = _Visitor(model, seed)
    total, random = len(visitor.centres), visitor.random
    # What is finest was photographed from nearest, and is likely to be what visitors come for.
    fineness = (np.median(visitor.sizes) / visitor.sizes).clip(max=4) ** 2
    shares = (1 - _FAVOUR + _FAVOUR * fineness / fineness.mean()).cumsum()
    spread = shares.searchsorted((np.arange(count) + random.random(count)) * shares[-1] / count)
    for number, patch in enumerate(random.permutation(spread)):
        # Some are taken as they come, since the choice of the others may be wrong.
        visitor.visit(patch, choose=number % _UNCHOSEN_EVERY > 0)
    for _ in range(2 * count + len(model) // _ROWS_PER_EXTRA_TRY):
        patch = int((visitor.seen + random.random(total)).argmin())
        if (before := visitor.seen[patch]) >= views:
            break
        # A patch that is buried, or too faint to count, must not take up every try.
        visitor.visit(patch, choose=False)
        if visitor.seen[patch] == before:
            visitor.seen[patch] += views / 2
    cameras = visitor.cameras or [frame_model(model).camera(0, *visitor.size)]
    return [cameras[index] for index in random.permutation(len(cameras))]


class _Visitor:
    """Gathers cameras.

    Attributes:
        centres, sizes: Of each patch, in the world, and of its Gaussians.
        seen: How many of the cameras show each patch.
    """

    def __init__(self, model: Gaussians, seed: int) -> None:
        plain = model.map_columns(Tensor.detach).with_sh_degree(0)
        self._model = plain = plain[placed_rows(model)]
        self._up, self.random = frame_model(plain).up, np.random.default_rng(seed)
        share = _MOST_PIXELS_PER_GAUSSIAN * len(model) / math.prod(_SIZE)
        scale = float(np.clip(math.sqrt(share), _LEAST_SCALE, 1))
        self.size, self._focal = [round(side * scale) for side in _SIZE], _FOCAL * scale

        tree = tree_of(plain)
        means = tree.data
        count = min(len(means), np.clip(len(means) // _ROWS_APART, *_PATCH_COUNTS))
        centres = means[tree.indices[np.arange(count) * len(means) // count]]
        gaps, self._rows = tree.query(centres, 1 + np.arange(min(len(means), _PATCH_ROWS)))
        sizes = np.median(plain.scales.amax(1).cpu().numpy()[self._rows], 1)
        # Specks are seen several at a time, and from no nearer than float32 resolves.
        least = np.maximum(gaps[:, -1] / _PATCH_ROWS, 1e-6 * np.abs(centres).max(1) + 1e-12)
        self.centres, self.sizes = centres + model.offset, np.maximum(sizes, least)

        self.cameras: list[Camera] = []
        self.seen = np.zeros(count)
        self._places = np.zeros((0, 3))
        self._times_shown = torch.zeros_like(plain.opacity_logits)

    def visit(self, patch: int, *, choose: bool) -> None:
        """Add a camera that looks at `patch`, unless there is no room for one.

        A photographer stands where much detail shows, and looks around from there. So the choice
        is among new places and those chosen before, by the detail that they show. What has
        often been shown counts less, or all would face the same way.
        """
        places = [self._new_place(patch) for _ in range(_NEW_PLACES if choose else 1)]
        places += self._known_places(patch) if choose else []
        best = None
        for place in (place for place in places if place is not None):
            camera = self._looking(place, self.centres[patch])
            small = camera.resized(*(side // _PREVIEW_SHRINK for side in self.size))
            pixels = _PREVIEW_SHRINK**2 * coverage(self._model, small)
            detail = pixels.clamp_max(_RESOLVED_PIXELS) / _RESOLVED_PIXELS
            worth = (detail / (1 + self._times_shown)).sum().item()
            if best is None or worth > best[0]:
                best = worth, place, camera, pixels, detail
        if best is not None:
            _, place, camera, pixels, detail = best
            self.cameras.append(camera)
            self.seen += pixels.cpu().numpy()[self._rows].mean(1) > _SEEN_PIXELS
            self._times_shown += detail
            self._places = np.vstack([self._places, place]) if choose else self._places

    def _new_place(self, patch: int) -> np.ndarray | None:
        """As far from the patch as its size says, or as the walls about it allow."""
        size, pixels = self.sizes[patch], math.exp(self.random.uniform(*np.log(_PIXELS)))
        wanted, best = size * max(self._focal / pixels, 2 * _LEAST_ROOM), (0.0, self._up)
        for _ in range(_DIRECTIONS):
            direction = self.random.normal(size=3)
            direction /= np.linalg.norm(direction)
            if (height := direction @ self._up) < -0.15 and self.random.random() < _FROM_ABOVE:
                direction -= 2 * height * self._up
            if (room := self._room(patch, direction, wanted)) > best[0]:
                best = room, direction
            if room > wanted / 2:
                break
        return self.centres[patch] + best[0] * best[1] if best[0] >= _LEAST_ROOM * size else None

    def _known_places(self, patch: int) -> list[np.ndarray]:
        distances = np.linalg.norm(self._places - self.centres[patch], axis=1)
        pixels = self.sizes[patch] * self._focal / distances
        fitting = np.flatnonzero((pixels > _PIXELS[0]) & (pixels < 2 * _PIXELS[1]))
        return [
            self._places[index] + 0.1 * distances[index] * self.random.normal(size=3)
            for index in self.random.permutation(fitting)[:_KNOWN_PLACES]
        ]

    @torch.no_grad()
    def _room(self, patch: int, direction: np.ndarray, most: float) -> float:
        """How far a camera can step back from the patch before something is in the way."""
        centre, near = self.centres[patch], _THICKNESS * self.sizes[patch]
        K = np.array([[64, 0, 4], [0, 64, 4], [0, 0, 1]])
        ray = Camera(self._pose(centre, direction), K, 8, 8, near=near, far=most / 0.8)
        depth = render_view(self._model, ray, depth="median").depth
        return min(most, 0.8 * depth.where(depth > 0, math.inf).median().item())

    def _looking(self, place: np.ndarray, target: np.ndarray) -> Camera:
        (width, height), distance = self.size, float(np.linalg.norm(target - place))
        K = np.array([[self._focal, 0, width / 2], [0, self._focal, height / 2], [0, 0, 1]])
        pose = self._pose(place, (target - place) / distance)
        return Camera(pose, K, width, height, near=0.05 * distance)

    def _pose(self, place: np.ndarray, forward: np.ndarray) -> np.ndarray:
        right = np.cross(forward, self._up)
        right /= np.linalg.norm(right)
        rotation = np.stack([right, np.cross(forward, right), forward])
        return np.column_stack([rotation, -rotation @ place])
