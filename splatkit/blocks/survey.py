"""All the photos of a blocked model, and the part of them that trains one block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from splatkit.blocks.cells import Cells
from splatkit.blocks.ground import Ground
from splatkit.core.camera import Camera
from splatkit.core.photo import Photo
from splatkit.offload.directory import Frustum
from splatkit.scenes import Scene, View
from splatkit.scenes.identity import recognised, seen_in
from splatkit.scenes.scale import extent_of

# Ground that this many newer photos show is theirs alone. One photo gives it no depth.
_NEWER_PHOTOS = 2
_MASK_SIDE = 48
_FEWEST_POINTS = 16


@dataclass(frozen=True, eq=False)
class OutdatedView(View):
    """`current` is a small uint8 mask of the part that no newer photos replace."""

    current: Tensor = field(kw_only=True)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.camera.width * self.camera.height * (not self.source.has_mask)

    def read(self) -> Photo:
        photo = super().read()
        current = interpolate(self.current[None, None], photo.rgb.shape[:2])[0, 0]
        return replace(photo, mask=current if photo.mask is None else photo.mask.minimum(current))


def updated(scene: Scene, newer: Scene, ground: Ground, prefix: str, holds_out: bool) -> Scene:
    """`scene` with the photos and points of `newer`, which win where both show the ground."""
    shift = np.subtract(newer.offset, scene.offset)
    capture = 1 + max(view.capture for view in scene.views)
    added = [
        replace(
            view,
            name=f"{prefix}/{view.name}",
            camera=view.camera.with_origin(-shift),
            capture=capture,
        )
        for view in newer.views
    ]
    frusta = [Frustum(view.camera) for view in added if view.split == "train" or not holds_out]
    # A test photo that comes again is scored once, and not its margins a second time.
    tests = scene.split(holds_out)[1]
    again = set(recognised(tests, seen_in(newer.views), scene.views) if tests else ())
    views = [_masked(view, ground, frusta) for view in scene.views if view not in again]
    return replace(
        scene,
        views=[view for view in views if view is not None] + added,
        points=torch.cat([scene.points, (newer.points + torch.from_numpy(shift)).float()]),
        colors=torch.cat([scene.colors, newer.colors]),
        cloud=None,
    )


def members(cells: Cells, views: Sequence[View]) -> list[list[View]]:
    """The views that train each block."""
    found: list[list[View]] = [[] for _ in range(len(cells))]
    for view in views:
        for block in cells.trained_by(view.camera):
            found[block].append(view)
    return found


def retrained(cells: Cells, views: Sequence[View], updates: Sequence[str]) -> dict[int, list[View]]:
    """The blocks that the last update touches, and their views. `updates` begin their names."""
    added = [
        (view, cells.needed_by(view.camera))
        for view in views
        if view.name.startswith(tuple(updates))
    ]
    found = {}
    for block, group in enumerate(members(cells, views)):
        if any(view.name.startswith(updates[-1]) for view in group):
            # However little of the block an added photo shows, older ones are masked there.
            names = {view.name for view in group}
            edge = [view for view, shown in added if block in shown and view.name not in names]
            found[block] = group + edge
    return found


def part_for(scene: Scene, views: Sequence[View]) -> Scene:
    """With all the points that `views` show, since a block must explain its photos whole."""
    points, seen = scene.points.numpy(), np.zeros(len(scene.points), bool)
    for view in views:
        unseen = np.flatnonzero(~seen)
        seen[unseen] = Frustum(view.camera).holds(points[unseen])
    rows = torch.from_numpy(seen) if seen.sum() >= _FEWEST_POINTS else slice(None)
    positions = np.array([view.camera.position.tolist() for view in views])
    return replace(
        scene,
        views=[replace(view, split="train") for view in views],
        points=scene.points[rows],
        colors=scene.colors[rows],
        extent=extent_of(positions, scene.points[rows].double().numpy()),
        cloud=None,
    )


def _masked(view: View, ground: Ground, newer: Sequence[Frustum]) -> View | None:
    """None where nothing of the view is current."""
    camera: Camera = view.camera
    points = ground.points(ground.looked_at(camera, _MASK_SIDE, _MASK_SIDE))
    is_current = sum(frustum.holds(points) for frustum in newer) < min(_NEWER_PHOTOS, len(newer))
    if np.all(is_current):
        return view
    current = 255 * torch.from_numpy(np.reshape(is_current, (_MASK_SIDE, _MASK_SIDE))).byte()
    current = current.minimum(view.current) if isinstance(view, OutdatedView) else current
    fields: dict[str, Any] = vars(view) | {"current": current}
    return OutdatedView(**fields) if current.any() else None
