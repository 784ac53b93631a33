"""Cameras for a model that came with none.

Training leaves Gaussians that were a few pixels wide in the photos, and most of them where most
photos looked. So each camera looks at one patch of the model, from as far as the size of its
Gaussians says. Nothing here assumes one subject, one scale, or that the outside is what shows.
"""

from __future__ import annotations

import math
import statistics
from dataclasses import replace

import numpy as np
import scipy
import torch
from torch import Tensor

from splatkit.compress.contribution import coverage
from splatkit.compress.parts import placed_rows, tree_of
from splatkit.core.camera import Camera
from splatkit.core.framing import frame_model, guess_up
from splatkit.core.gaussians import Gaussians
from splatkit.raster.render import render_view

_SIZE, _FOCAL = (800, 600), 640
# A small model has no detail that more pixels than this for each Gaussian would show.
_MOST_PIXELS_PER_GAUSSIAN, _LEAST_SCALE = 16, 0.1
_SIZING_PATCHES, _SIZING_ROUNDS, _MOST_SUBJECTS = 256, 3, 5
_PATCH_ROWS, _ROWS_APART, _PATCH_COUNTS = 16, 32, (256, 4000)
# The deviation of a patch's Gaussians on screen.
_PIXELS = 1.5, 8.0
# In those deviations: where a patch ends, and the least room that a camera needs before it.
_THICKNESS, _LEAST_ROOM = 4, 12
_DIRECTIONS, _FROM_ABOVE = 4, 0.75
_NEW_PLACES, _KNOWN_PLACES, _UNCHOSEN_EVERY = 2, 2, 8
_LEAST_SHRINK, _MOST_PREVIEW_WIDTH, _MOST_PREVIEWED_ROWS = 4, 80, 1 << 13
# The pixels that a Gaussian must cover to count as seen, and past which it shows no more.
_SEEN_PIXELS, _RESOLVED_PIXELS = 0.25, 16
_ROWS_PER_EXTRA_TRY = 16_000
# One row of a thinned view says little, so they are judged so many at a time.
_POOLED_ROWS = 8
_FAVOUR = 1 / 3  # The share of the cameras that go to the finest patches.


def made_up_cameras(model: Gaussians, count: int, views: int, seed: int = 0) -> list[Camera]:
    """About `count` a subject, spread as the Gaussians are, and more until each is in `views`."""
    if not placed_rows(model).any():
        return [frame_model(model).camera(0, *_SIZE)]
    visitor = _Visitor(model, seed)
    total, random = len(visitor.centres), visitor.random
    count = round(count * visitor.subjects)
    # What is finest was photographed from nearest, and is likely to be what visitors come for.
    fineness = (visitor.usual_sizes / visitor.sizes).clip(max=4) ** 2
    shares = (1 - _FAVOUR + _FAVOUR * fineness / fineness.mean()).cumsum()
    spread = shares.searchsorted((np.arange(count) + random.random(count)) * shares[-1] / count)
    for number, patch in enumerate(random.permutation(spread)):
        # Some are taken as they come, since the choice of the others may be wrong.
        visitor.visit(patch, choose=number % _UNCHOSEN_EVERY > 0)
    for _ in range(2 * count + views * len(model) // _ROWS_PER_EXTRA_TRY):
        patch = int((visitor.seen + random.random(total)).argmin())
        if (before := visitor.seen[patch]) >= views:
            break
        # A patch that is buried, or too faint to count, must not take up every try.
        visitor.visit(patch, choose=False)
        if visitor.seen[patch] == before:
            visitor.seen[patch] += views / 2
    cameras = visitor.cameras or [frame_model(model).camera(0, *visitor.size)]
    return [cameras[index] for index in random.permutation(len(cameras))]


def _picture_scale(rows: float) -> float:
    share = _MOST_PIXELS_PER_GAUSSIAN * rows / math.prod(_SIZE)
    return min(max(math.sqrt(share), _LEAST_SCALE), 1)


class _Preview:
    """A model in patches of adjacent rows, drawn roughly, at a cost that its size cannot raise."""

    def __init__(self, model: Gaussians, count: int) -> None:
        self.starts = np.arange(count) * len(model) // count
        self.counts = np.diff(self.starts, append=len(model))
        self._patches = np.arange(count).repeat(self.counts)
        self._model = model
        means = model.means.cpu().double().numpy() + model.offset
        reach = 3 * model.scales.amax(1, keepdim=True).cpu().numpy()
        low = np.minimum.reduceat(means - reach, self.starts)
        high = np.maximum.reduceat(means + reach, self.starts)
        self._middles, self._radii = (low + high).T / 2, np.linalg.norm(high - low, axis=1) / 2
        self._thinned: dict[int, Gaussians] = {}

    def before(self, camera: Camera) -> tuple[Gaussians, np.ndarray, int]:
        """The patches in view, their rows' indices, and how many Gaussians a row stands for."""
        pose = camera.world_to_camera.numpy()
        x, y, z = pose[:3, :3] @ self._middles + pose[:3, 3:]
        slope = math.hypot(camera.width, camera.height) / 2 / camera.K[0, 0].item()
        in_cone = np.sqrt(x * x + y * y) - slope * z < self._radii * math.hypot(1, slope)
        in_view = in_cone & (z + self._radii > 0) & (z - self._radii < camera.far)
        # A power of two, so that thinned views take the same rows as each other.
        stride = 1 << int(self.counts @ in_view // _MOST_PREVIEWED_ROWS).bit_length()
        if stride not in self._thinned:
            some = self._model[::stride].map_columns(Tensor.contiguous)
            self._thinned[stride] = replace(some, log_scales=some.log_scales + math.log(stride) / 2)
        rows = np.flatnonzero(in_view[self._patches[::stride]])
        indices = torch.from_numpy(rows).to(self._model.device)
        shown = self._thinned[stride].map_columns(lambda column: column.index_select(0, indices))
        return shown, stride * rows, stride

    def resolved_pixels(self, camera: Camera) -> tuple[np.ndarray, np.ndarray, int]:
        """As `before`, with about each row's pixels in the camera's picture."""
        shown, rows, stride = self.before(camera)
        shrink = max(_LEAST_SHRINK, camera.width / _MOST_PREVIEW_WIDTH)
        small = camera.resized(int(camera.width / shrink), int(camera.height / shrink))
        pixels = shrink**2 / stride * coverage(shown, small).cpu().numpy()
        return np.minimum(pixels, _RESOLVED_PIXELS), rows, stride

    def patch_means(self, values: np.ndarray, rows: np.ndarray, stride: int) -> np.ndarray:
        """Of rows as `before` gives them."""
        run, total = stride * min(stride, _POOLED_ROWS), len(self._patches)
        sums = np.bincount(rows // run, values * stride, 1 + total // run)
        # Each run's sum lies evenly along its rows.
        bounds = np.append(self.starts, total) / run
        before = np.interp(bounds, np.arange(len(sums) + 1), np.append(0, sums.cumsum()))
        return np.diff(before) / self.counts


class _Visitor:
    """Gathers cameras.

    Attributes:
        centres, sizes: Of each patch, in the world, and of its Gaussians.
        usual_sizes: The median of `sizes` in the subject around each patch.
        seen: How many of the cameras show each patch.
        subjects: How many times the model holds the detail that one picture has pixels for.
    """

    def __init__(self, model: Gaussians, seed: int) -> None:
        plain, is_placed = model.map_columns(Tensor.detach).with_sh_degree(0), placed_rows(model)
        plain = plain if is_placed.all() else plain[is_placed]
        self._up, self.random = guess_up(plain), np.random.default_rng(seed)

        tree = tree_of(plain.means)
        means = tree.data
        count = min(len(means), np.clip(len(means) // _ROWS_APART, *_PATCH_COUNTS))
        self._preview = _Preview(plain[torch.from_numpy(tree.indices)], count)
        centres = means[tree.indices[self._preview.starts + self._preview.counts // 2]]
        gaps, rows = tree.query(centres, 1 + np.arange(min(len(means), _PATCH_ROWS)))
        sizes = np.median(plain.scales.amax(1).cpu().numpy()[rows], 1)
        # Specks are seen several at a time, and from no nearer than float32 resolves.
        least = np.maximum(gaps[:, -1] / _PATCH_ROWS, 1e-6 * np.abs(centres).max(1) + 1e-12)
        self.centres, self.sizes = centres + model.offset, np.maximum(sizes, least)

        # A subject is seen from as near, and as often, among others as it would be alone.
        scale = whole = _picture_scale(len(means))
        some = slice(None, None, 1 + count // _SIZING_PATCHES)
        distances = scipy.spatial.distance.cdist(centres[some], centres)
        spans = distances / self.sizes[some, None]
        for _ in range(_SIZING_ROUNDS):
            is_near = spans < _FOCAL * scale / statistics.geometric_mean(_PIXELS)
            scale = _picture_scale(np.median(is_near @ self._preview.counts))
        self.size, self._focal = [round(side * scale) for side in _SIZE], _FOCAL * scale
        self.subjects = min((whole / scale) ** 2, _MOST_SUBJECTS)
        nearest = distances.argsort(0)[: math.ceil(len(distances) / self.subjects)]
        self.usual_sizes = np.median(self.sizes[some][nearest], 0)

        self.cameras: list[Camera] = []
        self.seen, self._times_shown = np.zeros(count), np.zeros(len(means), np.float32)
        self._places = np.zeros((0, 3))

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
            pixels, rows, stride = self._preview.resolved_pixels(camera)
            worth = stride * (pixels / (1 + self._times_shown[rows])).sum()
            if best is None or worth > best[0]:
                best = worth, place, camera, pixels, rows, stride
        if best is not None:
            _, place, camera, pixels, rows, stride = best
            self.cameras.append(camera)
            self.seen += self._preview.patch_means(pixels, rows, stride) > _SEEN_PIXELS
            self._times_shown[rows] += pixels / _RESOLVED_PIXELS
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
        depth = render_view(self._preview.before(ray)[0], ray, depth="median").depth
        return min(most, 0.8 * depth.where(depth > 0, math.inf).median().item())

    def _looking(self, place: np.ndarray, target: np.ndarray) -> Camera:
        (width, height), distance = self.size, float(np.linalg.norm(target - place))
        K = np.array([[self._focal, 0, width / 2], [0, self._focal, height / 2], [0, 0, 1]])
        pose = self._pose(place, (target - place) / distance)
        return Camera(pose, K, width, height, near=0.05 * distance)

    def _pose(self, place: np.ndarray, forward: np.ndarray) -> np.ndarray:
        down = (forward @ self._up) * forward - self._up
        down /= np.linalg.norm(down)
        rotation = np.stack([np.cross(down, forward), down, forward])
        return np.column_stack([rotation, -rotation @ place])
