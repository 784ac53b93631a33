"""Fine-tuning, on the one training loop, of a model that is pruned and rounded along the way."""

from __future__ import annotations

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
from splatkit.formats.skz.values import OPPONENTS
from splatkit.methods.context import Clock, Setup
from splatkit.methods.settings import GrowthSettings, Rates, SplatSettings
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.placement import Placement
from splatkit.scenes import PhotoCache, View
from splatkit.training.loop import Trainer
from splatkit.training.reporting import Reporter, console_reporter
from splatkit.training.schedule import Feed, Schedule, ViewOrder
from splatkit.training.step import Step

# That of the means is in units of the median Gaussian's size.
_RATES = {
    "means": 6e-3,
    "log_scales": 5e-3,
    "quaternions": 1e-3,
    "opacity_logits": 2.5e-2,
    "sh0": 2.5e-3,
    "sh_rest": 1e-3,
}
_FINAL_SHARE = 0.1
# Adam's first steps move a row by the whole rate, however little it was seen.
_WARM_UP = 0.05
_MOST_SIZE_RATIO = 8
_SHRINK_INTERVAL = 10
_SHRINKAGE = 0.3


class _TuningMethod(SplatMethod):
    """Nothing grows. Columns in `held` stay as they are.

    Higher harmonics pay for their bits: about log(1 + |value| / step) each, which is descended
    apart from Adam, as AdamW treats weight decay, so that steps stay fused.
    """

    def __init__(self, setup: Setup, model: Gaussians, factors: Mapping[str, float]) -> None:
        super().__init__(setup)
        self._rates = {name: rate * factors.get(name, 1) for name, rate in _RATES.items()}
        self.held: set[str] = set()
        self.color_steps: Tensor | None = None
        # One rate serves all rows, and a part of a much finer scale must not be shaken apart.
        sizes = model.scales.amax(1)
        finest = min(sizes[rows].median().item() for rows in neighbourhoods(model))
        self._size = min(sizes.median().item(), _MOST_SIZE_RATIO * finest)

    def rates(self, clock: Clock) -> dict[str, float]:
        share = _FINAL_SHARE ** (clock.progress**2) * min(1, 0.1 + clock.progress / _WARM_UP)
        rates = {name: rate * share * (name not in self.held) for name, rate in self._rates.items()}
        return rates | {"means": rates["means"] * self._size}

    def refines_at(self, clock: Clock) -> bool:
        return clock.reaches(_SHRINK_INTERVAL) and "sh_rest" not in self.held

    def refine(self, table: Table, clock: Clock, census: Census) -> None:
        if self.color_steps is None:
            return
        opponents, steps = OPPONENTS.to(table.device), self.color_steps[:, None, None]
        values = table["sh_rest"] @ opponents.T
        pull = _SHRINKAGE * _SHRINK_INTERVAL * self.rates(clock)["sh_rest"] * steps
        pull = values.abs().add_(steps).reciprocal_().mul_(pull)
        values -= values.clamp(-pull, pull)
        torch.matmul(values, opponents, out=table["sh_rest"])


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
            squared_weight=0.0,
            opacity_penalty=0.0,
            depth_weight=0.0,
            rates=Rates(beta1=0.9, beta2=0.999),
            growth=GrowthSettings(strategy="none"),
        )
        scene = scene_of(views, model.offset)
        self._method = _TuningMethod(Setup(scene, settings, model.device), model, factors)
        columns = model.columns().items()
        self._kept = {name: getattr(model, name) for name in ("seen", "up", "crs", "map_comments")}
        self._table = Table({name: column.contiguous().clone() for name, column in columns})
        step, self._report = Step(self._method, Placement(self._table)), report
        self._trainer = Trainer(step, feed, Schedule(steps, 0))

    def advance(self, progress: float, color_steps: Tensor | None = None) -> Gaussians:
        """Train until this share of the run is done. Returns the model, with unit quaternions."""
        schedule, self._method.color_steps = self._trainer.schedule, color_steps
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
        everything = torch.ones(len(model), dtype=torch.bool, device=model.device)
        for name in self._method.held:
            self._table[name].copy_(getattr(model, name))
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
            feed = Feed(local, cache, ViewOrder(len(views), 0))
            yield Tuner(model, local, feed, steps, report, factors or {})
