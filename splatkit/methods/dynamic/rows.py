"""A clip's columns while it trains.

Motion is learned per `UNIT`, a fixed copy of the row's duration. One rate of Adam's then moves a
brief Gaussian as far within its life as a lasting one.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from splatkit.core import clip
from splatkit.core.gaussians import Gaussians
from splatkit.core.harmonics import rgb_to_sh0
from splatkit.core.table import Table

UNIT = "clip.unit"
# No row is ever further from the middle of the clip than this.
_LONGEST_UNIT = 0.5
_SHORTEST_UNIT = 1e-4
# In durations: where an opaque row has faded from sight, with room for momentum to carry it on.
_LIFE = 3.0
_SIGHTED_OPACITY = 0.3
Columns = dict[str, Tensor]


def in_time(still: Gaussians, times: Tensor, duration: float) -> Columns:
    """Rows at rest."""
    zeros = still.means.new_zeros
    return still.columns() | {
        clip.TIME: times.to(still.means),
        clip.LOG_DURATION: zeros(len(still)) + math.log(duration),
        clip.MOTION: zeros(len(still), 3, 3),
        clip.SPIN: zeros(len(still), 4),
        UNIT: zeros(len(still)) + min(duration, _LONGEST_UNIT),
    }


def from_sightings(sightings: Tensor, duration: float, motions: Tensor | None = None) -> Columns:
    """`motions` [N, 3, 3] are in the clip's own time, as a model has them."""
    points, colors, sizes, times = sightings.split([3, 3, 1, 1], 1)
    still = Gaussians(
        means=points,
        log_scales=sizes.log().repeat(1, 3),
        quaternions=torch.eye(4).to(points)[:1].repeat(len(points), 1),
        opacity_logits=points.new_full([len(points)], _SIGHTED_OPACITY).logit(),
        sh0=rgb_to_sh0(colors),
        sh_rest=points.new_zeros(len(points), 0, 3),
    )
    columns = in_time(still, times[:, 0], duration)
    if motions is None:
        return columns
    return columns | _scaled(columns | {clip.MOTION: motions}, columns[UNIT])


def from_clip(model: Gaussians) -> Columns:
    columns = model.with_sh_degree(0).columns()
    kept = [name for name in columns if name not in model.extras] + [*clip.TEMPORAL_COLUMNS]
    return {name: columns[name].float() for name in kept} | {UNIT: torch.ones(len(model))}


def append(table: Table, columns: Columns) -> None:
    """Columns that the new rows lack, and their state, start from zero."""
    count, groups = len(table), (table.columns, table.state)
    try:
        for group in groups:
            for name, old in group.items():
                zeros = old.new_zeros(len(columns["means"]), *old.shape[1:])
                group[name] = torch.cat([old.detach(), columns.get(name, zeros).to(old)])
    except (MemoryError, RuntimeError):  # Out of memory, the table must stay whole to save.
        for group in groups:
            group |= {name: tensor[:count] for name, tensor in group.items()}
        raise


def renew_units(table: Table) -> None:
    """Make each row's unit its present duration, and leave its motion as it is."""
    units = table[clip.LOG_DURATION].exp().clamp(_SHORTEST_UNIT, _LONGEST_UNIT)
    table.columns |= _scaled(table.columns, units / table[UNIT]) | {UNIT: units}


def per_clip(columns: Columns) -> Columns:
    """The columns of the model, differentiably."""
    kept = {name: column for name, column in columns.items() if name != UNIT}
    return kept | _scaled(columns, 1 / columns[UNIT].clamp_min(_SHORTEST_UNIT))


def travel(columns: Columns) -> Tensor:
    """[N]: at most how far each row moves from its mean while it shows."""
    reach = (columns[clip.TIME] - 0.5).abs() + 0.5
    units = reach.minimum(_LIFE * columns[clip.LOG_DURATION].exp())
    units /= columns[UNIT].clamp_min(_SHORTEST_UNIT)
    first, second, third = columns[clip.MOTION].norm(dim=2).unbind(1)
    return units * (first + units * (second + units * third))


def _scaled(columns: Columns, factors: Tensor) -> Columns:
    squares = factors * factors
    powers = torch.stack([factors, squares, squares * factors], 1)
    return {
        clip.MOTION: columns[clip.MOTION] * powers[..., None],
        clip.SPIN: columns[clip.SPIN] * factors[:, None],
    }
