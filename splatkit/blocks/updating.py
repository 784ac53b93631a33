"""--update: placing new photos in a blocked model, and masking the old ones that they replace."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from splatkit.blocks.manifest import Manifest, Update
from splatkit.blocks.model import BlockedModel
from splatkit.blocks.partition import Cells, Ground, members
from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.files import write_text
from splatkit.core.photo import Photo
from splatkit.placements.paged.directory import Frustum
from splatkit.scenes import Scene, View, load_scene
from splatkit.scenes.finder import fingerprint
from splatkit.scenes.identity import content_digest, recognised, seen_in
from splatkit.scenes.kept import KeptScene
from splatkit.scenes.layouts import read_posed
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.poses import with_refined_poses
from splatkit.scenes.scene import world_cameras
from splatkit.scenes.sfm.photos import find_photos
from splatkit.scenes.sfm.registering import Anchors, check_placeable, write_placed
from splatkit.training.config import with_changes
from splatkit.training.request import Request
from splatkit.training.run_folder import RunFolder
from splatkit.training.run_scene import kept_or_loaded

# Ground that this many newer photos show is theirs alone. One photo gives it no depth.
_NEWER_PHOTOS = 2
_MASK_SIDE = 48
_CHECKED_PHOTOS = 3
# Of the usual distance to the ground. Poses that are off by more are in other coordinates.
_LARGEST_GAP = 0.1
# In the same unit: how far beyond the old photos the nearest new one may look.
_LARGEST_EXTENSION = 3.0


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


def with_updates(scene: Scene, folder: RunFolder, holds_out: bool) -> Scene:
    """A model's first capture, with all the photos that were added to it."""
    manifest = Manifest.read(folder.path)
    for number in range(1, len(manifest.updates) + 1):
        scene = with_update(scene, folder, manifest, number, holds_out)
    return scene


def with_update(
    scene: Scene, folder: RunFolder, manifest: Manifest, number: int, holds_out: bool
) -> Scene:
    update = manifest.updates[number - 1]
    options = with_changes(SceneOptions(), update.options)
    path, kept = folder.path / update.capture, _kept(folder, number)
    if kept.exists():
        place = next(filter(kept.is_at, [path, kept.beside_the_run()]), None)
        newer = kept_or_loaded(kept, place, options, holds_out)
    else:
        newer = load_scene(path, options, hold_out=holds_out)
    newer.split(holds_out)  # It refuses a capture that would have no photo left.
    return _joined(scene, newer, manifest.cells.ground, _prefix(number), holds_out)


def keep_update(folder: RunFolder, update: Update, number: int, holds_out: bool) -> None:
    """So that the run still stands alone."""
    options = with_changes(SceneOptions(), update.options)
    newer = load_scene(folder.path / update.capture, options, hold_out=holds_out)
    _kept(folder, number).keep(newer, options, holds_out)


def _joined(scene: Scene, newer: Scene, ground: Ground, prefix: str, holds_out: bool) -> Scene:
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


def retrained(cells: Cells, views: Sequence[View], number: int) -> dict[int, list[View]]:
    """The blocks that update `number`, the last, touches, and their views."""
    updates = tuple(f"{_prefix(each)}/" for each in range(1, number + 1))
    added = [
        (view, cells.needed_by(view.camera)) for view in views if view.name.startswith(updates)
    ]
    found = {}
    for block, group in enumerate(members(cells, views)):
        if any(view.name.startswith(updates[-1]) for view in group):
            # However little of the block an added photo shows, older ones are masked there.
            names = {view.name for view in group}
            edge = [view for view, shown in added if block in shown and view.name not in names]
            found[block] = group + edge
    return found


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


def place_photos(
    request: Request, manifest: Manifest, scene: Scene, device: torch.device
) -> Update:
    """The new photos as a capture in the model's coordinates."""
    config, folder = request.config, request.folder
    path, work = Path(config.scene), folder.blocks / _prefix(len(manifest.updates) + 1)
    if not path.exists():
        raise InputError(path, "does not exist", "Check the path")
    is_posed = read_posed(path, config.capture) is not None
    posed = load_scene(path, config.capture, seeds=False) if is_posed else None
    photos = (
        [view.path for view in posed.views] if posed else find_photos(path) if path.is_dir() else []
    )
    if not photos:
        raise InputError(path, "holds no photos", "Pass a folder of the new photos as --scene")
    listing, transforms = work / "photos.txt", work / "transforms.json"
    contents = content_digest(posed.views) if posed else [fingerprint(p).hex() for p in photos]
    described = ascii([list(map(str, photos)), contents]) + "\n"
    # As release 0.1 listed them, so that its interrupted update keeps the blocks that it finished.
    by_size = ascii([(str(photo), photo.stat().st_size) for photo in photos]) + "\n"
    if not (listing.is_file() and listing.read_text() in (described, by_size)):
        # What is left of an update with other photos, which never finished.
        manifest.remove_unlisted(folder)
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        model = BlockedModel(folder.path, device, manifest)
        scene = with_refined_poses(scene, folder.path)
        with Anchors(scene, lambda camera: model.draw(camera, depth="surface").depth) as anchors:
            if not (posed and _shares_the_frame(posed, scene, anchors, manifest)):
                check_placeable(path, photos)
                write_placed(path, photos, anchors.place(photos), transforms)
        write_text(listing, described)
    if transforms.is_file():
        return Update(transforms.relative_to(folder.path).as_posix(), {})
    return Update(str(path), asdict(config.capture))


def _shares_the_frame(posed: Scene, scene: Scene, anchors: Anchors, manifest: Manifest) -> bool:
    """Poses that no photo contradicts are believed, since a changed area may match nothing."""
    plain = [view for view in posed.views if not view.source.face]
    picked = replace(posed, views=plain[:: max(1, len(plain) // _CHECKED_PHOTOS)])
    found = anchors.place([view.path for view in picked.views]) if plain else []
    gaps = [
        np.linalg.norm(place.position - camera.position.numpy())
        for place, camera in zip(found, world_cameras(picked), strict=True)
        if place
    ]
    if not gaps and not _looks_at_the_site(posed, scene, manifest):
        cause = "has no photo that matches the model, and cameras that do not look at its site"
        raise InputError(posed.path, cause, "Pass photos of that site, posed in its coordinates")
    if not gaps:
        log.warning(f"{posed.path}: no photo matches the model, so its poses are taken as given.")
    elif min(gaps) > _LARGEST_GAP * manifest.cells.ground.distance:
        log.info(f"{posed.path} has coordinates of its own, so its photos are placed anew.")
        return False
    return True


def _looks_at_the_site(posed: Scene, scene: Scene, manifest: Manifest) -> bool:
    """Whether the new cameras stand above the ground, and some look near where old ones did."""
    ground = manifest.cells.ground
    cameras = [camera.with_origin(manifest.offset) for camera in world_cameras(posed)]
    heights = [(camera.position.numpy() - ground.origin) @ ground.axes[2] for camera in cameras]
    old, new = (
        np.vstack([ground.looked_at(camera, 1, 1) for camera in each])
        for each in ([view.camera for view in scene.views], cameras)
    )
    is_near = scipy.spatial.KDTree(old).query(new)[0].min() < _LARGEST_EXTENSION * ground.distance
    return bool(is_near and np.median(heights) > ground.low)


def _kept(folder: RunFolder, number: int) -> KeptScene:
    return KeptScene(folder.blocks / _prefix(number) / folder.kept.folder.name, folder.home)


def _prefix(number: int) -> str:
    return f"update-{number}"
