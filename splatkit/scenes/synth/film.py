"""Anti-aliased photos of a world, and the sparse points that a solve of them would find."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from splatkit.scenes.synth.rays import Array, Hits, Shot, World, dot, length, srgb

RAYS_AT_ONCE = 200_000
_EDGE_CONTRAST = 0.09
# With the centre, five places of which no two share a row or column: level edges get five shades.
_SUBPIXELS = np.array([[0.1, 0.3, 0.7, 0.9], [0.7, 0.1, 0.9, 0.3]])
_TRACK_LENGTH = 8
_NOISE_PIXELS = 0.3
_SHOTS_AT_ONCE = 64


@dataclass(frozen=True, eq=False)
class Picture:
    """Planes [H, W] of one photo.

    Attributes:
        rgb: [H, W, 3] in sRGB from 0 to 1. For a cut-out, premultiplied by `alpha`.
        alpha: the share of each pixel that is not the backdrop.
        depth: camera z at the pixel's centre.
        contrast: the largest difference from a neighbouring pixel.
    """

    rgb: Array
    alpha: Array
    depth: Array
    contrast: Array


def photograph(world: World, shots: Sequence[Shot], cut_out: bool = False) -> list[Picture]:
    """One ray for each pixel, then four more where the picture changes quickly.

    The shots have one size. Their rays are traced together, as small batches waste time.
    """
    height, width = shots[0].height, shots[0].width

    def planes(hits: Hits) -> Array:
        alpha = (~hits.backdrop).astype(np.float32)
        return np.vstack([srgb(hits.colour) * (alpha if cut_out else 1), alpha, hits.distance])

    y, x = np.indices((height, width), np.float32).reshape(2, -1) + 0.5
    origins, directions = joined([shot.rays(x, y) for shot in shots])
    image = _sample(world, origins, directions, planes).reshape(5, len(shots), height, width)
    contrast = _contrast(image[:4])

    edges = contrast > _EDGE_CONTRAST
    finer = []
    for shot, edge in zip(shots, edges, strict=True):
        rows, columns = np.nonzero(edge)
        x, y = columns[:, None] + _SUBPIXELS[0], rows[:, None] + _SUBPIXELS[1]
        finer.append(shot.rays(x.ravel(), y.ravel()))
    samples = _sample(world, *joined(finer), planes)
    image[:4, edges] = (image[:4, edges] + samples[:4].reshape(4, -1, 4).sum(-1)) / 5

    directions = directions.reshape(3, len(shots), height, width)
    return [
        Picture(
            rgb=np.moveaxis(image[:3, index], 0, -1),
            alpha=image[3, index],
            depth=image[4, index] * dot(directions[:, index], shot.rotation[2].astype(np.float32)),
            contrast=contrast[index],
        )
        for index, shot in enumerate(shots)
    ]


def _contrast(planes: Array) -> Array:
    padded = np.pad(planes, [(0, 0), (0, 0), (1, 1), (1, 1)], mode="edge")
    down = np.abs(np.diff(padded[..., 1:-1], axis=2)).max(0)
    across = np.abs(np.diff(padded[..., 1:-1, :], axis=3)).max(0)
    return np.max([down[:, 1:], down[:, :-1], across[..., 1:], across[..., :-1]], axis=0)


def joined(rays: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    origins, directions = zip(*rays, strict=True)
    return np.hstack(origins), np.hstack(directions)


def _sample(
    world: World, origins: Array, directions: Array, planes: Callable[[Hits], Array]
) -> Array:
    samples = np.empty((5, directions.shape[1]), np.float32)
    for start in range(0, directions.shape[1], RAYS_AT_ONCE):
        batch = slice(start, start + RAYS_AT_ONCE)
        samples[:, batch] = planes(world.shade(origins[:, batch], directions[:, batch]))
    return samples


@dataclass(frozen=True, eq=False)
class Cloud:
    """Points [N, 3] with 8-bit colours [N, 3], and their M sightings, sorted by shot."""

    points: Array
    colours: Array
    errors: Array  # mean reprojection error in pixels, [N]
    shot_of: Array
    point_of: Array
    pixels: Array  # [M, 2]

    def seen_by(self, shot: int) -> slice:
        return slice(*np.searchsorted(self.shot_of, [shot, shot + 1]))

    def of_shots(self, shots: Sequence[int]) -> Cloud:
        """The points that these shots see, with both renumbered. `shots` is sorted."""
        rows = np.isin(self.shot_of, shots)
        kept, point_of = np.unique(self.point_of[rows], return_inverse=True)
        sightings = np.searchsorted(shots, self.shot_of[rows]), point_of, self.pixels[rows]
        return Cloud(self.points[kept], self.colours[kept], self.errors[kept], *sightings)


def pick_features(
    shot: Shot, picture: Picture, count: int, keep_backdrop: bool, random: np.random.Generator
) -> Array:
    """Rows of a surface point and its colour, [N, 6], mostly where the photo has detail."""
    appeal = np.minimum(picture.contrast, 0.1) + 0.02
    priority = random.exponential(size=appeal.shape) / appeal
    usable = np.flatnonzero(keep_backdrop | (picture.alpha == 1))
    chosen = usable[np.argsort(priority.ravel()[usable])[:count]]
    rows, columns = np.divmod(chosen, shot.width)
    origins, directions = shot.rays(columns + 0.5, rows + 0.5)
    forward = np.einsum("i,in->n", shot.rotation[2], directions)
    points = origins + directions * (picture.depth[rows, columns] / forward)
    return np.hstack([points.T, picture.rgb[rows, columns]])


def match_features(
    world: World, shots: Sequence[Shot], features: Sequence[Array], random: np.random.Generator
) -> Cloud:
    """Keep the features of each shot that another nearby shot really sees, and add noise."""
    positions = np.array([shot.position for shot in shots])
    subjects = [own[:, :3].sum(0) / max(len(own), 1) for own in features]
    outlooks = np.hstack([positions, subjects])
    neighbours = np.asarray(KDTree(outlooks).query(outlooks, min(_TRACK_LENGTH, len(shots)))[1])
    found = np.vstack(features)
    starts = np.cumsum([0, *map(len, features)])
    sightings = []
    for first in range(0, len(shots), _SHOTS_AT_ONCE):
        candidates = []
        for index in range(first, min(first + _SHOTS_AT_ONCE, len(shots))):
            own = np.arange(starts[index], starts[index + 1])
            for other in neighbours[index]:
                inside = own[shots[other].project(found[own, :3].T)[1]]
                candidates.append(np.stack([np.full(len(inside), other), inside]))
        pairs = np.hstack(candidates)
        sightings.append(pairs[:, _unblocked(world, positions[pairs[0]].T, found[pairs[1], :3].T)])
    shot_of, point_of = np.hstack(sightings)

    track_lengths = np.bincount(point_of, minlength=len(found))
    matched = track_lengths >= 2
    order = np.argsort(shot_of, kind="stable")
    order = order[matched[point_of[order]]]
    shot_of, point_of = shot_of[order], (np.cumsum(matched) - 1)[point_of[order]]
    ranges = length((found[:, :3] - np.repeat(positions, np.diff(starts), axis=0)).T)[matched]
    true = found[matched, :3]
    points = (
        true + random.normal(size=true.shape) * (_NOISE_PIXELS * ranges / shots[0].focal)[:, None]
    )

    pixels, misses = np.empty((len(order), 2)), np.empty(len(order))
    colours = np.round(found[matched, 3:] * 255).astype(np.uint8)
    cloud = Cloud(points, colours, np.empty(len(points)), shot_of, point_of, pixels)
    for index, shot in enumerate(shots):
        rows = cloud.seen_by(index)
        pixels[rows] = shot.project(true[point_of[rows]].T)[0].T
        misses[rows] = np.hypot(*(shot.project(points[point_of[rows]].T)[0] - pixels[rows].T))
    cloud.errors[:] = np.bincount(point_of, misses, len(points)) / track_lengths[matched]
    return cloud


def _unblocked(world: World, origins: Array, targets: Array) -> Array:
    ranges = length(targets - origins)
    directions = ((targets - origins) / ranges).astype(np.float32)
    return np.abs(world.distance(origins.astype(np.float32), directions) - ranges) < 2e-3 * ranges
