"""Fine-tuning, on the one training loop, of a model that is pruned and rounded along the way."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from splatkit.compress.parts import neighbourhoods
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.core.memory import free_bytes
from splatkit.core.table import Census, Table
from splatkit.exporting.views import RenderCache, RenderedView, scene_of
from splatkit.methods.context import Clock, Setup
from splatkit.methods.settings import GrowthSettings, Rates, SplatSettings
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.placement import Placement
from splatkit.scenes import PhotoCache, View
from splatkit.training.loop import Trainer
from splatkit.training.reporting import Reporter, console_reporter
from splatkit.training.schedule import Feed, Schedule, ViewOrder
from splatkit.training.step import Step

# Where no steps are known. That of the means is in units of the median Gaussian's size.
_RATES = {
    "means": 6e-3,
    "log_scales": 5e-3,
    "quaternions": 1e-3,
    "opacity_logits": 2.5e-2,
    "sh0": 2.5e-3,
    "sh_rest": 1e-3,
}
# Elsewhere a value's rate is this share of the step that it would be rounded to.
_STEP_SHARE, _HARMONICS_STEP_SHARE = 0.08, 0.011
_FINEST_QUANTILE, _PACING_INTERVAL = 0.02, 10
_COOL_FROM, _FINAL_SHARE = 0.3, 0.03
# Adam's first steps move a row by the whole rate, however little it was seen.
_WARM_UP = 0.05
_MOST_SIZE_RATIO, _LARGEST_LOGIT = 8, 30.0
_SEED = 0


class _TuningMethod(SplatMethod):
    """Nothing grows. Columns in `held` stay as they are.

    A value that matters little can learn fast without harm, so each gets a rate of its own. Fused
    Adam has one for each column: that is the finest values', and every few steps the way that each
    value has come is stretched to what its own rate would have made it.

    Attributes:
        span: the shares of the run between which the rates warm up and cool down.
    """

    def __init__(self, setup: Setup, model: Gaussians, factors: Mapping[str, float]) -> None:
        super().__init__(setup)
        self.held: set[str] = set()
        self.span = 0.0, 1.0
        self._rates = {name: rate * factors.get(name, 1) for name, rate in _RATES.items()}
        # A part of a much finer scale must not be shaken apart.
        sizes = model.scales.amax(1)
        finest = min(sizes[rows].median().item() for rows in neighbourhoods(model))
        self._rates["means"] *= min(sizes.median().item(), _MOST_SIZE_RATIO * finest)
        self._stretches: dict[str, Tensor] = {}
        self._before: dict[str, Tensor] = {}

    def pace(self, table: Table, steps: Mapping[str, Tensor]) -> None:
        """From now on, learn each value at a rate in proportion to its step."""
        self._stretches, self._before = {}, {}
        # Other programs store 0 and 1 as infinite logits, from which there is no way to stretch.
        table["opacity_logits"].clamp_(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        for name, own in steps.items():
            if name not in self.held:
                finest = own.flatten().kthvalue(math.ceil(_FINEST_QUANTILE * own.numel())).values
                share = _HARMONICS_STEP_SHARE if name == "sh_rest" else _STEP_SHARE
                self._rates[name] = share * finest.item()
                self._stretches[name], self._before[name] = own / finest, table[name].clone()

    def rates(self, clock: Clock) -> dict[str, float]:
        start, end = self.span
        progress = min(max((clock.progress - start) / (end - start), 0), 1)
        cooling = (1 - progress) / (1 - _COOL_FROM) + _FINAL_SHARE
        share = min(1, cooling) * min(1, 0.1 + progress / _WARM_UP)
        return {name: rate * share * (name not in self.held) for name, rate in self._rates.items()}

    def refines_at(self, clock: Clock) -> bool:
        return bool(self._stretches) and clock.reaches(_PACING_INTERVAL)

    def refine(self, table: Table, clock: Clock, census: Census) -> None:
        for name, stretch in self._stretches.items():
            table[name].copy_(self._before[name].lerp_(table[name], stretch))


class Tuner:
    """A run that its owner advances in stages, changing the rows between them."""

    def __init__(
        self,
        model: Gaussians,
        views: Sequence[View],
        feed: Feed,
        steps: int,
        report: Reporter,
        factors: Mapping[str, float],
    ) -> None:
        settings = SplatSettings(
            sh_degree=model.sh_degree,
            sh_interval=0,
            antialiased=model.antialiased,
            background=model.background,
            solid=False,
            exposure=False,
            refine_poses=False,
            ssim_weight=0.2,
            squared_weight=10.0,
            opacity_penalty=0.0,
            depth_weight=0.0,
            rates=Rates(beta1=0.8, beta2=0.99),
            growth=GrowthSettings(strategy="none"),
        )
        scene = scene_of(views, model.offset)
        self._method = _TuningMethod(Setup(scene, settings, model.device), model, factors)
        columns = model.columns().items()
        self._kept = {name: getattr(model, name) for name in ("seen", "up", "crs", "map_comments")}
        self._table = Table({name: column.contiguous().clone() for name, column in columns})
        step, self._report = Step(self._method, Placement(self._table)), report
        self._trainer = Trainer(step, feed, Schedule(steps, 0))

    def advance(
        self,
        progress: float,
        steps: Mapping[str, Tensor] | None = None,
        cooled_by: float = 1.0,
    ) -> Gaussians:
        """Train until this share of the run is done. Returns the model, with unit quaternions.

        Args:
            steps: as `column_steps` gives them.
            cooled_by: the share of the run at which the rates reach their lowest.
        """
        schedule = self._trainer.schedule
        self._method.span = self._method.span[0], cooled_by
        self._method.pace(self._table, steps or {})
        for now in self._trainer.run(lambda: schedule.progress >= progress):
            self._report(now)
        model = self._trainer.model().map_columns(torch.clone)
        quaternions = torch.nn.functional.normalize(model.quaternions)
        return replace(model, quaternions=quaternions, **self._kept)

    def keep(self, rows: Tensor) -> None:
        self._trainer.step.release()
        self._table.take_rows(rows)

    def hold(self, model: Gaussians, free: Sequence[str]) -> None:
        """Go on from `model`, which has the same rows, learning only the columns in `free`."""
        self._method.held = set(STANDARD_COLUMNS) - set(free)
        self._method.span = min(self._trainer.schedule.progress, 0.99), 1.0
        everything = torch.ones(len(model), dtype=torch.bool, device=model.device)
        for name in STANDARD_COLUMNS:
            self._table[name].copy_(getattr(model, name))
        for name in self._method.held:
            self._table.reset_state(everything, name)


@contextmanager
def tuning(
    model: Gaussians, views: Sequence[View], steps: int, factors: Mapping[str, float] | None = None
) -> Iterator[Tuner]:
    """`views` have their cameras in world coordinates. `factors` multiply columns' rates."""
    cache_type = RenderCache if isinstance(views[0], RenderedView) else PhotoCache
    with cache_type(views, free_bytes(model.device, 0) // 4, model.device) as cache:
        local = [replace(view, camera=view.camera.with_origin(model.offset)) for view in views]
        with console_reporter() as report:
            feed = Feed(local, cache, ViewOrder(len(views), _SEED))
            yield Tuner(model, local, feed, steps, report, factors or {})
