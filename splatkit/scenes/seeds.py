"""Seed points for a capture that has none: from depth maps, features or the frusta."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from splatkit.core.errors import InputError
from splatkit.scenes.camera_checks import sample
from splatkit.scenes.scene import View

_FEWEST_TRIANGULATED = 100
_POOR_FIT = 0.002  # Of the longer side, or 1.5 pixels if that is more.
_FRUSTUM_POINTS, _DEPTH_POINTS = 30_000, 200_000
_MOST_PHOTOS = 256
_THUMBNAIL = 256
DepthRange = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Seeds:
    """`origin` says where they came from, for the user."""

    points: np.ndarray
    colors: np.ndarray
    origin: str
    warning: str = ""


def make_seeds(views: Sequence[View], extent: float, depth_range: DepthRange | None) -> Seeds:
    """Never empty. The same for the same capture."""
    with_depth = [view for view in views if view.source.depth]
    if with_depth:
        points, colors = _back_project(with_depth, _DEPTH_POINTS, None)
        if len(points):
            return Seeds(points, colors, "depth maps")
    try:
        from splatkit.scenes import sfm

        points, colors, misses = sfm.triangulate(views)
    except InputError as error:
        reason = f"Points cannot be triangulated. {error}"
    else:
        if len(points) >= _FEWEST_TRIANGULATED:
            return Seeds(points, colors, "triangulated", _fit_warning(views, misses))
        reason = (
            f"Only {len(points)} points could be triangulated: the photos have little texture or "
            "overlap, or the cameras are wrong."
        )
    near, far = np.log(depth_range or _likely_depths(views, extent))
    rng = np.random.default_rng(0)
    points, colors = _back_project(
        views, _FRUSTUM_POINTS, lambda count: np.exp(rng.uniform(near, far, count))
    )
    if not len(points):
        remedy = "Check the masks and alpha; --capture.invert-masks swaps black and white"
        raise InputError(views[0].path, "has no pixel to train on, nor has any other", remedy)
    return Seeds(points, colors, "camera frusta", f"{reason} Seeding at random within the views.")


def _fit_warning(views: Sequence[View], misses: np.ndarray) -> str:
    side = max(max(view.camera.width, view.camera.height) for view in views)
    miss = float(np.median(misses))
    if miss <= max(1.5, _POOR_FIT * side):
        return ""
    return f"Features reproject {miss:.1f} pixels off. Refine the poses, or solve them again."


def _likely_depths(views: Sequence[View], extent: float) -> DepthRange:
    """Around where the cameras' axes meet, or else in proportion to how far the cameras spread."""
    poses = np.linalg.inv(np.array([view.camera.world_to_camera.numpy() for view in views]))
    centres, axes = poses[:, :3, 3], poses[:, :3, 2]
    across = np.eye(3) - axes[:, :, None] * axes[:, None]
    if np.linalg.eigvalsh(across.mean(0))[0] > 0.02:
        focus = np.linalg.solve(across.sum(0), np.einsum("nij,nj->i", across, centres))
        depth = float(np.median(((focus - centres) * axes).sum(1)))
        if depth > 0.2 * extent:
            return 0.6 * depth, 1.6 * depth
    return 0.2 * extent, 10 * extent


def _back_project(
    views: Sequence[View], count: int, draw_depths: Callable[[int], np.ndarray] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Random pixels that hold something, at drawn depths or else at their measured ones."""
    rng, rows = np.random.default_rng(1), [np.zeros((0, 6))]
    chosen = [views[index] for index in sample(np.arange(len(views)), _MOST_PHOTOS)]
    for view in chosen:
        camera = view.camera
        scale = min(1, _THUMBNAIL / max(camera.width, camera.height))
        camera = camera.resized(*(max(1, round(s * scale)) for s in (camera.width, camera.height)))
        try:
            photo = replace(view, camera=camera).read()
        except InputError:
            continue  # Training names it when it gets there.
        usable = np.ones((camera.height, camera.width), bool)
        for plane in (photo.alpha, photo.mask):
            usable &= True if plane is None else plane.numpy() > 127
        depths = None if draw_depths or photo.depth is None else photo.depth.numpy()
        candidates = np.argwhere(usable if depths is None else usable & (depths > 0))
        y, x = rng.permutation(candidates)[: count // len(chosen)].T
        z = draw_depths(len(x)) if draw_depths else np.asarray(depths)[y, x]
        rays = np.linalg.solve(camera.K.numpy(), np.stack([x + 0.5, y + 0.5, np.ones(len(x))]))
        pose = np.linalg.inv(camera.world_to_camera.numpy())
        points = pose[:3, :3] @ (rays * z) + pose[:3, 3:]
        rows.append(np.hstack([points.T, photo.rgb.numpy()[y, x] / 255]))
    table = np.vstack(rows)
    return table[:, :3], table[:, 3:]
