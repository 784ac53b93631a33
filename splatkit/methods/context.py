"""What the training loop asks of a method, and what it tells it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.photo import Photo
from splatkit.core.table import Census, Table
from splatkit.kernels.status import Status
from splatkit.methods.settings import DynamicSettings, SplatSettings
from splatkit.scenes import Scene
from splatkit.scenes.stereo.adjustment import Adjustment
from splatkit.scenes.stereo.depth_maps import DepthMaps
from splatkit.scenes.stereo.exposures import Exposures


@dataclass(frozen=True, eq=False)
class Setup:
    """What a method is built from.

    Attributes:
        scene: with the training views only.
        max_gaussians: the user's limit, or 0 for none.
        initial: the model to start from, if any; with several `parts`, this part of it.
        part, parts: `initial_table` makes this one of so many equal parts of the rows.
        steps: the run's length, or 0 where that is not known beforehand.
        region: where a scene is seeded a region at a time, its number.
        densification: the user's rule, in place of that which the settings name.
        depth_maps: gives coarse ones of some training photos, which it makes when first called.
        adjustment: what a bundle adjustment has changed of the scene's cameras, if anything.
        exposures: the photos', where they follow the viewpoint.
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
    steps: int = field(default=0, kw_only=True)
    region: int = field(default=0, kw_only=True)
    densification: Callable[[Setup], Any] | None = field(default=None, kw_only=True)
    depth_maps: Callable[[], DepthMaps | None] = field(default=lambda: None, kw_only=True)
    adjustment: Adjustment | None = field(default=None, kw_only=True)
    exposures: Exposures | None = field(default=None, kw_only=True)

    @property
    def has_random_background(self) -> bool:
        """Against changing colours, only the right opacity can match a photo."""
        settings = self.settings
        return (settings.solid and not any(settings.background)) or self.scene.has_alpha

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
        is_recovering: whether the model has yet to get over a round of densification or a reset.
    """

    step: int
    progress: float
    batch: int = 1
    is_scoring: bool = False
    is_recovering: bool = False

    @property
    def length(self) -> int:
        """The run's steps; with a time limit, at its pace so far. It is 0 at the first update."""
        return round((self.step - self.batch) / self.progress) if self.progress else 0

    def reaches(self, interval: int) -> bool:
        """Whether a multiple of `interval` falls within this update."""
        return self.step % interval < self.batch

    def steps_until(self, progress: float) -> float:
        """From after this update to that share of the run; with a time limit, at its pace."""
        if not self.progress:
            return math.inf
        return round((self.step - self.batch) * progress / self.progress) - self.step


@dataclass(frozen=True, eq=False)
class Sample:
    """A training view, in the scene's local coordinates. `index` counts the training views.

    A view that is only scored has the index -1 and a black photo. Where `photo` is a band of the
    whole, it begins at `first_row`.
    """

    index: int
    camera: Camera
    photo: Photo
    first_row: int = 0


class Method:
    """What is learned. All that it must remember across a resume lives in the table."""

    name: str

    def initial_table(self) -> Table:
        raise NotImplementedError

    def rates(self, clock: Clock) -> dict[str, float]:
        """The learning rate of every tensor that is learned."""
        raise NotImplementedError

    def after_update(self, table: Table, clock: Clock, status: Status) -> None:
        """A change to make after every update, unless `status` says that the update was void."""

    def refines_at(self, clock: Clock) -> bool:
        """Whether a round of densification and pruning follows this step."""
        return False

    def recovery_steps(self, clock: Clock) -> int:
        """How long the model needs to get over the round that follows this step.

        The run does not end, change its optimiser or write its model on Ctrl-C before then.
        """
        return 0

    def survey(self, table: Table, clock: Clock) -> Tensor:
        """What `refine` must know of all rows, as float64 on the host that adds up over parts."""
        return torch.zeros(0).double()

    def refine(self, table: Table, clock: Clock, census: Census) -> None:
        """Densify and prune these rows, which may be a part of all.

        Each part finds the shared tensors as they were, and the first part's changes are kept.
        """

    def model(self, table: Table) -> Any:
        """The Gaussians that are scored and saved, of these rows, which may be a part of all.

        Where the table has no columns, it is a neural field instead.
        """
        raise NotImplementedError

    def attachments(self, table: Table) -> dict[str, Any]:
        """Further results from the shared tensors, as JSON by file name."""
        return {}

    def report(self, table: Table) -> dict[str, Any]:
        """At the end of a run: say what it found, and return further entries of metrics.json."""
        return {}
