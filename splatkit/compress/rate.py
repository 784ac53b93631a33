"""Rate control: from a size, or the default quality, to the price of a bit and what it buys.

The price is the mean squared pixel error that one bit must save. A value of sensitivity h, rounded
to a step s, adds the error h s^2 / 12 and takes -log2(s) bits, so the best step has
h s^2 = 6 price / ln 2. Rows that want like steps share a class.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from splatkit.compress.contribution import Sensitivity
from splatkit.compress.harmonics import rounded_harmonics
from splatkit.compress.pruning import most_important
from splatkit.core.gaussians import Gaussians
from splatkit.core.sizes import too_small
from splatkit.formats.skz.values import COLORS, OPPONENTS, Precision, class_centres, to_values
from splatkit.formats.skz.writer import encode_skz

# The error of a value that is one whole step off, in bits' worth.
_STEP_COST = 6 / math.log(2)
# Steps of three scales, the rotation, opacity and colour. Past these, errors are not quadratic.
_COARSEST = (0.7, 1.0, 1.5, 0.15, 0.125, 0.6)
_COARSEST_QUATERNION, _COARSEST_LOGIT = 0.25, 1.5
_FINEST = 1e-4
# Moving a Gaussian also changes the order of blending, which no gradient shows.
_POSITION_WEIGHT = 2.0
# Neighbours lose the same harmonics, so those errors add up instead of cancelling.
_COLOR_WEIGHT = 3.0
_THINNEST = 1 / 8  # Of the position's step.
# Of each degree's step to the base colour's. The lower degrees make up for errors of the higher.
_DEGREE_STEPS = (1.0, 1.6, 2.1, 2.6)
# About how many stored values take each of those six steps.
_USES = (1, 1, 1, 3, 1, 7)
_ROWS_PER_CLUSTER, _MOST_CLUSTERS = 5000, 32
_FITTED_ROWS, _ROUNDS = 20_000, 8
_MOST_TRIALS = 20
_LONGEST_LEAP = 5.0
# What a barely visible row takes. One that saves less error than these bits are worth is pruned.
# Without tuning more are kept, since nothing closes the gaps, and those of neighbours add up.
TUNED_ROW_BITS, UNTUNED_ROW_BITS = 50.0, 25.0
_DEFAULT_ERROR = 1e-4
_PRICES = (1e-22, 1.0)
# The size goes as this power of the price, where the rows stay and where they are pruned to suit.
_SIZE_POWERS = (-0.2, -0.45)
_WINDOW, _ROUGH_WINDOW = 0.01, 0.03
_SAMPLED_ROWS, _SAMPLED_RUN = 12_000, 128
# The shares of the rows that arrive first and second, in a file that is worth drawing early.
_TIERS, _LEAST_TIERED_ROWS = (0.05, 0.25), 20_000


def column_steps(model: Gaussians, sensitivity: Sensitivity, price: float) -> dict[str, Tensor]:
    """About the best step for each value, in its column's own units and ready to broadcast."""
    slopes = model.opacities * (1 - model.opacities)
    colors = _sharpness(_COLOR_WEIGHT * sensitivity.color, price, _COARSEST[-1])
    sharpness = {
        "means": _position_sharpness(model, sensitivity, price)[:, None],
        "log_scales": _sharpness(sensitivity.log_scales, price, _COARSEST[1]),
        "quaternions": _sharpness(sensitivity.rotation, price, _COARSEST_QUATERNION)[:, None],
        "opacity_logits": _sharpness(sensitivity.opacity * slopes**2, price, _COARSEST_LOGIT),
        "sh0": colors[:, None],
        "sh_rest": colors[:, None, None],
    }
    return {name: each.rsqrt() for name, each in sharpness.items()}


def allocate(
    model: Gaussians, sensitivity: Sensitivity, price: float
) -> tuple[Gaussians, Precision]:
    """The model, nudged towards values that are cheap to store, and how finely to store it.

    `model` is as `storable` returns it.
    """
    position_steps = _position_sharpness(model, sensitivity, price).rsqrt()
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
    clusters, sharpness = _clustered(_sharpness(measured, price, coarsest).clamp_max(_FINEST**-2))
    steps = _value_steps(sharpness, model.sh_degree)

    opponents = OPPONENTS.to(model.device)
    harmonics, degrees = rounded_harmonics(
        torch.cat([model.sh0[:, None], model.sh_rest], 1) @ opponents.T,
        steps[:, COLORS.start :: 3][clusters],
        (measured[:, -1] / price).clamp_max(_STEP_COST * _FINEST**-2),
        sensitivity.directions,
    )
    sh0, sh_rest = harmonics[:, 0] @ opponents, harmonics[:, 1:] @ opponents
    model = dataclasses.replace(model, log_scales=log_scales, sh0=sh0, sh_rest=sh_rest)

    kinds, classes = (degrees * len(steps) + clusters).unique(return_inverse=True)
    centres = class_centres(to_values(model.with_sh_degree(0)), classes, len(kinds))
    centres = torch.nn.functional.pad(centres, (0, steps.shape[1] - centres.shape[1]))
    degrees, steps = kinds // len(steps), steps[kinds % len(steps)]
    return model, Precision(classes, exponents, degrees, centres, steps)


def _sharpness(sensitivity: Tensor, price: float, coarsest: Tensor | float) -> Tensor:
    """1 / step^2, which adds up as sensitivities do."""
    return sensitivity / (_STEP_COST * price) + coarsest**-2


def _position_sharpness(model: Gaussians, sensitivity: Sensitivity, price: float) -> Tensor:
    sizes = model.scales.amax(1)
    widest = sizes.clamp_min(sizes.median())
    return _sharpness(_POSITION_WEIGHT * sensitivity.position, price, widest)


def _value_steps(sharpness: Tensor, degree: int) -> Tensor:
    """[K, value_count], from the sharpness [K, 6] of the scales, rotation, opacity and colour."""
    steps = sharpness.double().rsqrt()
    factors = [_DEGREE_STEPS[math.isqrt(k // 3)] for k in range(3 * (degree + 1) ** 2)]
    colors = steps[:, 5:] * steps.new_tensor(factors)
    steps = torch.cat([steps[:, [0, 1, 2, 3, 3, 3, 4]], colors], 1)
    # Two significant digits keep the header small.
    unit = 10 ** (steps.log10().floor() - 1)
    return ((steps / unit).round() * unit).float()


def _clustered(sharpness: Tensor) -> tuple[Tensor, Tensor]:
    """k-means, where the distance is a row's bits and error in a cluster, its label included."""
    count = min(_MOST_CLUSTERS, 1 + len(sharpness) // _ROWS_PER_CLUSTER)
    count = max(count, min(4, len(sharpness) // 200))
    sample, uses = sharpness[:: 1 + len(sharpness) // _FITTED_ROWS], sharpness.new_tensor(_USES)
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


def worth_keeping(sensitivity: Sensitivity, threshold: float) -> int:
    return max(1, int((sensitivity.importance > threshold).sum()))


def threshold_for(sensitivity: Sensitivity, count: int) -> float:
    """The importance that only `count` rows exceed."""
    importance = sensitivity.importance
    return importance.kthvalue(max(1, len(importance) - count)).values.item()


def default_threshold(sensitivity: Sensitivity, share: float) -> float:
    """The importance below which to prune, so that pruning and rounding are hard to see.

    Only `share` of such an error may be spent.
    """
    importance = sensitivity.importance.double()
    limit = min(_DEFAULT_ERROR, 0.02 * importance.sum().item()) * share

    def error(threshold: float) -> float:
        return importance.clamp_max(threshold).sum().item()

    if limit <= 0:
        return _PRICES[0]
    start = limit / len(importance)
    return largest_within(error, limit, start=start, bounds=_PRICES, power=0.7, tolerance=0.01)


class Encoding(NamedTuple):
    """A file's content, and what `allocate` gave for it."""

    model: Gaussians
    precision: Precision
    content: bytes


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

    def encode(self, price: float) -> Encoding:
        return self.encode_as(*allocate(self.model, self.sensitivity, price))

    def encode_as(self, model: Gaussians, precision: Precision) -> Encoding:
        """These rows with other values, at a precision that is already chosen."""
        tiers = None
        if len(model) >= _LEAST_TIERED_ROWS:
            ranks = (
                self.sensitivity.importance.cpu().argsort(descending=True, stable=True).argsort()
            )
            tiers = torch.bucketize(ranks / len(ranks), torch.tensor(_TIERS))
        content = encode_skz(
            model.to("cpu"),
            precision.to("cpu"),
            ordered=self.ordered,
            steps=self.steps,
            tiers=tiers,
        )
        return Encoding(model, precision, content)

    def estimated_price(self, size: int, start: float, row_bits: float) -> float:
        """At which the file takes about `size`, less the rows that are not worth `row_bits`.

        It codes only some runs of rows. They should be neighbours, as they are in the whole file.
        """
        runs = torch.arange(len(self.model), device=self.model.device) // _SAMPLED_RUN

        def measure(price: float) -> float:
            count = worth_keeping(self.sensitivity, row_bits * price) if row_bits else len(runs)
            rows = most_important(self.sensitivity.importance, count)
            some = rows[runs[: len(rows)] % math.ceil(count / _SAMPLED_ROWS) == 0]
            return len(self[some].encode(price).content) * count / len(some)

        power = _SIZE_POWERS[row_bits > 0]
        return largest_within(
            measure, size, start=start, bounds=_PRICES, power=power, tolerance=_ROUGH_WINDOW
        )

    def encoded_within(self, size: int | None, price: float) -> Encoding:
        """At `price`, or at the price from there at which it takes a little less than `size`."""
        encoded = functools.lru_cache(1)(self.encode)
        if size is not None:
            price = largest_within(
                lambda price: len(encoded(price).content),
                size,
                start=price,
                bounds=_PRICES,
                power=_SIZE_POWERS[False],
                tolerance=_WINDOW,
            )
        return encoded(price)

    def fitted(self, encoding: Encoding, size: int | None) -> bytes:
        """Its content, less as many of the weakest rows as it takes to stay within `size`."""
        (model, precision, content), count = encoding, len(self.model)
        while size is not None and len(content) > size:
            if count == 1:
                raise too_small("--size", size, len(content))
            count = max(1, int(count * size / len(content) * 0.995))
            rows = most_important(self.sensitivity.importance, count)
            content = self[rows].encode_as(model[rows], precision[rows]).content
        return content
