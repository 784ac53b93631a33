"""What a user adds to a run from Python: losses, penalties, a densification rule and a callback."""

from __future__ import annotations

import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, wrong_type
from splatkit.core.gaussians import Gaussians
from splatkit.core.table import Table
from splatkit.methods.context import Clock, Sample, Setup
from splatkit.methods.splats.densification import Densification
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.placement import Team
from splatkit.raster.project import Splats
from splatkit.raster.render import Frame
from splatkit.scenes.scene import world_camera


class TrainingView:
    """The view that a loss is given.

    Attributes:
        index: counts the training views.
        photo: the 8-bit planes, with any mask, alpha and depth.
    """

    def __init__(self, method: SplatMethod, sample: Sample, clock: Clock) -> None:
        self._method, self._clock, self._scene = method, clock, method.setup.scene
        self.index, self.photo = sample.index, sample.photo

    @property
    def name(self) -> str:
        return self._scene.views[self.index].name

    @property
    def camera(self) -> Camera:
        """In the input's coordinates."""
        return world_camera(self._scene, self._scene.views[self.index])

    @cached_property
    def image(self) -> Tensor:
        """[H, W, 3] from 0 to 1, on the frame's device and in front of the frame's background."""
        if self.photo.alpha is None:
            return self.photo.rgb / 255
        color = torch.tensor(self._method.background(self._clock))
        return self.photo.over(color.to(self.photo.rgb.device))


Loss = Callable[[Frame, TrainingView], Tensor]
Penalty = Callable[[Gaussians], Tensor]


class DepthWanted(BaseException):
    """A loss has read the depth of a frame that was blended without."""


class _FrameWithoutDepth(Frame):
    def __getattribute__(self, name: str) -> Any:
        if name == "depth":
            raise DepthWanted
        return super().__getattribute__(name)


@dataclass(frozen=True)
class Additions:
    losses: Sequence[Loss] = ()
    penalties: Sequence[Penalty] = ()
    densification: Callable[[Setup], Densification] | None = None
    callback: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        for name in ("losses", "penalties"):
            given = getattr(self, name)
            if not (isinstance(given, list | tuple) and all(map(callable, given))):
                raise wrong_type(name, given, "Pass a list of functions")
        if not (self.callback is None or callable(self.callback)):
            raise wrong_type("callback", self.callback, "Pass a function")
        rule = getattr(self.densification, "func", self.densification)  # through partial
        if not (rule is None or (isinstance(rule, type) and issubclass(rule, Densification))):
            remedy = "Pass a subclass of splatkit.extend.Densification"
            raise wrong_type("densification", rule, remedy)

    @property
    def changes_training(self) -> bool:
        return bool(self.losses or self.penalties or self.densification)

    def refuse(self, names: Sequence[str], flag: str, reason: str) -> None:
        for name in names:
            if getattr(self, name):
                raise InputError(name, f"cannot go with {flag}, {reason}", "Leave one of them out")

    def identity(self) -> dict[str, str]:
        """No file holds code, so a run that goes on must be given the same again, by name."""
        groups = {
            "list of losses": self.losses,
            "list of penalties": self.penalties,
            "densification rule": [self.densification] if self.densification else [],
        }
        return {key: ", ".join(map(_fingerprint, group)) or "none" for key, group in groups.items()}

    def for_metrics(self) -> dict[str, Any]:
        added = {key: names for key, names in self.identity().items() if names != "none"}
        return {"additions": added} if added else {}

    def loss(
        self, method: SplatMethod, sample: Sample, clock: Clock, frame: Frame, team: Team
    ) -> Tensor:
        """The sum of the losses. No process need hold all splats, so they get none anywhere."""
        # A loss may keep what it is given, and the step's buffers are used again.
        rgb, alpha, (height, width) = frame.rgb.clone(), frame.alpha.clone(), frame.alpha.shape
        no_splats = Splats(rgb.new_empty(0, 8), rgb.new_empty(0, 3), width, height)
        frame = replace(frame, rgb=rgb, alpha=alpha, splats=no_splats)
        if frame.depth is None:
            frame = _FrameWithoutDepth(**vars(frame))
        seen, seed = TrainingView(method, sample, clock), method.setup.random_seed
        with (
            _seeded(seed("loss", clock.step, sample.index), rgb) if team.size > 1 else nullcontext()
        ):
            terms = [_checked("loss", each, each(frame, seen), ()) for each in self.losses]
        total = sum(terms[1:], terms[0])
        if team.size > 1:
            _require_agreement(total.item(), team)
        return total

    def penalty(self, method: SplatMethod, rows: Table, in_view: Tensor) -> Tensor:
        """The sum of the penalties. `in_view` [N] is the share of the views that show each row."""
        picked = in_view.nonzero()[:, 0]
        if not len(picked):
            return in_view.sum()
        columns = {name: column.index_select(0, picked) for name, column in rows.columns.items()}
        offset = method.setup.scene.offset
        model = Gaussians.from_columns(method.model_columns(columns), offset=offset)
        terms = [_checked("penalty", each, each(model), picked.shape) for each in self.penalties]
        return (sum(terms[1:], terms[0]) * in_view[picked]).sum()

    def asks_to_stop(self, progress: object) -> bool:
        """Only a truth value counts, since a callback may end in a call that returns anything."""
        answer: Any = self.callback(progress) if self.callback else None
        is_truth = isinstance(answer, bool | np.bool_) or getattr(answer, "dtype", 0) is torch.bool
        return is_truth and bool(answer)


@contextmanager
def _seeded(seed: int, like: Tensor) -> Iterator[None]:
    """Every rank takes the same loss, so all must draw the same random numbers in it."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([like.device] if like.is_cuda else []):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def _require_agreement(loss: float, team: Team) -> None:
    values = torch.zeros(team.size, dtype=torch.float64)
    values[team.rank] = loss
    values = team.total(values)
    if not values.isclose(values[0], rtol=1e-3, atol=1e-7, equal_nan=True).all():
        cause = f"differ between the ranks ({values.min():.4g} to {values.max():.4g})"
        remedy = "Each rank has its own copy of what they use, so learn no tensor in them. Put such"
        raise InputError("The losses", cause, f"{remedy} tensors in a method's table.shared")


def _name(function: object) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def _fingerprint(function: Any) -> str:
    """Its name. Lambdas all have the same, so theirs comes with a checksum of their code."""
    if (name := _name(function)) != "<lambda>":
        return name
    code = getattr(function, "func", function).__code__
    numbers = [each for each in code.co_consts if isinstance(each, int | float | str)]
    return f"<lambda {zlib.crc32(code.co_code + repr((code.co_names, numbers)).encode()):08x}>"


def _checked(kind: str, function: object, value: Any, shape: Sequence[int]) -> Tensor:
    """A plain 0 is what a function may give where it has nothing to say."""
    if isinstance(value, int | float) and value == 0:
        return torch.zeros(())
    if not isinstance(value, Tensor) or value.shape != tuple(shape):
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.40}"
        wanted = f"one value for each of the {shape[0]:,} rows" if shape else "a scalar"
        remedy = f"Return {wanted}, as a tensor that gradients can pass through"
        raise InputError(f"The {kind} {_name(function)}", f"returned {found}", remedy)
    if not value.requires_grad and value.any():
        remedy = "Compute it from what it is given, without detach, item or numpy"
        raise InputError(f"The {kind} {_name(function)}", "has no gradient", remedy)
    return value
