"""Photo corrections: what lies between the scene and one photo, its appearance and its pose.

This says which a run has, how fast they are learned and what they found. Their kernels are in
`raster/corrections.py`. They are shared tensors of the table, and only vignettes enter the model.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import log
from splatkit.core.gaussians import Gaussians
from splatkit.core.table import Table
from splatkit.core.transforms import transform
from splatkit.core.vignette import STOPS_PER_LOG_GAIN, Vignette, nearest_lens, relative_focal
from splatkit.kernels.arguments import Arguments, constant
from splatkit.methods.context import Clock, Sample, Setup
from splatkit.methods.splats.poses import PoseRefiner
from splatkit.raster.blend import Blended
from splatkit.raster.corrections import (
    COLORS,
    EXPOSURE,
    POSE,
    TONE,
    VIGNETTE,
    Corrector,
    Rows,
)
from splatkit.scenes.scene import View, photo_numbers

NAMES = EXPOSURE, TONE, VIGNETTE, POSE
# The steps until a render is good enough to correct a photo by, and the share of the run until it
# is good enough for the local grid.
_WARM_UP, _TONE_START = 30, 0.2
# Of a photo's rate: that of a lens, which is seen at every step, and what is left at the end.
_LENS_SHARE, _FINAL_SHARE = 0.02, 0.7
# Less is not worth keeping or telling.
_LEAST_STOPS = 0.1
_FINDINGS = {
    "exposure_stops": (_LEAST_STOPS, "exposure varies by {:.1f} stops"),
    "following_stops": (0.3, "some views stay {:.1f} stops brighter as they were shot"),
    "tone_mapped_share": (0.05, "{:.0%} of the photos needed a local grid"),
    "vignette_stops": (_LEAST_STOPS, "the corners are {:.1f} stops darker"),
    "pose_degrees": (0.01, "the poses were off by {:.2f} degrees"),
    "focal_change": (0.001, "the focal length was changed by {:+.1%}"),
}


class PhotoCorrections:
    """
    Args:
        unusable: the settings that the method cannot honour, each with its reason.

    Attributes:
        applied: EXPOSURE once colours have been corrected, and POSE once a camera has. A method's
            own `render` or `loss` may pass them by, and they are then not learned either.
    """

    def __init__(self, setup: Setup, unusable: Mapping[str, str]) -> None:
        self._scene, self._settings, self._unusable = setup.scene, setup.settings, unusable
        self._random_background, self._adjustment = setup.has_random_background, setup.adjustment
        self._exposures = setup.exposures
        self.applied: set[str] = set()
        self._latest: tuple[list[int], Corrector | None] = [], None

    @cached_property
    def names(self) -> list[str]:
        """Of the corrections that are on."""

        def is_on(*settings: str) -> bool:
            return all(getattr(self._settings, s) and s not in self._unusable for s in settings)

        wanted = {
            EXPOSURE: is_on("exposure"),
            TONE: is_on("exposure", "local_tone") and self._lenses.focals,
            VIGNETTE: is_on("vignette") and self._lenses.focals,
            POSE: is_on("refine_poses"),
        }
        return [name for name in NAMES if wanted[name] and self._scene.views]

    def initial_tensors(self, device: torch.device) -> dict[str, Tensor]:
        photos, lenses = len(set(photo_numbers(self._scene))), len(self._lenses.focals)
        shapes = {TONE: (photos, constant("TONE_FLOATS")), VIGNETTE: (lenses, 2)}
        tensors = {n: torch.zeros(shapes.get(n, (photos, 6)), device=device) for n in self.names}
        if self._exposures and EXPOSURE in tensors:
            tensors[EXPOSURE][:, :3] = torch.from_numpy(self._exposures.stray)
        return tensors

    def corrector(self, table: Table) -> Corrector | None:
        """The same one for as long as the table keeps its tensors."""
        if not (values := self._values(table)):
            return None
        if (key := list(map(id, values.values()))) != self._latest[0]:
            _migrate(table)
            views = self._view_facts().to(table.device)
            self._latest = key, Corrector(views, values, self._random_background)
        return self._latest[1]

    def rates(self, clock: Clock, is_blank: bool = False) -> Arguments:
        """CorrectionRates. Each waits until the render is good enough to tell it.

        Args:
            is_blank: whether the model has yet to get over a reset of its opacities.
        """
        is_ready = clock.step > _WARM_UP and not is_blank
        decay = self._settings.correction_rate * _FINAL_SHARE**clock.progress * is_ready
        colors, cameras = (decay * (name in self.applied) for name in (EXPOSURE, POSE))
        of_lens = min(_LENS_SHARE, 1 / clock.batch)
        return Arguments(
            "CorrectionRates",
            exposure=colors,
            vignette=of_lens * colors,
            tone=colors * (clock.progress > _TONE_START),
            pose=cameras,
            caution=self._settings.correction_caution,
        )

    def camera(self, table: Table, sample: Sample) -> Camera:
        values, camera = self._values(table), sample.camera
        if POSE not in values or sample.index < 0:
            return camera
        self.applied.add(POSE)
        pose = self._poses.pose(values[POSE], sample.index, camera)
        return camera.replace(world_to_camera=pose)

    def targets(
        self, table: Table, sample: Sample, view: Blended, background: Tensor, **outputs: Tensor
    ) -> Tensor | None:
        """The photo with the scene's own look, in front of `background`. None where it has that."""
        corrector, image = self.corrector(table), view.image
        if not (corrector and corrector.has_colors) or not fits(sample, image):
            return None
        self.applied.add(EXPOSURE)
        targets = torch.empty(image.shape, device=image.device)
        planes, rows = (image, view.alpha), rows_of(sample)
        corrector.compare(
            sample.index, planes, sample.photo, background, rows, targets=targets, **outputs
        )
        return targets

    def as_recorded(
        self, table: Table, sample: Sample, view: Blended, background: Tensor
    ) -> Tensor:
        """The render with this photo's look, differentiably."""
        gains = torch.empty(view.image.shape, device=view.image.device)
        targets = self.targets(table, sample, view, background, gains=gains)
        if targets is None:
            return view.image
        return torch.addcmul(sample.photo.over(background.to(gains)), gains, view.image - targets)

    def vignettes(self, table: Table) -> tuple[Vignette, ...]:
        if VIGNETTE not in (values := self._values(table)):
            return ()
        rows = zip(self._lenses.focals, values[VIGNETTE].tolist(), strict=True)
        found = tuple(Vignette(focal, *terms) for focal, terms in rows)
        return found if any(abs(each.corner_stops) >= _LEAST_STOPS for each in found) else ()

    def report(self, table: Table) -> dict[str, float]:
        """Say in a line what was found, and return its figures. What is off has none."""
        values = {name: each.cpu() for name, each in self._values(table).items()}
        values = {
            n: v for n, v in values.items() if (EXPOSURE if n in COLORS else POSE) in self.applied
        }
        found = {}
        if EXPOSURE in values:
            stops = STOPS_PER_LOG_GAIN * values[EXPOSURE][:, :3].mean(1)
            found["exposure_stops"] = (stops.max() - stops.min()).item()
            if self._exposures:
                following = np.ptp(self._exposures.following.mean(1))
                found["following_stops"] = STOPS_PER_LOG_GAIN * float(following)
        if TONE in values:
            is_mapped = values[TONE].square().mean(1).sqrt() * STOPS_PER_LOG_GAIN > _LEAST_STOPS
            found["tone_mapped_share"] = is_mapped.float().mean().item()
        if VIGNETTE in values:
            found["vignette_stops"] = max([0.0, *(v.corner_stops for v in self.vignettes(table))])
        if POSE in values:
            found["pose_degrees"] = math.degrees(values[POSE][:, :3].square().sum(1).mean().sqrt())
        if adjusted := self._adjustment:
            found["pose_degrees"] = math.hypot(found.get("pose_degrees", 0), adjusted.degrees)
            found["focal_change"] = adjusted.zoom - 1
        said = [
            text.format(found[n])
            for n, (least, text) in _FINDINGS.items()
            if abs(found.get(n, 0)) >= least
        ]
        if found:
            log.info(f"Photo corrections: {', '.join(said) or 'none was needed'}.")
        passed_by = [
            f"{name}, which its method or optimiser passes by"
            for name in self.names
            if name not in values
        ]
        left_out = [
            f"--splats.{setting.replace('_', '-')}, since {reason}"
            for setting, reason in self._unusable.items()
            if getattr(self._settings, setting)
        ]
        for each in left_out + passed_by:
            log.info(f"The run trained without {each}.")
        return found

    def attachments(self, table: Table) -> dict[str, Any]:
        """The refined poses, in the input's coordinates."""
        corrections = self._values(table).get(POSE)
        if corrections is None and not self._adjustment:
            return {}
        if corrections is None:
            corrections = torch.zeros(len(self._scene.views), 6)
        poses, origin = {}, np.negative(self._scene.offset)
        settled = self._poses.settled_poses(corrections)
        for view, pose in zip(self._scene.views, settled, strict=True):
            refined = view.camera.replace(world_to_camera=pose).with_origin(origin)
            poses[view.name] = refined.world_to_camera.tolist()
        zoom = {"focal_scale": self._adjustment.zoom} if self._adjustment else {}
        return {"poses.json": {"version": 1, "world_to_camera": poses, **zoom}}

    def way_back(self, table: Table) -> Tensor | None:
        poses = self._values(table).get(POSE)
        return None if poses is None or not poses.any() else self._poses.way_back(poses)

    def _values(self, table: Table) -> dict[str, Tensor]:
        """A method's own `initial_table` may have left them out."""
        return {
            name: table.shared[name]
            for name in NAMES
            if name in table.shared and name in self.names
        }

    def _view_facts(self) -> Tensor:
        poses, exposures, rows = self._poses, self._exposures, []
        slack = float(exposures.following.std()) if exposures else 0.0
        for index, view in enumerate(self._scene.views):
            photo = int(poses.photos[index])
            facts = Arguments(
                "ViewFacts",
                photo=photo,
                stray_gains=exposures.stray[photo].tolist() if exposures else [0.0] * 3,
                gain_slack=slack,
                lens=self._lenses.of_views[index],
                subject_depth=poses.depths[index].item(),
                face=poses.faces[index].flatten().tolist(),
                intrinsics=np.divide(
                    view.camera.intrinsics, 2 * [view.camera.width, view.camera.height]
                ),
                nearness=poses.nearness[index].flatten().tolist(),
            )
            rows.append(facts.to_tensor())
        return torch.stack(rows)

    @cached_property
    def _poses(self) -> PoseRefiner:
        return PoseRefiner(self._scene)

    @cached_property
    def _lenses(self) -> _Lenses:
        return _Lenses(self._scene.views)


class _Lenses:
    """Told apart by their field of view, since a solver may give each photo intrinsics of its own.

    Attributes:
        focals: each lens's, in units of the photo's diagonal.
        of_views: each view's lens, or -1 for a face, whose middle is not that of a lens.
    """

    def __init__(self, views: Sequence[View]) -> None:
        self.focals: list[float] = []
        self.of_views = [-1 if view.face else self._number(view.camera) for view in views]

    def _number(self, camera: Camera) -> int:
        focal = relative_focal(camera.K, camera.width, camera.height)
        if (lens := nearest_lens(self.focals, focal)) is None:
            lens = len(self.focals)
            self.focals.append(focal)
        return lens


def fits(sample: Sample, image: Tensor) -> bool:
    """Whether this is a render of a training photo. A method's own may be of anything."""
    return sample.index >= 0 and image.shape == sample.photo.rgb.shape


def rows_of(sample: Sample) -> Rows:
    first, last = sample.first_row, sample.first_row + len(sample.photo.rgb)
    return Rows(first, first, last, max(last, sample.camera.height))


def _migrate(table: Table) -> None:
    """Release 0.1 learned these by Adam, and took their mean off each time that it used them."""
    for name in (EXPOSURE, POSE):
        if table.shared_state.pop(f"{name}.first", None) is not None:
            del table.shared_state[f"{name}.second"]
            table[name].sub_(table[name].mean(0))


def settled(model: Gaussians, way_back: Tensor | None) -> Gaussians:
    """The model without the drift that it has had along with its cameras."""
    if way_back is None:
        return model
    affine = way_back[:3].to(model.means)
    means = model.means @ affine[:, :3].T + affine[:, 3]
    return dataclasses.replace(transform(model, way_back[:3, :3]), means=means, offset=model.offset)
