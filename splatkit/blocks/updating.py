"""--update: new photos retrain the blocks that they touch, beside the old ones, which then go."""

from __future__ import annotations

import shutil
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from splatkit.blocks.manifest import Manifest, Update, folder_name, is_block_folder
from splatkit.blocks.model import BlockedModel
from splatkit.blocks.survey import retrained, updated
from splatkit.blocks.training import Crew, check_alike, check_supported, publish
from splatkit.core.errors import InputError, log
from splatkit.core.files import write_text
from splatkit.products.poses import world_cameras
from splatkit.scenes import Scene, load_scene
from splatkit.scenes.finder import fingerprint
from splatkit.scenes.identity import content_digest, seen_in
from splatkit.scenes.layouts import read_posed
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.sfm.photos import find_photos
from splatkit.scenes.sfm.registering import Anchors, write_placed
from splatkit.training.config_file import read_stored_config, with_changes
from splatkit.training.held_out import seen_by
from splatkit.training.request import Request
from splatkit.training.run import Result
from splatkit.training.run_folder import RunFolder
from splatkit.training.trained_cameras import TrainedCameras

_CHECKED_PHOTOS = 3
# Of the usual distance to the ground. Poses that are off by more are in other coordinates.
_LARGEST_GAP = 0.1
# In the same unit: how far beyond the old photos the nearest new one may look.
_LARGEST_EXTENSION = 3.0


def update_blocks(request: Request, crew: Crew) -> Result:
    began, config, folder, team = time.perf_counter(), request.config, request.folder, crew.team
    check_supported(config)
    with ExitStack() as stack:

        def open_model() -> Manifest:
            stack.enter_context(folder.locked())
            return Manifest.read(folder.path)

        old, stored = team.lead(open_model), read_stored_config(folder.config)
        team.lead(lambda: check_alike(config, folder))
        scene = load_scene(Path(stored.scene), stored.capture, hold_out=stored.eval)
        TrainedCameras.read(folder.cameras).check_unmoved(scene, folder.path)
        number, scene = len(old.updates) + 1, with_updates(scene, folder, stored.eval)
        seen = team.lead(lambda: seen_by(folder.path, scene))
        update = team.lead(lambda: _placed(request, old, scene, number, crew))
        scene = _with_update(scene, folder, old, update, number, config.eval)
        scene = scene.downscaled(config.downscale or 1)
        views, test_views = scene.split(config.eval)

        folders, blocks = list(old.folders), {}
        prefixes = [f"{_prefix(each)}/" for each in range(1, number + 1)]
        for block, group in retrained(old.cells, views, prefixes).items():
            folders[block] = folder_name(block, number)
            blocks[folder.blocks / folders[block]] = group
        log.info(f"The new photos touch {len(blocks)} of {len(folders)} blocks.")
        crew.train(
            request, scene, old.cells, blocks, "run the same command again; the model is as it was"
        )
        new = replace(old, folders=tuple(folders), updates=(*old.updates, update))

        def finish() -> dict[str, object]:
            metrics = publish(
                new, folder, scene, test_views, seen | seen_in(views), crew.device, began
            )
            _remove_unlisted(folder, new)
            return metrics

        return Result(team.lead(finish), folder.path, rank=team.rank)


def with_updates(scene: Scene, folder: RunFolder, holds_out: bool) -> Scene:
    """A model's first capture, with all the photos that were added to it."""
    manifest = Manifest.read(folder.path)
    for number, update in enumerate(manifest.updates, 1):
        scene = _with_update(scene, folder, manifest, update, number, holds_out)
    return scene


def _with_update(
    scene: Scene,
    folder: RunFolder,
    manifest: Manifest,
    update: Update,
    number: int,
    holds_out: bool,
) -> Scene:
    options = with_changes(SceneOptions(), update.options)
    newer = load_scene(folder.path / update.capture, options, hold_out=holds_out)
    if holds_out:
        newer.split(holds_out)  # It refuses a capture that would have no photo left.
    return updated(scene, newer, manifest.cells.ground, _prefix(number), holds_out)


def _placed(request: Request, manifest: Manifest, scene: Scene, number: int, crew: Crew) -> Update:
    """The new photos as a capture in the model's coordinates."""
    config, folder = request.config, request.folder
    path, work = Path(config.scene), folder.blocks / _prefix(number)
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
        _remove_unlisted(folder, manifest)
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        model = BlockedModel(folder.path, crew.device, manifest)
        with Anchors(scene, lambda camera: model.draw(camera, depth="surface").depth) as anchors:
            if not (posed and _shares_the_frame(posed, scene, anchors, manifest)):
                write_placed(path, photos, anchors.place(photos), transforms)
        write_text(listing, described)
    if transforms.is_file():
        return Update(transforms.relative_to(folder.path).as_posix(), {})
    return Update(str(path), asdict(config.capture))


def _shares_the_frame(posed: Scene, scene: Scene, anchors: Anchors, manifest: Manifest) -> bool:
    """Poses that no photo contradicts are believed, since a changed area may match nothing."""
    picked = slice(None, None, max(1, len(posed.views) // _CHECKED_PHOTOS))
    found = anchors.place([view.path for view in posed.views[picked]])
    gaps = [
        np.linalg.norm(place.position - camera.position.numpy())
        for place, camera in zip(found, world_cameras(posed)[picked], strict=True)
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
    is_near = KDTree(old).query(new)[0].min() < _LARGEST_EXTENSION * ground.distance
    return bool(is_near and np.median(heights) > ground.low)


def _remove_unlisted(folder: RunFolder, manifest: Manifest) -> None:
    for path in folder.blocks.iterdir():
        if is_block_folder(path) and path.name not in manifest.folders:
            shutil.rmtree(path, ignore_errors=True)


def _prefix(number: int) -> str:
    return f"update-{number}"
