"""Keeping a run's good model when training it further ruins it.

Values that grow without bound are caught as they arise. Finite nonsense shows only in pictures.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable

import torch

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, RunFailed
from splatkit.core.files import WriteError, link_or_copy, move
from splatkit.core.images import Rendering, psnr
from splatkit.fields.radiance import RadianceField
from splatkit.formats import read_field
from splatkit.methods.drawing import Renderer, renderer_for
from splatkit.scenes import Scene
from splatkit.scenes.scene import world_camera
from splatkit.training.held_out import ply_renderer
from splatkit.training.run_folder import RunFolder

_PHOTOS = 4
_LEAST_LOSS = 3.0  # dB
_LEAST_KEPT = 0.25


class Diverged(RunFailed):
    """A resumed run has become far worse than the model that it had saved."""


def remember(folder: RunFolder, has_own_checkpoint: bool) -> None:
    """Before a resumed run changes them, link its saved model and the files that belong with it."""
    kept = RunFolder(folder.before_resume)
    if kept.model.is_file() or not folder.model.is_file():
        return
    try:
        if has_own_checkpoint:  # A paged one only points into a store, which moves on.
            link_or_copy(folder.checkpoint, kept.checkpoint, may_copy=False)
        for file in (folder.config, folder.metrics, folder.poses, folder.ply, folder.model):
            if file.is_file():
                link_or_copy(file, kept.path / file.name)
    except OSError as error:
        forget(folder)
        raise WriteError(kept.path, error) from error


def forget(folder: RunFolder) -> None:
    shutil.rmtree(folder.before_resume, ignore_errors=True)


def undo_if_ruined(folder: RunFolder, model: Renderer, scene: Scene) -> str | None:
    """Put the run back as it was if `model` has lost most of what the saved one has learned.

    That is in dB on a few training photos, counted from a picture of each one's mean colour.
    Returns what to tell the user, or None if all is well.
    """
    kept = RunFolder(folder.before_resume)
    try:
        if isinstance(field := read_field(kept.model), RadianceField):
            saved = renderer_for(field.to(model.device))
        else:
            saved = ply_renderer(kept.model, model.background, model.device)
        old, new, blank = _scores(scene, model, [saved.draw, model.draw])
    except InputError:
        return None  # There is no good model to keep.
    if old - new < _LEAST_LOSS or new - blank > _LEAST_KEPT * (old - blank):
        return None
    is_whole = kept.checkpoint.is_file()
    for file in sorted(kept.existing_files(), key=kept.model.__eq__):  # It marks the rest as kept.
        move(file, folder.path / file.name)
    forget(folder)
    outcome = "is as it was before this resume" if is_whole else "keeps that model, for --init"
    return (
        f"Training has diverged: it scores {new:.1f} dB on training photos, where the saved model "
        f"scores {old:.1f} dB. {folder.path} {outcome}. Lower any rate that you raised, and check "
        "your own loss or method."
    )


@torch.no_grad()
def _scores(
    scene: Scene, like: Renderer, draws: list[Callable[[Camera], Rendering]]
) -> list[float]:
    """The PSNR of each way to draw, and last that of the photos' mean colours."""
    errors = []
    for view in scene.views[:: -(-len(scene.views) // _PHOTOS)]:
        photo = view.read().to(like.device)
        counted = slice(None) if photo.mask is None else photo.mask > 0
        target = photo.over(torch.tensor(like.background, device=like.device))[counted]
        pictures = [draw(world_camera(scene, view)).rgb.clamp(0, 1)[counted] for draw in draws]
        pictures.append(target.reshape(-1, 3).mean(0))
        errors.append(
            torch.stack([(each.nan_to_num() - target).square().mean() for each in pictures])
        )
    return [psnr(error) for error in torch.stack(errors).nanmean(0).tolist()]
