"""The environment's surfels in training: how they start, what is counted of them, and their growth.

They lie among the table's shared tensors, so they are learned, checkpointed and saved like any.
"""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from splatkit.core.gaussians import Gaussians
from splatkit.core.table import Census, Table
from splatkit.core.transforms import even_directions, merge
from splatkit.methods.context import Clock, Setup
from splatkit.methods.reflective.parts import ENVIRONMENT, as_shared, environment_columns
from splatkit.methods.reflective.shading import trace_environment
from splatkit.methods.splats.densification import STATISTICS, BudgetedDensification, logit
from splatkit.methods.surface.shapes import facing
from splatkit.raster.surfels.project import FLAT_LOG_SCALE
from splatkit.tracing.tree import build_order

_ORDER = "tree_order"
SH_DEGREE = 1
# Shares of the budget that the two kinds of seed take.
_COPIED_SHARE, _DOME_SHARE = 0.25, 0.08
_DOME_RADII = 2.5
_SEED_OPACITY = 0.5


class Environment(BudgetedDensification):
    """It splits by the gradient to each mean times the distance, in place of one on screen."""

    def __init__(self, setup: Setup) -> None:
        share, growth = setup.settings.reflections.environment_share, setup.settings.growth
        growth = dataclasses.replace(growth, strategy="budget", density=growth.density * share)
        settings = dataclasses.replace(setup.settings, growth=growth)
        limit = math.ceil(share * setup.max_gaussians)
        super().__init__(dataclasses.replace(setup, settings=settings, max_gaussians=limit))

    def seeded(self, base: Gaussians, clock: Clock) -> Gaussians:
        """What the photos show directly is also what is near to reflect. A dome closes the rest."""
        generator = self.setup.generator("environment", clock.step)
        # Sampling without replacement, in proportion to opacity.
        priorities = base.opacities / torch.empty_like(base.opacities).exponential_(
            generator=generator
        )
        copied = base[priorities.argsort(descending=True)[: int(_COPIED_SHARE * self.budget)]]
        copied = dataclasses.replace(
            copied.with_sh_degree(0),
            opacity_logits=copied.opacity_logits.clamp_max(logit(_SEED_OPACITY)),
            extras={},
        )
        return merge([copied, self._dome(base)]).with_sh_degree(SH_DEGREE)

    def put(self, table: Table, own: Table) -> None:
        """Store the environment's own table in the run's, with a new tree."""
        own.state[_ORDER] = build_order(own["means"], own["log_scales"])
        table.shared |= as_shared(own.columns)
        others = {n: t for n, t in table.shared_state.items() if not n.startswith(ENVIRONMENT)}
        table.shared_state = others | as_shared(own.state)

    def refine(self, table: Table, clock: Clock, room: int) -> None:
        own = Table(environment_columns(table.shared), environment_columns(table.shared_state))
        if self.is_due(clock):
            self.apply(own, clock, Census(len(own), room, self.survey(own, clock)))
        self.put(table, own)

    def trace(self, table: Table, origins: Tensor, directions: Tensor) -> Tensor:
        model = Gaussians.from_columns(environment_columns(table.shared))
        key = ENVIRONMENT + STATISTICS
        statistics = table.shared_state.setdefault(key, origins.new_zeros(len(model), 2))

        def count(sums: Tensor) -> None:
            statistics[:, 0] += sums[:, 0]
            statistics[:, 1] += sums[:, 1] > 0

        order = table.shared_state[ENVIRONMENT + _ORDER]
        return trace_environment(model, origins, directions, order, count)

    def _dome(self, base: Gaussians) -> Gaussians:
        count = max(64, int(_DOME_SHARE * self.budget))
        outwards = even_directions(count).to(base.means)
        cameras = torch.stack([view.camera.position for view in self.setup.scene.views])
        centre = base.means.nanmedian(0).values.nan_to_num()
        distances = (base.means - centre).norm(dim=1).nan_to_num(0, 0)
        most_rows = distances.kthvalue(math.ceil(0.9 * len(base))).values.item()
        radius = _DOME_RADII * max(
            most_rows, (cameras.to(centre) - centre).norm(dim=1).max().item()
        )
        size = math.log(0.7 * radius * math.sqrt(4 * math.pi / count))
        return Gaussians(
            means=centre + radius * outwards,
            log_scales=outwards.new_tensor([size, size, FLAT_LOG_SCALE]).repeat(count, 1),
            quaternions=facing(outwards),
            opacity_logits=outwards.new_full((count,), logit(0.9)),
            sh0=outwards.new_zeros(count, 3),
            sh_rest=outwards.new_zeros(count, 0, 3),
        )
