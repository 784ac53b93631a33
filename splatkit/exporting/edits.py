"""A model that is about to be exported, with the views that it is fitted to and judged by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from splatkit.compress.cameras import made_up_cameras
from splatkit.compress.parts import placed_rows
from splatkit.compress.pruning import find_floaters
from splatkit.core import clip, elastic, transforms
from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.framing import around_subject, guess_up
from splatkit.core.gaussians import Gaussians
from splatkit.core.images import to_bytes
from splatkit.exporting.calibration import calibrated_with, moved_scene
from splatkit.exporting.options import Edits
from splatkit.exporting.scoring import score_on_photos, score_on_renders
from splatkit.exporting.views import evenly, rendered_views
from splatkit.formats import read_model
from splatkit.methods.drawing import renderer_for
from splatkit.methods.merging import merge
from splatkit.raster.project import project
from splatkit.scenes import Scene, View
from splatkit.scenes.capture import Split
from splatkit.scenes.scene import world_camera
from splatkit.training.held_out import seen_by, unseen

# How many are made up at least, and how many are to show each patch of the model.
# Tuning needs the most, or the model would learn to look right from those alone.
_MEASURED_CAMERAS, _TUNED_CAMERAS, _SCORED_CAMERAS = (64, 4), (300, 8), (12, 1)
_CHECKED_PHOTOS, _CHECKED_ROWS = 5, 50_000
# The rows that a spot check draws in all, and the most that it places its cameras by.
_SPOT_CHECKED_ROWS, _MOST_PLACING_ROWS = 2_000_000, 300_000
_STRAY_SHARE = 0.005


@dataclass(frozen=True, eq=False)
class EditedModel:
    """Views that it gives have their cameras in world coordinates.

    Attributes:
        model: What is to be written.
        original: What the file should look like: `model` before its SH degree was lowered.
        whole: `original` with its floaters, which gives the figures "before".
        scene: The capture, moved along with the model, or None.
        use_photos: False where the photos no longer show the model, as after a crop.
        tune_on_photos: False where the model is meant to differ from them, as in exposure.
        merged: Whether the model has parts that the scene's cameras may not see.
        is_subset: Whether it was taken from an elastic model, and is to be written as it is.
        turn: The rotation that stands the file upright.
    """

    model: Gaussians
    original: Gaussians
    whole: Gaussians
    scene: Scene | None = None
    use_photos: bool = True
    tune_on_photos: bool = True
    merged: bool = False
    is_subset: bool = False
    turn: np.ndarray | None = None

    @cached_property
    def cameras(self) -> list[Camera]:
        """The training cameras, and made-up ones where those leave a part out."""
        return self._cameras(_MEASURED_CAMERAS)

    @property
    def needs_made_up_cameras(self) -> bool:
        return not (self._views("train") and self._is_covered)

    def fitted_views(self, *, tuned: bool) -> list[View]:
        """The training photos, or renders of the original. Never a held-out photo."""
        use_photos = self.use_photos and self.tune_on_photos and self._is_covered
        photos = self._views("train") if use_photos else []
        wanted = _TUNED_CAMERAS if tuned else _MEASURED_CAMERAS
        return photos or rendered_views(self.original, self._cameras(wanted), with_alpha=True)

    def score(self, decoded: Gaussians, has_fixed_steps: bool = False) -> dict[str, Any]:
        """Against the held-out photos, or else the original, from cameras not used before.

        A format with fixed steps harms all parts alike, and warns of what it clips.
        """
        if self.scene is not None and self.use_photos and self._is_covered:
            views = unseen(self.scene, self.scene.test, self.whole.seen)
            if views and (scores := score_on_photos(self.whole, decoded, views)):
                return scores
        cameras = [view.camera for view in self._views("test")]
        if not (cameras and self._is_covered):
            if has_fixed_steps and len(decoded) == len(self.original):
                is_small = len(decoded) <= _MOST_PLACING_ROWS
                cameras += self._spot_check()
                return score_on_renders(self.original, decoded, cameras, by_parts=is_small)
            cameras += made_up_cameras(self._with_up, *_SCORED_CAMERAS, seed=1)
        return score_on_renders(self.original, decoded, cameras)

    def _spot_check(self) -> list[Camera]:
        model = replace(self.original, up=self.model.up)
        count = min(max(_SPOT_CHECKED_ROWS // len(model), 2), _SCORED_CAMERAS[0])
        if len(model) <= _MOST_PLACING_ROWS:
            return made_up_cameras(model, count, 0, seed=1)[:count]
        framing = around_subject(model)
        return [framing.camera(number / count, 800, 600) for number in range(count)]

    @cached_property
    def _with_up(self) -> Gaussians:
        """The original, so that its up is guessed only once."""
        x, y, z = guess_up(self.original).tolist()
        return replace(self.original, up=(x, y, z))

    @cached_property
    def _is_covered(self) -> bool:
        """Whether the capture takes in the whole model, which one merged earlier may exceed."""
        if self.scene is None or self.merged:
            return False
        outside = self.whole[:: 1 + len(self.whole) // _CHECKED_ROWS]
        most = _STRAY_SHARE * len(outside)
        outside = outside[placed_rows(outside) & (outside.opacities > 0.2)]
        for view in self.scene.views:
            outside = outside[~project(outside, world_camera(self.scene, view)).visible]
            if len(outside) <= most:
                return True
        log.info(
            f"Parts of the model lie outside all photos of {self.scene.path}, so it is "
            "fitted to its own renders."
        )
        return False

    def _cameras(self, made_up: tuple[int, int]) -> list[Camera]:
        known = [view.camera for view in self._views("train")]
        if self.needs_made_up_cameras:
            return known + made_up_cameras(self._with_up, *made_up)
        return known

    def _views(self, split: Split) -> list[View]:
        return self.scene.in_world(split) if self.scene else []


def is_shown_by(model: Gaussians, scene: Scene) -> bool:
    """Whether the model is nearer to any of a few photos than that photo's mean colour is."""
    for view in evenly(scene.views, _CHECKED_PHOTOS):
        try:
            photo = view.read().to(model.device)
        except InputError:
            return True  # Whatever reads it next will say so.
        target = photo.over(model.means.new_tensor(model.background))
        image = to_bytes(renderer_for(model).draw(world_camera(scene, view)).rgb) / 255
        counted = slice(None) if photo.mask is None else photo.mask > 0
        image, target = image[counted].reshape(-1, 3), target[counted].reshape(-1, 3)
        if (image - target).square().sum() <= (target - target.mean(0)).square().sum():
            return True
    return False


def apply_edits(model: Gaussians, edits: Edits, scene: Scene | None = None) -> EditedModel:
    others = [(path, read_model(path)) for path in edits.merge]
    if not clip.is_clip(model):
        others = [(path, other.at_time(0)) for path, other in others]
    added = [replace(other, seen=seen_by(path, scene, other.seen)) for path, other in others]
    if edits.moves or added:  # They start from the coordinates that the user measures in.
        model, scene = calibrated_with(model, scene)
    model = merge([model, *(calibrated_with(other, None)[0] for other in added)])
    if edits.crop is not None:
        model = _cropped(model, edits.crop)
    if edits.moves:
        known = clip.is_clip(model) or elastic.is_elastic(model) or transforms.further_sets(model)
        if (model.extras or model.shared) and edits.reshapes and not known:
            log.warning("The method's own tensors are not turned or scaled with the model.")
        matrix = _similarity(edits)
        model = transforms.transform(model, matrix)
        scene = None if scene is None else moved_scene(scene, matrix, edits.scale, model.offset)
    whole = model
    if edits.drop_floaters:
        floaters = find_floaters(model)
        log.info(f"Dropping {int(floaters.sum()):,} floaters of {len(model):,} Gaussians.")
        model = model[~floaters]
    degree = min(model.sh_degree, 3 if edits.sh_degree is None else edits.sh_degree)
    lowered = model if degree == model.sh_degree else model.with_sh_degree(degree)
    use_photos = not edits.merge and edits.crop is None and (scene is None or scene.has_photos)
    return EditedModel(lowered, model, whole, scene, use_photos, merged=bool(edits.merge))


def _cropped(model: Gaussians, corners: Sequence[float]) -> Gaussians:
    inside = transforms.in_box(model, corners)
    if not inside.any():
        span = np.quantile(np.nan_to_num(transforms.places(model)), [0.05, 0.95], axis=0).ravel()
        remedy = f"Most of the model lies within {' '.join(f'{x:.2f}' for x in span)}"
        raise InputError("--crop", "holds no Gaussians", remedy)
    return model[inside]


def _similarity(edits: Edits) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    matrix = np.eye(4)
    turn = Rotation.from_euler("xyz", edits.rotate, degrees=True).as_matrix().round(15)
    matrix[:3, :3], matrix[:3, 3] = edits.scale * turn, edits.move
    return matrix
