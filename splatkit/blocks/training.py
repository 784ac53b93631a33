"""--blocks and --update: ordinary runs on parts of a survey, in turn or one a rank."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from splatkit.blocks.manifest import Manifest, folder_name
from splatkit.blocks.merging import publish
from splatkit.blocks.partition import members, part_for, partition
from splatkit.blocks.trimming import trim
from splatkit.blocks.updating import keep_update, place_photos, retrained, with_update, with_updates
from splatkit.core.errors import InputError, log
from splatkit.core.table import Table
from splatkit.kernels.status import Status
from splatkit.methods.context import Clock
from splatkit.placements.placement import Team
from splatkit.scenes import Scene, View
from splatkit.scenes.identity import seen_in
from splatkit.training.config import Config, read_stored_config, write_config
from splatkit.training.field_run import FieldRun
from splatkit.training.held_out import seen_by
from splatkit.training.placer import Placer
from splatkit.training.reporting import Watcher
from splatkit.training.request import MethodFactory, Request, find_method
from splatkit.training.run import Result, Run
from splatkit.training.run_folder import RunFolder, TrainedCameras
from splatkit.training.run_scene import scene_of_run
from splatkit.training.signals import Interrupted, stop_requests
from splatkit.training.sizing import chosen_downscale

# Of a cell's width, or of the distance to the ground: narrower cells share most of their photos.
_LARGEST_SCALE = 0.3
_METHODS = ("splats", "elastic", "surface", "nerf")
_UNMERGEABLE = {
    "dynamic": "its Gaussians move from one block's cell to another's",
    "reflective": "each block would learn its own environment, and a model has one",
}
# Blocks that differed in these would not make one model, or would train on held-out photos.
_ALIKE = (
    "blocks",
    "method",
    "eval",
    "trim_blocks",
    "splats.sh_degree",
    "splats.antialiased",
    "splats.background",
    "splats.refine_poses",
    "nerf.background",
)


def run_blocks(
    request: Request, team: Team, device: torch.device, watchers: Sequence[Watcher]
) -> Result:
    if watchers:
        raise InputError("--viewer", "cannot go with --blocks", "View the model once it is trained")
    check_supported(request.config)
    with ExitStack() as stack:
        run = _update if request.config.update else _train
        return Result(run(request, team, device, stack), request.folder.home, rank=team.rank)


def check_supported(config: Config) -> None:
    if config.method not in _METHODS:
        reason = _UNMERGEABLE.get(config.method, "only it knows how its models would merge")
        cause = f"cannot go with --blocks, since {reason}"
        raise InputError(f"--method {config.method}", cause, f"Use one of {', '.join(_METHODS)}")
    for name in ("init", "offload"):
        if getattr(config, name):
            raise InputError(f"--{name}", "cannot go with --blocks", "Leave one of them out")
    if config.update and config.splats.surface.normals:
        cause = "cannot go with --update, since a new photo would get the map of an old namesake"
        raise InputError("--splats.surface.normals", cause, 'Pass --splats.surface.normals ""')


def _train(request: Request, team: Team, device: torch.device, stack: ExitStack) -> dict[str, Any]:
    began, config, folder = time.perf_counter(), request.config, request.folder
    team.lead(lambda: _check_folder(request))
    loaded = scene = request.load_scene()
    config = replace(config, downscale=team.lead(partial(chosen_downscale, config, scene, device)))
    scene = scene.downscaled(1 if request.scene else config.downscale)
    views, test_views = scene.split(config.eval)
    cells = team.lead(lambda: partition(replace(scene, views=views), config.blocks))
    names = tuple(map(folder_name, range(len(cells))))
    manifest = Manifest(cells, scene.offset, names, is_trimmed=config.trim_blocks)
    photos, seen = dict(enumerate(members(cells, views))), team.lead(lambda: seen_in(views))

    def open_folder() -> None:
        stack.enter_context(folder.locked())
        _check_folder(request)
        if request.overwrite:
            folder.clear()
        TrainedCameras.read(folder.cameras).check_unmoved(scene, folder.path)
        write_config(config, folder.config)
        TrainedCameras.of(replace(scene, views=views), seen).write(folder.cameras)
        request.keep(loaded)
        sizes = ", ".join(str(len(group)) for group in photos.values())
        log.info(f"{len(views)} photos train {len(cells)} blocks, which get {sizes} of them.")

    team.lead(open_folder)
    if not _train_each(replace(request, config=config), team, device, scene, manifest, photos):
        raise Interrupted("Stopped and saved. To go on, add --resume")
    metrics = team.lead(lambda: publish(manifest, folder, scene, test_views, seen, device, began))
    team.lead(folder.publish)
    return metrics


def _update(request: Request, team: Team, device: torch.device, stack: ExitStack) -> dict[str, Any]:
    """The blocks that the new photos touch train anew beside the old ones, which then go."""
    began, config, folder = time.perf_counter(), request.config, request.folder
    team.lead(lambda: stack.enter_context(folder.locked()))
    old, stored = team.lead(lambda: Manifest.read(folder.path)), read_stored_config(folder.config)
    team.lead(lambda: _check_alike(config, folder))
    if request.scene or not stored.scene:
        cause = "reads the old and the new photos from their folders, not from a loaded scene"
        raise InputError("--update", cause, "Train and update with the path of each capture")
    scene = scene_of_run(folder, stored)
    TrainedCameras.read(folder.cameras).check_unmoved(scene, folder.path)
    scene = with_updates(scene, folder, stored.eval)
    seen = team.lead(lambda: seen_by(folder.path, scene))
    update = team.lead(lambda: place_photos(request, old, scene, device))
    new, number = replace(old, updates=(*old.updates, update)), len(old.updates) + 1
    team.lead(lambda: keep_update(folder, update, number, config.eval))
    scene = with_update(scene, folder, new, number, config.eval).downscaled(config.downscale or 1)
    views, test_views = scene.split(config.eval)
    photos = retrained(old.cells, views, number)
    log.info(f"The new photos touch {len(photos)} of {len(old.cells)} blocks.")
    names = (folder_name(n, number) if n in photos else name for n, name in enumerate(old.folders))
    new = replace(new, folders=tuple(names))
    if not _train_each(request, team, device, scene, new, photos):
        again = "run the same command again; the model is as it was"
        raise Interrupted(f"Stopped and saved. To go on, {again}")
    metrics = team.lead(
        lambda: publish(new, folder, scene, test_views, seen | seen_in(views), device, began)
    )
    team.lead(lambda: new.remove_unlisted(folder))
    return metrics


def _train_each(
    request: Request,
    team: Team,
    device: torch.device,
    scene: Scene,
    manifest: Manifest,
    photos: Mapping[int, Sequence[View]],
) -> bool:
    """Train the blocks that `photos` lists, or resume them. False if any rank was stopped."""
    config, was_stopped = request.config, False
    own = replace(config, blocks="", update="", ranks=1, eval=False, device=str(device))
    own = replace(own, time_limit=config.time_limit / math.ceil(len(photos) / team.size))
    largest = _LARGEST_SCALE * max(manifest.cells.width, manifest.cells.ground.distance)
    method = None if config.method == "nerf" else _with_scales_up_to(largest, config.method)
    request = replace(request, config=own, method=method, resume=True, overwrite=False)
    try:
        with stop_requests():  # One that comes between two blocks stops the next.
            for block, views in list(photos.items())[team.rank :: team.size]:
                folder = RunFolder(manifest.folder_of(request.folder.path, block))
                if not _is_finished(folder, views, request):
                    _run(replace(request, folder=folder), part_for(scene, views))
                if manifest.is_trimmed:
                    trim(folder, manifest, block)
    except Interrupted:
        was_stopped = True
    return not team.total(torch.tensor(float(was_stopped)))


def _with_scales_up_to(largest: float, method: str) -> MethodFactory:
    """A few Gaussians would grow to tint a whole block, and once merged its neighbours too."""
    base: Any = find_method(method)

    class InBlock(base):
        def after_update(self, table: Table, clock: Clock, status: Status) -> None:
            super().after_update(table, clock, status)
            table["log_scales"].clamp_(max=math.log(largest))

    return InBlock


def _check_alike(config: Config, folder: RunFolder) -> None:
    """For a run that adds blocks to those in `folder`."""
    stored = read_stored_config(folder.config)
    for name in _ALIKE:
        before, now = (attrgetter(name)(each) for each in (stored, config))
        if before != now:
            flag = f"--{name.replace('_', '-')}"
            if isinstance(before, bool) or before == "":
                cause = f"was trained {'with' if before else 'without'} {flag}"
            else:
                cause = f"was trained with {flag} {before}"
            remedy = "Leave that setting as it was, or train a new run"
            raise InputError(folder.path, cause, remedy)


def _run(request: Request, scene: Scene) -> None:
    is_field = request.config.method == "nerf"
    (FieldRun(request, scene=scene) if is_field else Run(request, Placer(), scene)).execute()


def _check_folder(request: Request) -> None:
    folder = request.folder
    is_unfinished = folder.blocks.is_dir() and (folder.replaced or not folder.metrics.exists())
    if not (request.resume and is_unfinished and not request.overwrite):
        folder.check_free(request.resume, request.overwrite)
    if request.resume and folder.config.is_file():
        _check_alike(request.config, folder)


def _is_finished(folder: RunFolder, views: Sequence[View], request: Request) -> bool:
    if not folder.metrics.is_file():
        return False
    if TrainedCameras.read(folder.cameras).positions.keys() != {view.name for view in views}:
        remedy = "Resume with the same photos and --blocks, or start again with --overwrite"
        raise InputError(folder.path, "was trained on other photos than it would be now", remedy)
    added = json.loads(folder.metrics.read_bytes()).get("additions")
    if added != request.additions.for_metrics().get("additions"):
        cause = f"was trained with other additions ({added or 'none'})"
        raise InputError(folder.path, cause, "Pass the same losses, penalties and rule again")
    return True
