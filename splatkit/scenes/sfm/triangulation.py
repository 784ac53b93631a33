"""Points for a capture whose cameras are known."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import scipy

from splatkit.core.errors import InputError, log
from splatkit.scenes.finder import view_name
from splatkit.scenes.identity import content_digest
from splatkit.scenes.sfm.backend import colmap, in_parallel
from splatkit.scenes.sfm.features import Descriptors, detect, posed_pairs, sample
from splatkit.scenes.sfm.store import cached

if TYPE_CHECKING:
    from splatkit.scenes.scene import View

_MEGAPIXELS = 0.8
_FEATURES = 2048
_MIN_PARALLAX = np.radians(1.5)
# Of the longer side. Loose on purpose: poor cameras must show as large errors, not as few points.
_TOLERANCE = 0.01
_MIN_TOLERANCE_PIXELS = 4
_COLOUR_SIDE = 400
_RESULT = "points.npy"


def triangulate(views: Sequence[View]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Match features between nearby views and intersect their rays. The cameras stay fixed.

    Returns points [N, 3] in the cameras' coordinates, colours [N, 3] from 0 to 1, and each
    point's mean reprojection error [N] in pixels. N is 0 where nothing matches.
    """
    views = [view for view in views if view.camera.lens == "pinhole"]

    def build(folder: Path, scratch: Path) -> None:
        np.save(folder / _RESULT, _triangulate(views, Descriptors(scratch)))

    rows = np.zeros((0, 7))
    if len(views) >= 2:
        rows = np.load(cached("points", [content_digest(views).encode()], build) / _RESULT)
    return rows[:, :3].copy(), rows[:, 3:6].astype(np.float32), rows[:, 6].copy()


def retriangulate(model: Path, views: Sequence[View]) -> tuple[np.ndarray, np.ndarray]:
    """A solve's points and colours as these views' photos alone give them, from its own matches."""
    solved = colmap().Reconstruction(model)
    images = {view_name(image.name): image for image in solved.images.values()}

    def sightings(view: View) -> np.ndarray:
        """Rows of a point's id, the origin and direction of its ray, and its colour."""
        lens, features = view.source.lens, images[view.photo_name].get_observation_points2D()
        seen = np.reshape([(*feature.xy, feature.point3D_id) for feature in features], (-1, 3))
        try:
            photo = view.source.photo.decode(with_alpha=False, least_side=_COLOUR_SIDE)
        except InputError:
            return np.zeros((0, 10))  # Training names it when it gets there.
        turn = view.camera.world_to_camera.numpy()[:3, :3]
        turn = view.face.rotation.T @ turn if view.face else turn
        origins = np.tile(view.camera.position.numpy(), (len(seen), 1))
        colours = sample(photo, seen[:, :2] * photo.shape[1] / lens.width) / 255
        return np.hstack([seen[:, 2:], origins, lens.rays(*seen.T[:2]) @ turn, colours])

    photos = list({view.photo_name: view for view in views}.values())
    photos = [view for view in photos if view.photo_name in images]  # A clip has further frames.
    rows = np.vstack([np.zeros((0, 10)), *in_parallel("Reading colours", sightings, photos)])
    _, tracks, counts = np.unique(rows[:, 0], return_inverse=True, return_counts=True)
    points, parallax = _nearest(rows[:, 1:4], rows[:, 4:7], tracks, np.ones(len(rows)))
    colours = _sums(tracks, rows[:, 7:], len(counts)) / counts[:, None]
    fixed = (counts >= 2) & (parallax > _MIN_PARALLAX)
    return points[fixed], colours[fixed]


def _visible(view: View) -> np.ndarray:
    """Colours [H, W, 3] followed by a plane that is 0 where the photo does not count."""
    photo = view.read()
    weight = np.full(photo.rgb.shape[:2], 255, np.uint8)
    for plane in (photo.alpha, photo.mask):
        weight = weight if plane is None else np.minimum(weight, plane.numpy())
    return np.dstack([photo.rgb.numpy(), weight])


def _triangulate(views: Sequence[View], descriptors: Descriptors) -> np.ndarray:
    def find_features(index: int) -> np.ndarray:
        try:
            image = _visible(views[index])
        except InputError as error:
            log.warning("%s", error)
            image = np.zeros((1, 1, 4), np.uint8)
        pixels, described = detect(image[..., :3], _MEGAPIXELS, _FEATURES)
        values = sample(image, pixels)
        counts = values[:, 3] > 127
        descriptors[index] = described[counts]
        return np.hstack([pixels, values[:, :3] / 255], dtype=np.float32)[counts]

    colmap()
    log.info("Triangulating points from %d photos", len(views))
    features = list(in_parallel("Finding features", find_features, range(len(views))))
    starts = np.cumsum([0, *map(len, features)])
    rays = _Rays(views, np.repeat(np.arange(len(views)), np.diff(starts)), np.vstack(features))

    def consistent_matches(pair: tuple[int, int]) -> np.ndarray:
        links = descriptors.match(pair) + starts[list(pair)]
        tracks = np.repeat(np.arange(len(links)), 2)
        points, _ = rays.intersect(links.ravel(), tracks, np.ones(len(tracks)))
        fits = rays.misses(links.ravel(), points[tracks]) < rays.tolerances[list(pair)].max()
        return links[fits.reshape(-1, 2).all(1)]

    pairs = posed_pairs(rays.centres, rays.rotations[:, 2])
    matches = in_parallel("Matching photos", consistent_matches, pairs)
    links = np.vstack([np.zeros((0, 2), int), *matches])
    return _fitted_tracks(rays, links) if len(links) else np.zeros((0, 7))


def _fitted_tracks(rays: _Rays, links: np.ndarray) -> np.ndarray:
    seen, nodes = np.unique(links.ravel(), return_inverse=True)
    graph = scipy.sparse.coo_array(
        (np.ones(len(links)), (nodes[::2], nodes[1::2])), shape=(len(seen),) * 2
    )
    count, tracks = scipy.sparse.csgraph.connected_components(graph, directed=False)
    tolerance, weights = rays.tolerances[rays.views[seen]], np.ones(len(seen))
    for _ in range(4):  # A wrong match joins two tracks; reweighting lets the larger one win.
        points, parallax = rays.intersect(seen, tracks, weights)
        misses = rays.misses(seen, points[tracks])
        weights = 1 / (1 + np.minimum(misses / tolerance, 100) ** 2)

    fits = misses < tolerance
    sightings = np.bincount(tracks[fits], minlength=count)
    values = np.column_stack([rays.features[seen, 2:], misses])[fits]
    means = _sums(tracks[fits], values, count) / np.maximum(sightings, 1)[:, None]
    rows = np.hstack([points * rays.unit + rays.origin, means])
    return rows[(sightings >= 2) & (parallax > _MIN_PARALLAX)]


def _nearest(
    origins: np.ndarray, directions: np.ndarray, tracks: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The point nearest to each track's rays, and roughly the angle between those rays."""
    count = tracks.max(initial=-1) + 1
    across = weights[:, None, None] * (np.eye(3) - directions[:, None] * directions[..., None])
    matrices = _sums(tracks, across, count) + 1e-12 * np.eye(3)
    points = np.linalg.solve(matrices, _sums(tracks, across @ origins[..., None], count))
    spreads = np.linalg.eigvalsh(matrices)
    return points[..., 0], 2 * np.sqrt(np.abs(spreads[:, 0] / spreads[:, 2]))


def _sums(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, *values.shape[1:]))
    np.add.at(sums, groups, values)
    return sums


class _Rays:
    """Every feature as a ray, in coordinates where the cameras are about 1 from the origin."""

    def __init__(self, views: Sequence[View], view_of: np.ndarray, features: np.ndarray) -> None:
        cameras = [view.camera for view in views]
        poses = np.array([camera.world_to_camera.tolist() for camera in cameras])
        centres = np.linalg.inv(poses)[:, :3, 3]
        self.origin = centres.mean(0)
        self.unit = float(np.linalg.norm(centres - self.origin, axis=1).mean()) or 1.0
        self.centres, self.rotations = (centres - self.origin) / self.unit, poses[:, :3, :3]
        self.projections = np.array([camera.K.tolist() for camera in cameras]) @ self.rotations
        self.unprojections = np.linalg.inv(self.projections)
        sides = np.array([max(camera.width, camera.height) for camera in cameras])
        self.tolerances = np.maximum(_TOLERANCE * sides, _MIN_TOLERANCE_PIXELS)
        self.views, self.features = view_of, features

    def intersect(
        self, rays: np.ndarray, tracks: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        views = self.views[rays]
        pixels = np.column_stack([self.features[rays, :2], np.ones(len(rays))])
        directions = np.einsum("nij,nj->ni", self.unprojections[views], pixels)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        return _nearest(self.centres[views], directions, tracks, weights)

    def misses(self, rays: np.ndarray, points: np.ndarray) -> np.ndarray:
        """How many pixels from each ray's feature a point is seen; infinite behind the camera."""
        views = self.views[rays]
        seen = np.einsum("nij,nj->ni", self.projections[views], points - self.centres[views])
        offsets = seen[:, :2] / np.maximum(seen[:, 2:], 1e-9) - self.features[rays, :2]
        return np.where(seen[:, 2] > 1e-6, np.linalg.norm(offsets, axis=1), np.inf)
