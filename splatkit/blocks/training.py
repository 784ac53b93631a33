"""--blocks: ordinary runs on parts of a survey, in turn or one a rank, and their one model."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from splatkit.blocks.cells import Cells
from splatkit.blocks.ground import Ground
from splatkit.blocks.manifest import Manifest, folder_name
from splatkit.blocks.method import SmallSplats
from splatkit.blocks.model import BlockedModel
from splatkit.blocks.survey import members, part_for
from splatkit.core.errors import InputError, log
from splatkit.core.files import atomic_path, write_text
from splatkit.core.images import write_png
from splatkit.core.seen import Seen
from splatkit.formats.native import write_native_parts
from splatkit.formats.ply import write_ply_parts
from splatkit.kernels.backend import describe_device
from splatkit.scenes import Scene, View, load_scene
from splatkit.scenes.identity import seen_in
from splatkit.training.config import Config
from splatkit.training.config_file import read_stored_config, write_config
from splatkit.training.evaluation import world_camera
from splatkit.training.field_run import FieldRun
from splatkit.training.held_out import score_held_out
from splatkit.training.placer import Placer
from splatkit.training.request import Request
from splatkit.training.run import METRICS_VERSION, Result, Run
from splatkit.training.run_folder import RunFolder
from splatkit.training.signals import Interrupted, stop_requests
from splatkit.training.sizing import chosen_downscale
from splatkit.training.team import Team
from splatkit.training.trained_cameras import TrainedCameras

# With the overlap, a block then trains on about twice as many.
_PHOTOS_PER_BLOCK = 150
_FEWEST_PHOTOS_PER_BLOCK = 3
_LARGEST_SCALE = 3.0  # In margins.
_UNSUPPORTED = ("init", "offload", "splats.refine_poses")
# Blocks that differed in these would not make one model, or would train on held-out photos.
_ALIKE = (
    "blocks",
    "method",
    "eval",
    "splats.sh_degree",
    "splats.antialiased",
    "splats.background",
    "nerf.background",
)


@dataclass(frozen=True, eq=False)
class Crew:
    """Who trains the blocks. This rank takes every `team.size`-th, on `device`."""

    team: Team
    device: torch.device

    def train(
        self,
        request: Request,
        scene: Scene,
        cells: Cells,
        blocks: Mapping[Path, Sequence[View]],
        again: str,
    ) -> None:
        """Finished blocks are left alone, and others go on from their checkpoints."""
        config, team, was_stopped = request.config, self.team, False
        turns = math.ceil(len(blocks) / team.size)
        own = replace(config, blocks="", update="", ranks=1, eval=False, device=str(self.device))
        own = replace(own, time_limit=config.time_limit / turns)
        method = partial(SmallSplats, largest_scale=_LARGEST_SCALE * cells.margin)
        try:
            with stop_requests():  # One that comes between two blocks stops the next.
                for path, views in list(blocks.items())[team.rank :: team.size]:
                    if not _is_finished(folder := RunFolder(path), views):
                        block = Request(own, method, folder, resume=True, overwrite=False)
                        _run(block, part_for(scene, views))
        except Interrupted:
            was_stopped = True
        if team.total(torch.tensor(float(was_stopped))):
            raise Interrupted(f"Stopped and saved. To go on, {again}")


def train_blocks(request: Request, crew: Crew) -> Result:
    began, config, folder, team = time.perf_counter(), request.config, request.folder, crew.team
    check_supported(config)
    team.lead(lambda: _check_folder(request))
    scene = load_scene(Path(config.scene), config.capture, hold_out=config.eval)
    config = replace(
        config, downscale=team.lead(partial(chosen_downscale, config, scene, crew.device))
    )
    scene = scene.downscaled(config.downscale)
    views, test_views = scene.split(config.eval)
    cells = team.lead(lambda: _cells(replace(scene, views=views), config.blocks))
    manifest = Manifest(cells, scene.offset, tuple(map(folder_name, range(len(cells)))))
    groups = members(cells, views)
    seen = team.lead(lambda: seen_in(views))

    def open_folder() -> None:
        stack.enter_context(folder.locked())
        _check_folder(request)
        if request.overwrite:
            folder.clear()
        TrainedCameras.read(folder.cameras).check_unmoved(scene, folder.path)
        write_config(config, folder.config)
        TrainedCameras.of(replace(scene, views=views), seen).write(folder.cameras)
        sizes = ", ".join(str(len(group)) for group in groups)
        log.info(f"{len(views)} photos train {len(cells)} blocks, which get {sizes} of them.")

    with ExitStack() as stack:
        team.lead(open_folder)
        blocks = {manifest.folder_of(folder.path, n): group for n, group in enumerate(groups)}
        crew.train(replace(request, config=config), scene, cells, blocks, "add --resume")
        metrics = team.lead(
            lambda: publish(manifest, folder, scene, test_views, seen, crew.device, began)
        )
        team.lead(folder.publish)
    return Result(metrics, folder.home, rank=team.rank)


def check_supported(config: Config) -> None:
    if config.method not in ("splats", "nerf"):
        raise InputError(
            f"--method {config.method}", "cannot go with --blocks", "Use splats or nerf"
        )
    for name in _UNSUPPORTED:
        if attrgetter(name)(config):
            flag = f"--{name.replace('_', '-')}"
            raise InputError(flag, "cannot go with --blocks", "Leave one of them out")


def check_alike(config: Config, folder: RunFolder) -> None:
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


def publish(
    manifest: Manifest,
    folder: RunFolder,
    scene: Scene,
    test_views: Sequence[View],
    seen: Seen,
    device: torch.device,
    began: float,
) -> dict[str, Any]:
    """Make these blocks the folder's model. All slow work is done before the manifest changes."""
    runs = [RunFolder(manifest.folder_of(folder.path, n)) for n in range(len(manifest.folders))]
    for run in runs:
        if not run.metrics.is_file():
            remedy = "Give --out a folder that every host shares, and add --resume"
            raise InputError(run.path, "was trained on another host, and is not here", remedy)
    model, each = BlockedModel(folder.path, device, manifest), [_metrics(run) for run in runs]
    count = sum(map(len, model.parts())) if model.is_splats else None
    preview = model.draw(world_camera(scene, (test_views or scene.views)[0])).as_bytes()
    facts = {
        "gaussians": count,
        "blocks": len(runs),
        **{name: sum(block[name] for block in each) for name in ("steps", "train_seconds")},
        "peak_memory_bytes": max(block["peak_memory_bytes"] for block in each),
        "device": device.type,
        "hardware": describe_device(device),
        "offset": list(scene.offset),
        "georeference": scene.georeference,
    }
    for run in runs:  # A block that was finished earlier may have had photos that are gone now.
        seen |= TrainedCameras.read(run.cameras).seen or seen
    # Nothing of the old model is replaced until all of the new one is on the disk.
    with atomic_path(folder.metrics) as metrics_file, ExitStack() as stack:
        write_png(stack.enter_context(atomic_path(folder.preview)), preview)
        manifest.write_file(stack.enter_context(atomic_path(folder.manifest)))
        ply = None
        if count is not None:
            native, ply = (stack.enter_context(atomic_path(p)) for p in (folder.model, folder.ply))
            write_native_parts((replace(part, seen=seen) for part in model.parts()), count, native)
            write_ply_parts((replace(part, seen=seen) for part in model.parts()), count, ply)
        scores = score_held_out(model, scene, test_views, seen, ply)
        facts["total_seconds"] = time.perf_counter() - began
        metrics = {"version": METRICS_VERSION, **scores, **facts}
        write_text(metrics_file, json.dumps(metrics, indent=2) + "\n")
        replace(TrainedCameras.read(folder.cameras), seen=seen).write(folder.cameras)
    return metrics


def _run(request: Request, scene: Scene) -> None:
    is_field = request.config.method == "nerf"
    (FieldRun(request, scene=scene) if is_field else Run(request, Placer(), scene)).execute()


def _cells(scene: Scene, blocks: str) -> Cells:
    photos = len(scene.views)
    count = math.ceil(photos / _PHOTOS_PER_BLOCK) if blocks == "auto" else int(blocks)
    if count > (most := max(1, photos // _FEWEST_PHOTOS_PER_BLOCK)):
        cause = f"is too many for {photos} photos"
        raise InputError(f"--blocks {blocks}", cause, f"Choose at most {most}, or auto")
    cameras = [view.camera for view in scene.views]
    cells = Cells.clustered(Ground.of(scene), cameras, count)
    # Cameras that circle one spot give centres so near that a cell may get no photo.
    while not all(groups := members(cells, scene.views)):
        cells = Cells(cells.ground, cells.centres[[bool(group) for group in groups]])
    if len(cells) < count:
        log.warning(f"The photos look at too few places for {count} blocks, so there are fewer.")
    return cells


def _check_folder(request: Request) -> None:
    folder = request.folder
    is_unfinished = folder.blocks.is_dir() and (folder.replaced or not folder.metrics.exists())
    if not (request.resume and is_unfinished and not request.overwrite):
        folder.check_free(request.resume, request.overwrite)
    if request.resume and folder.config.is_file():
        check_alike(request.config, folder)


def _is_finished(folder: RunFolder, views: Sequence[View]) -> bool:
    if not folder.metrics.is_file():
        return False
    if TrainedCameras.read(folder.cameras).positions.keys() != {view.name for view in views}:
        remedy = "Resume with the same photos and --blocks, or start again with --overwrite"
        raise InputError(folder.path, "was trained on other photos than it would be now", remedy)
    return True


def _metrics(run: RunFolder) -> dict[str, Any]:
    return dict(json.loads(run.metrics.read_bytes()))
