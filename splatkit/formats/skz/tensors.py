"""A method's extra columns and shared tensors: exact, or rounded to a step, as a clip's are."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from splatkit.core import clip
from splatkit.core.errors import InputError
from splatkit.core.lazy import torch
from splatkit.core.reading import whole_number
from splatkit.formats.skz.container import Cursor, from_zigzag, to_planes, to_zigzag

if TYPE_CHECKING:
    from torch import Tensor

    from splatkit.core.gaussians import Gaussians


_DTYPES = ("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool")
_MOST_DIMENSIONS = 16
_LONGEST_REACH = 0.75  # Of the clip, from a row's centre.
_DURATION_STEP, _TURN_STEP, _FEATURE_STEP = 1 / 16, 1 / 64, 1 / 32
_STEPS_PER_DURATION, _FINEST_TIME_STEP = 64, 2.0**-14
_MOST_LEVELS = 20


@dataclass(frozen=True)
class TensorEntry:
    """`shape` is that of one row for a column, and the whole for a shared tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    step: float

    @classmethod
    def describe(
        cls, name: str, tensor: Tensor, shape: tuple[int, ...], step: float
    ) -> TensorEntry:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in _DTYPES:
            remedy = f"Convert it to one of {', '.join(_DTYPES)}"
            raise InputError(name, f"is of type {dtype}, which .skz cannot store", remedy)
        if not 0 <= step < math.inf:
            raise InputError(name, f"has the step {step}", "Pass a positive step, or 0 for exact")
        # Where a value is not finite, or too large to count in steps, nothing is rounded.
        fits = step and tensor.is_floating_point() and (tensor.double().abs() < step * 2**30).all()
        return cls(name, dtype, tuple(shape), float(step) if fits else 0.0)

    @classmethod
    def parse(cls, entry: dict[str, Any]) -> TensorEntry:
        shape, step = tuple(map(whole_number, entry["shape"])), float(entry["step"])
        is_sound = len(shape) <= _MOST_DIMENSIONS and 0 <= step < math.inf
        if entry["dtype"] not in _DTYPES or not is_sound:
            raise ValueError("a tensor has an unknown type, shape or step")
        return cls(str(entry["name"]), entry["dtype"], shape, step)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_type(self) -> np.dtype:
        return np.dtype("uint32" if self.step else self.dtype).newbyteorder("<")

    def encode(self, numbers: np.ndarray) -> Iterator[bytes]:
        if self.step:
            numbers = to_zigzag(np.rint(numbers.astype(np.float64) / self.step))
        return to_planes(numbers.astype(self.stored_type))

    def decode(self, cursor: Cursor, runs: int, length: int) -> np.ndarray:
        """[runs, length], from that many sets of byte planes."""
        width = self.stored_type.itemsize
        planes = cursor.take(runs * width * length).reshape(runs, width, length)
        numbers = planes.transpose(0, 2, 1).copy().view(self.stored_type).reshape(runs, length)
        return (from_zigzag(numbers) * self.step if self.step else numbers).astype(self.dtype)


def with_unit_quaternions(model: Gaussians) -> Gaussians:
    """The same clip with quaternions as the file has them: of length 1, and with w >= 0."""
    clip.check(model)
    quaternions = model.quaternions.detach()
    factors = (
        (1 / quaternions.norm(dim=1, keepdim=True)).nan_to_num(1, 1).copysign(quaternions[:, :1])
    )
    extras = model.extras | {clip.SPIN: model.extras[clip.SPIN].detach() * factors}
    return dataclasses.replace(model, quaternions=quaternions * factors, extras=extras)


def rounded(model: Gaussians, exponents: Tensor) -> tuple[Gaussians, dict[str, float]]:
    """The clip, and each column's step. Positions are stored in steps of 2 ** `exponents`.

    A column has one step in the file, so each row is rounded to a power of two times that.
    """
    extras = dict(model.extras)
    durations = extras[clip.LOG_DURATION].exp()
    reach = durations.clamp(_FINEST_TIME_STEP, _LONGEST_REACH)[:, None]
    sides = exponents.float().exp2()[:, None]
    speeds = extras[clip.MOTION][:, 0].norm(dim=1)
    wanted = {
        clip.TIME: (durations / _STEPS_PER_DURATION)
        .minimum(sides[:, 0] / speeds)
        .clamp(_FINEST_TIME_STEP, 1 / 64),
        clip.MOTION: (sides / reach ** torch.arange(1, 4))[..., None],
        clip.SPIN: _TURN_STEP / reach,
    }
    steps = {clip.LOG_DURATION: _DURATION_STEP, clip.FEATURES: _FEATURE_STEP}
    for name, own in wanted.items():
        powers = own.log2().nan_to_num(0, 100, -100).round()
        least = float(powers.flatten().kthvalue(1 + powers.numel() // 100).values)
        own, steps[name] = powers.clamp(least, least + _MOST_LEVELS).exp2(), 2.0**least
        extras[name] = (extras[name] / own).round() * own
    return dataclasses.replace(model, extras=extras), steps
