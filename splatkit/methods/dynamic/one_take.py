"""Seeds for what moves in one camera's video, from optical flow.

A pixel moves by itself if no point that stands still explains its track through the nearby frames.
One camera cannot tell how far away such a thing is. But it hides what is around it, and it stands
on something, so it is put as near as the nearest of its still surroundings.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.methods.dynamic.stereo import SIGHTING_FLOATS, Glance, Rig
from splatkit.scenes import View

# In frames: from one that is seeded to the next, and how far a track goes to each side.
STRIDE, _REACH = 2, 3
# In a glance's pixels: between tracks, how far flow may miss its way back, and how far a track
# may be from a still point's.
_GRID, _ROUND_TRIP, _STILL = 2, 1.0, 0.6
# The solve's errors let it be further off by this share of its parallax. Its colours must fit the
# track better by this much.
_PARALLAX_ERROR, _LEAST_GAIN = 0.1, 0.015
# The share of a thing's surroundings that lies behind it, and how far in front of those it is.
_BEHIND, _IN_FRONT = 0.8, 0.95
_SMALLEST_PATCH, _RING = 12, 4  # In tracks.
_SMOOTHING_ROUNDS = 6
_SMALLEST_GLANCE = 32  # OpenCV's flow needs some levels.
# Makes a track of one step a straight line, and one of none a point at rest.
_DAMPING = np.diag([1e-3, 0.5])


@dataclass(frozen=True, eq=False)
class _Tracks:
    """A frame's grid of pixels, followed through T frames.

    Attributes:
        pixels: [T, H, W, 2], and whether each `is_found` [T, H, W].
        own: The frame's place among the T.
    """

    cameras: list[Camera]
    pixels: np.ndarray
    is_found: np.ndarray
    own: int
    colors: np.ndarray


def moving_seeds(rig: Rig, most: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Up to `most` sightings, and their motions [N, 3, 3]."""
    views = [views[0] for views in rig.instants.values()]
    follow, frames = _follower(views), []
    for place in range(0, len(views), STRIDE):
        if followed := follow(place):
            tracks, pictures = followed
            near, far = rig.depth_range(tracks.cameras[tracks.own])
            frames.append((tracks, _moving_depths(tracks, pictures, near, far)))
    _steady(frames)
    seeds = torch.cat([torch.zeros(0, SIGHTING_FLOATS + 9), *(_seeds(*each) for each in frames)])
    kept = seeds[torch.randperm(len(seeds), generator=generator)[:most]]
    kept[:, 6] *= (len(seeds) / max(1, len(kept))) ** 0.5
    return kept[:, :SIGHTING_FLOATS], kept[:, SIGHTING_FLOATS:].reshape(-1, 3, 3)


def _follower(views: Sequence[View]) -> Callable[[int], tuple[_Tracks, list[np.ndarray]] | None]:
    """A function from a frame's place to its tracks, and the pictures that they go through."""
    finder = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    finder.setFinestScale(0)

    @functools.lru_cache(4 * _REACH)
    def glance(place: int) -> Glance | None:
        found = Glance.of(views[place]) if 0 <= place < len(views) else None
        return found if found and min(found.usable.shape) >= _SMALLEST_GLANCE else None

    @functools.lru_cache(8 * _REACH)
    def flow(first: Glance, second: Glance) -> np.ndarray:
        greys = ((255 * each.planes[:3].mean(0)).byte().numpy() for each in (first, second))
        return finder.calc(next(greys), next(greys), None)  # type: ignore[call-overload]

    def follow(place: int) -> tuple[_Tracks, list[np.ndarray]] | None:
        if (own := glance(place)) is None:
            return None
        size, grid = own.usable.shape, np.s_[_GRID // 2 :: _GRID, _GRID // 2 :: _GRID]
        start = np.moveaxis(np.indices(size, np.float32)[::-1], 0, 2)[grid]
        steps = {0: (own, start, own.usable.numpy()[grid])}
        for side in (-1, 1):
            before, (_, pixels, is_found) = own, steps[0]
            for step in range(side, side * (_REACH + 1), side):
                if (after := glance(place + step)) is None or after.usable.shape != size:
                    break
                there = pixels + _at(flow(before, after), pixels)
                back = there + _at(flow(after, before), there)
                is_found = is_found & (np.linalg.norm(back - pixels, axis=2) < _ROUND_TRIP)
                is_found &= ((there >= 0) & (there <= np.subtract(size[::-1], 1))).all(2)
                before, pixels = after, there
                steps[step] = after, pixels, is_found
        glances, paths, found = zip(*(steps[step] for step in sorted(steps)), strict=True)
        pictures = [each.planes[:3].permute(1, 2, 0).contiguous().numpy() for each in glances]
        cameras, middle = [each.camera for each in glances], -min(steps)
        colors = pictures[middle][grid].copy()
        return _Tracks(cameras, np.array(paths) + 0.5, np.array(found), middle, colors), pictures

    return follow


def _at(plane: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    x, y = np.moveaxis(pixels, -1, 0).astype(np.float32)
    return cv2.remap(plane, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _rays(camera: Camera, pixels: np.ndarray) -> np.ndarray:
    """From the camera to the points at a depth of 1."""
    to_world = np.linalg.inv((camera.K.double() @ camera.world_to_camera[:3, :3].double()).numpy())
    return np.insert(pixels, 2, 1, -1) @ to_world.T


def _moving_depths(
    tracks: _Tracks, pictures: list[np.ndarray], near: float, far: float
) -> np.ndarray:
    """[H, W]: the log depth of what moves, and NaN elsewhere."""
    own, found = tracks.cameras[tracks.own], tracks.is_found[..., None]
    matrices = np.array([c.K.double() @ c.world_to_camera[:3].double() for c in tracks.cameras])
    # With inverse depth r, a still point is seen at (turned + r shifts), which is linear in r.
    turned = np.einsum("tij,hwj->thwi", matrices[..., :3], _rays(own, tracks.pixels[tracks.own]))
    shifts = (matrices @ np.append(own.position, 1))[:, None, None]
    misses = found * (turned[..., :2] - tracks.pixels * turned[..., 2:])
    slopes = found * (shifts[..., :2] - tracks.pixels * shifts[..., 2:])
    # Without parallax, the scene's points say how far it is.
    strength, usual = np.square(slopes).sum((0, 3)), 1 / np.sqrt(2 * near * far)
    prior = np.square(0.1 / usual)
    nearness = (prior * usual - (misses * slopes).sum((0, 3))) / (prior + strength)
    nearness = nearness.clip(0.5 / far, 2 / near)
    others = tracks.is_found.sum(0) - 1

    def mean(values: np.ndarray) -> np.ndarray:
        return (found * values).sum((0, 3)) / others.clip(1)

    def unlikeness(pixels: np.ndarray) -> np.ndarray:
        seen = np.array([_at(*each) for each in zip(pictures, pixels - 0.5, strict=True)])
        return ndimage.uniform_filter(mean(np.abs(seen - tracks.colors)) / 3)

    parallax = nearness[..., None] * slopes
    allowed = _STILL + _PARALLAX_ERROR * np.sqrt(mean(parallax**2))
    is_astray = (mean((misses + parallax) ** 2) > allowed**2) & (others > 0)
    # On a plain floor the flow is a guess, and the still point's colours fit as well.
    still = turned + nearness[..., None] * shifts
    gain = unlikeness(still[..., :2] / still[..., 2:].clip(1e-6)) - unlikeness(tracks.pixels)
    moves = is_astray & ndimage.binary_dilation(is_astray & (gain > _LEAST_GAIN), iterations=2)
    moves = ndimage.binary_closing(np.pad(ndimage.binary_opening(moves), 2, "edge"), iterations=2)
    moves = ndimage.binary_fill_holes(moves)[2:-2, 2:-2] & tracks.is_found[tracks.own]

    is_still, depths = ~moves & (others >= min(2, others.max())), np.full(moves.shape, np.nan)
    labels, _ = ndimage.label(moves)
    for label in np.flatnonzero(np.bincount(labels.ravel())[1:] >= _SMALLEST_PATCH) + 1:
        patch = labels == label
        ring = nearness[ndimage.binary_dilation(patch, iterations=_RING) & is_still]
        depths[patch] = np.log(_IN_FRONT / (np.quantile(ring, _BEHIND) if len(ring) else usual))
    return depths


def _steady(frames: Sequence[tuple[_Tracks, np.ndarray]]) -> None:
    """Even out the depths along the tracks, or things would jump to and fro seen from aside."""
    for _ in range(_SMOOTHING_ROUNDS):
        for number, (tracks, depths) in enumerate(frames):
            along = [depths]
            for side in (-1, 1):
                step = tracks.own + side * STRIDE
                if 0 <= number + side < len(frames) and 0 <= step < len(tracks.cameras):
                    x, y = np.moveaxis(tracks.pixels[step] // _GRID, -1, 0).astype(int)
                    other = frames[number + side][1]
                    theirs = other[y.clip(0, len(other) - 1), x.clip(0, other.shape[1] - 1)]
                    along.append(
                        np.where(tracks.is_found[step] & ~np.isnan(theirs), theirs, depths)
                    )
            depths[:] = np.mean(along, 0)


def _seeds(tracks: _Tracks, log_depths: np.ndarray) -> Tensor:
    """Rows of a sighting and its motion: the parabola through its track, at its depth."""
    moves, own = ~np.isnan(log_depths), tracks.cameras[tracks.own]
    depths = np.exp(log_depths[moves])[:, None]
    pairs = zip(tracks.cameras, tracks.pixels[:, moves], strict=True)
    points = np.array([c.position.numpy() + depths * _rays(c, pixels) for c, pixels in pairs])
    since = np.array([(camera.time or 0.0) - (own.time or 0.0) for camera in tracks.cameras])
    unit = np.ptp(since) / max(1, len(since) - 1) or 1.0
    powers = (since[:, None] / unit) ** [1, 2]
    weights = tracks.is_found[:, moves] * np.exp(-powers[:, 1:] / STRIDE**2)
    normal = np.einsum("tn,ti,tj->nij", weights, powers, powers) + _DAMPING
    sums = np.einsum("tn,ti,tnc->nic", weights, powers, points - points[tracks.own])
    motions = np.linalg.solve(normal, sums) / [[unit], [unit**2]]
    sizes, times = 0.6 * _GRID * depths / float(own.K[0, 0]), np.full_like(depths, own.time)
    columns = [points[tracks.own], tracks.colors[moves], sizes, times, motions.reshape(-1, 6)]
    return torch.from_numpy(np.hstack([*columns, np.zeros((len(depths), 3))])).float()
