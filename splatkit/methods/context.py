"""What the training loop tells a method."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.photo import Photo
from splatkit.methods.dynamic.settings import DynamicSettings
from splatkit.methods.splats.settings import SplatSettings
from splatkit.scenes import Scene


@dataclass(frozen=True, eq=False)
class Setup:
    """What a method is built from.

    Attributes:
        scene: with the training views only.
        max_gaussians: the user's limit, or 0 for none.
        initial: the model to start from, if any; with several `parts`, this part of it.
        part, parts: `initial_table` makes this one of so many equal parts of the rows.
    """

    scene: Scene
    settings: SplatSettings
    device: torch.device
    seed: int = 0
    max_gaussians: int = 0
    initial: Gaussians | None = None
    part: int = 0
    parts: int = 1
    dynamic: DynamicSettings = field(default_factory=DynamicSettings, kw_only=True)

    def random_seed(self, purpose: str, step: int = 0, part: int = 0) -> int:
        """Random numbers derive from the step, so a resumed run draws the same ones."""
        entropy = [self.seed, step, *purpose.encode(), *([part] if part else [])]
        return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]) >> 1

    def generator(self, purpose: str, step: int = 0, part: int = 0) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(self.random_seed(purpose, step, part))


@dataclass(frozen=True)
class Clock:
    """Where a step stands in its run.

    Attributes:
        step: the views trained on once this update is done. Schedules count views, not updates.
        progress: the share of the run, in steps or in time, that is over before this update.
        batch: the views in this update.
        is_scoring: whether a view is drawn for a score or a preview, and not to train on.
        is_recovering: whether the model has yet to get over a round of growth or a reset.
    """

    step: int
    progress: float
    batch: int = 1
    is_scoring: bool = False
    is_recovering: bool = False

    def reaches(self, interval: int) -> bool:
        """Whether a multiple of `interval` falls within this update."""
        return self.step % interval < self.batch

    def steps_until(self, progress: float) -> float:
        """From after this update to that share of the run; with a time limit, at its pace."""
        if not self.progress:
            return math.inf
        return round((self.step - self.batch) * progress / self.progress) - self.step


@dataclass(frozen=True, eq=False)
class Census:
    """All rows before a round of growth, for a method that is handed them a part at a time.

    Attributes:
        room: how many more rows memory holds.
        survey: the sum of the method's `survey` over all parts.
    """

    rows: int
    room: int
    survey: torch.Tensor


@dataclass(frozen=True, eq=False)
class Sample:
    """A training view, in the scene's local coordinates. `index` counts the training views.

    A view that is only scored has the index -1 and a black photo.
    """

    index: int
    camera: Camera
    photo: Photo
