"""Rate control: from a size, or the default quality, to the price of a bit and what it buys.

The price is the mean squared pixel error that one bit must save. A value of sensitivity h, rounded
to a step s, adds the error h s^2 / 12 and takes -log2(s) bits, so the best step has
h s^2 = 6 price / ln 2. Rows that want like steps share a class.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from splatkit.compress.contribution import Sensitivity
from splatkit.compress.pruning import most_important
from splatkit.core.gaussians import Gaussians
from splatkit.core.harmonics import rest_count
from splatkit.core.sizes import too_small
from splatkit.formats.skz.values import COLORS, OPPONENTS, Precision, class_centres, to_values
from splatkit.formats.skz.writer import encode_skz

# The error of a value that is one whole step off, in bits' worth.
_STEP_COST = 6 / math.log(2)
# Steps of three scales, the rotation, opacity and colour. Past these, errors are not quadratic.
_COARSEST = (0.7, 1.0, 1.5, 0.15, 0.125, 0.6)
_FINEST = 1e-4
# Moving a Gaussian also changes the order of blending, which no gradient shows.
_POSITION_WEIGHT = 2.0
# Neighbours lose the same harmonics, so those errors add up instead of cancelling.
_COLOR_WEIGHT = 3.0
_THINNEST = 1 / 8  # Of the position's step.
_DEAD_ZONE = 0.15  # In steps.
_ROWS_PER_CLASS, _MOST_CLASSES_PER_DEGREE = 2000, 32
_FITTED_ROWS, _ROUNDS = 20_000, 8
_MOST_TRIALS = 20
_LONGEST_LEAP = 5.0
# What a barely visible row takes. One that saves less error than these bits are worth is pruned.
_ROW_BITS = 60.0
_DEFAULT_ERROR = 1e-4
_PRICES = (1e-22, 1.0)
_SIZE_POWER = -0.3
_SAMPLED_ROWS = 40_000
# The shares of the rows that arrive first and second, in a file that is worth drawing early.
_TIERS, _LEAST_TIERED_ROWS = (0.05, 0.25), 20_000


def color_steps(sensitivity: Sensitivity, price: float) -> Tensor:
    """[N]: the best step for each row's SH coefficients."""
    return _sharpness(_COLOR_WEIGHT * sensitivity.color, price, _COARSEST[-1]).rsqrt()


def allocate(
    model: Gaussians, sensitivity: Sensitivity, price: float
) -> tuple[Gaussians, Precision]:
    """The model, nudged towards values that are cheap to store, and how finely to store it.

    `model` is as `storable` returns it.
    """
    sizes = model.scales.amax(1)
    widest = sizes.clamp_min(sizes.median())
    position_steps = _sharpness(_POSITION_WEIGHT * sensitivity.position, price, widest).rsqrt()
    exponents = position_steps.log2().nan_to_num(0, 100, -100).round().long()
    thinnest = (_THINNEST * position_steps).log().minimum(model.log_scales.amax(1))
    log_scales = model.log_scales.maximum(thinnest[:, None])

    # The stored rotation is a projection of the quaternion that stretches by 1 + |w|.
    rotation = sensitivity.rotation * (1 + model.quaternions[:, 0].abs()).square()
    measured = torch.column_stack(
        [sensitivity.log_scales, rotation, sensitivity.opacity, _COLOR_WEIGHT * sensitivity.color]
    )
    coarsest = measured.new_tensor(_COARSEST).expand_as(measured).clone()
    coarsest[:, :3].scatter_(1, log_scales.argsort(1, descending=True), coarsest[:, :3].clone())
    sharpness = _sharpness(measured, price, coarsest).clamp_max(_FINEST**-2)

    opponents = OPPONENTS.to(model.device)
    harmonics = model.sh_rest @ opponents.T
    row_degrees = _degrees(harmonics * sharpness[:, -1, None, None].sqrt(), model.sh_degree)
    classes, degrees, group_steps = _classes(sharpness, row_degrees)
    dead = (_DEAD_ZONE * group_steps[classes, -1])[:, None, None]
    harmonics -= harmonics.clamp(-dead, dead)
    model = dataclasses.replace(model, log_scales=log_scales, sh_rest=harmonics @ opponents)

    colors = 3 * (model.sh_degree + 1) ** 2
    steps = group_steps[:, [0, 1, 2, 3, 3, 3, 4] + [5] * colors]
    centres = class_centres(to_values(model.with_sh_degree(0)), classes, len(degrees))
    centres = torch.nn.functional.pad(centres, (0, COLORS.start + colors - centres.shape[1]))
    return model, Precision(classes, exponents, degrees, centres, steps)


def _sharpness(sensitivity: Tensor, price: float, coarsest: Tensor | float) -> Tensor:
    """1 / step^2, which adds up as sensitivities do."""
    return sensitivity / (_STEP_COST * price) + coarsest**-2


def _degrees(harmonics: Tensor, most: int) -> Tensor:
    """The degree at which bits and error cost each row least. `harmonics` are in its steps."""
    sizes = harmonics.abs().clamp_max_(1e6).flatten(1)
    counts = (sizes - _DEAD_ZONE).round_()
    # A rough fit to the coder: a zero takes half a bit, and each doubling two more.
    bits = (counts + 1).log2_().mul_(2.5).add_(0.5)
    gains = (2 * sizes - counts).mul_(counts).mul_(_STEP_COST).sub_(bits)
    totals = [gains[:, : 3 * rest_count(degree)].sum(1) for degree in range(most + 1)]
    return torch.stack(totals, 1).argmax(1)


def _classes(sharpness: Tensor, row_degrees: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's class, and each class's degree and steps."""
    classes = torch.zeros_like(row_degrees)
    degrees: list[int] = []
    means = []
    for degree in row_degrees.unique().tolist():
        members = (row_degrees == degree).nonzero()[:, 0]
        # How many stored values take each step. Harmonics that round to zero hardly care.
        uses = sharpness.new_tensor([1, 1, 1, 3, 1, 3 + rest_count(degree)])
        labels, centres = _clustered(sharpness[members], uses)
        classes[members] = labels + len(degrees)
        degrees += [degree] * len(centres)
        means.append(centres)
    steps = torch.cat(means).double().rsqrt()
    # Two significant digits keep the header small.
    unit = 10 ** (steps.log10().floor() - 1)
    return classes, classes.new_tensor(degrees), ((steps / unit).round() * unit).float()


def _clustered(sharpness: Tensor, uses: Tensor) -> tuple[Tensor, Tensor]:
    """k-means, where the distance is the bits and error of a row in a class, its label included."""
    count = min(_MOST_CLASSES_PER_DEGREE, 1 + len(sharpness) // _ROWS_PER_CLASS)
    count = max(count, min(4, len(sharpness) // 100))
    sample = sharpness[:: 1 + len(sharpness) // _FITTED_ROWS]
    labels = (sample.log() @ uses).argsort().argsort() * count // len(sample)
    for index in range(_ROUNDS):
        members = torch.nn.functional.one_hot(labels).T.to(sample)
        members = members[members.any(1)]
        sizes = members.sum(1)
        centres = members @ sample / sizes[:, None]
        rows = sharpness if index == _ROUNDS - 1 else sample
        fixed_costs = centres.log() @ uses - 2 * sizes.log()
        labels = torch.addmm(fixed_costs, rows, (uses / centres).T).argmin(1)
    return labels, centres


def largest_within(
    measure: Callable[[float], float],
    limit: float,
    *,
    start: float,
    bounds: tuple[float, float],
    power: float,
    tolerance: float,
) -> float:
    """A positive setting whose measure lies within `tolerance` of `limit` and not above it.

    The measure is taken to go roughly as setting ** `power`. Where no setting lands in that window,
    this gives the nearest below it; where none fits, the bound with the smallest measure.
    """
    low, high = map(math.log, bounds)
    aim, at = math.log(limit * (1 - tolerance / 2)), min(max(math.log(start), low), high)
    trials: list[tuple[float, float]] = []
    for _ in range(_MOST_TRIALS):
        found = measure(math.exp(at))
        if limit * (1 - tolerance) <= found <= limit:
            return math.exp(at)
        trials.append((at, math.log(max(found, 1e-300)) - aim))
        under = max((t for t in trials if t[1] < 0), key=lambda t: t[0] * power, default=None)
        over = min((t for t in trials if t[1] > 0), key=lambda t: t[0] * power, default=None)
        if under and over:
            share = min(max(under[1] / (under[1] - over[1]), 0.1), 0.9)
            following = under[0] + share * (over[0] - under[0])
        else:
            # Each miss on the same side leaps further, to get across flat stretches.
            leap = -trials[-1][1] / power * 1.5 ** (len(trials) - 1)
            following = min(max(at + min(max(leap, -_LONGEST_LEAP), _LONGEST_LEAP), low), high)
        if abs(following - at) < 1e-5:
            break
        at = following
    return math.exp((under or trials[-1])[0])


def worth_keeping(sensitivity: Sensitivity, price: float) -> int:
    return max(1, int((sensitivity.importance > _ROW_BITS * price).sum()))


def default_price(sensitivity: Sensitivity, share: float) -> float:
    """Where pruning and rounding are predicted to add an error that is hard to see.

    Only `share` of that error may be spent.
    """
    importance = sensitivity.importance.double()
    limit = min(_DEFAULT_ERROR, 0.02 * importance.sum().item()) * share

    def error(price: float) -> float:
        return importance.clamp_max(_ROW_BITS * price).sum().item()

    if limit <= 0:
        return _PRICES[0]
    start = limit / _ROW_BITS / len(importance)
    return largest_within(error, limit, start=start, bounds=_PRICES, power=0.7, tolerance=0.01)


@dataclass(frozen=True, eq=False)
class Encoder:
    """Encodes measured rows at any price. Its work is on the model's device, but for the coding.

    Attributes:
        model: as `storable` returns it, on any device.
        ordered, steps: as for `write_skz`.
    """

    model: Gaussians
    sensitivity: Sensitivity
    ordered: bool = False
    steps: Mapping[str, float] = field(default_factory=dict)

    def __getitem__(self, rows: Tensor | slice) -> Encoder:
        return Encoder(self.model[rows], self.sensitivity[rows], self.ordered, self.steps)

    def strongest(self, count: int) -> Encoder:
        return self[most_important(self.sensitivity.importance, count)]

    def encode(self, price: float) -> bytes:
        return self.encode_as(*allocate(self.model, self.sensitivity, price))

    def encode_as(self, model: Gaussians, precision: Precision) -> bytes:
        """These rows with other values, at a precision that is already chosen."""
        tiers = None
        if len(model) >= _LEAST_TIERED_ROWS:
            ranks = (
                self.sensitivity.importance.cpu().argsort(descending=True, stable=True).argsort()
            )
            tiers = torch.bucketize(ranks / len(ranks), torch.tensor(_TIERS))
        return encode_skz(
            model.to("cpu"),
            precision.to("cpu"),
            ordered=self.ordered,
            steps=self.steps,
            tiers=tiers,
        )

    def price_for(self, size: int, start: float, *, prune: bool, tolerance: float) -> float:
        """The price at which the file takes `size`; estimated, if rows are pruned to suit it."""

        def measure(price: float) -> float:
            if prune:
                return self.strongest(worth_keeping(self.sensitivity, price))._estimate(price)
            return len(self.encode(price))

        return largest_within(
            measure, size, start=start, bounds=_PRICES, power=_SIZE_POWER, tolerance=tolerance
        )

    def fitted(self, model: Gaussians, precision: Precision, size: int | None) -> bytes:
        """`encode_as`, less as many of the weakest rows as it takes to stay within `size`."""
        content, count = self.encode_as(model, precision), len(model)
        while size is not None and len(content) > size:
            if count == 1:
                raise too_small("--size", size, len(content))
            count = max(1, int(count * size / len(content) * 0.995))
            rows = most_important(self.sensitivity.importance, count)
            content = self[rows].encode_as(model[rows], precision[rows])
        return content

    def _estimate(self, price: float) -> float:
        stride = 1 + len(self.model) // _SAMPLED_ROWS
        size = len(self[::stride].encode(price)) * stride
        # Sparser rows lie further apart, which costs each a bit for every halving.
        return max(size - len(self.model) * math.log2(stride) / 8, size / stride)
