"""The data of a splat model: named per-row columns, and what is needed to draw it as trained.

Readers fill them as numpy arrays, which need no torch, and all else works on them as tensors.
Clips and elastic models are layouts of these columns. `Gaussians` adds what needs those layouts.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np

from splatkit.core.errors import InputError
from splatkit.core.geometry import Array
from splatkit.core.harmonics import MAX_SH_DEGREE, rest_count
from splatkit.core.lazy import torch
from splatkit.core.seen import Seen
from splatkit.core.survey import Similarity, Survey, Vector
from splatkit.core.vignette import Vignette

if TYPE_CHECKING:
    from torch import Tensor


STANDARD_COLUMNS = ("means", "log_scales", "quaternions", "opacity_logits", "sh0", "sh_rest")
# Stands for a scale of 0. Its square is still a normal float32.
SMALLEST_LOG_SCALE = -40.0
_DEGREE_OF_REST_COUNT = {rest_count(degree): degree for degree in range(MAX_SH_DEGREE + 1)}


@dataclass(eq=False, repr=False)
class Columns(Generic[Array]):
    """N Gaussians, as the float32 values that are stored and optimised.

    Attributes:
        means: [N, 3] centres, relative to `offset`.
        log_scales: [N, 3] natural logarithms of the standard deviations.
        quaternions: [N, 4] as (w, x, y, z), normalised on use.
        opacity_logits: [N].
        sh0: [N, 3] degree-0 spherical harmonics.
        sh_rest: [N, K, 3] higher harmonics; K is 0, 3, 8 or 15.
        extras: further per-row columns, [N, ...] each, that a method keeps.
        shared: a method's tensors that belong to no row.
        antialiased: whether the model was trained, and must be drawn, in antialiased mode.
        offset: world position of the origin of `means`, for coordinates too large for float32.
        background: the colour that shows where nothing is drawn.
        method: the name of the method that trained the model.
        seen: the photos that it has trained on, where that is known.
        up: which way is up, where that is known.
        usual_up: which way is up by the custom of its file's format or writer, if they have one.
        crs: the map's system that world coordinates are in, as `EPSG:n`, or empty.
        map_comments: another program's geo-referencing comments that only it understands.
        turn: for writers and readers alone: the quaternion by which a file's rows and `up` are
            turned about `offset`, to stand upright.
        survey: the scale, the level, the marks and the viewpoints that a user has set.
        baked: for writers and readers alone: the calibration that a file's rows have been
            through, before `turn`.
        vignettes: of those photos' lenses. Scores apply them, and renders and splat files do not.
    """

    means: Array
    log_scales: Array
    quaternions: Array
    opacity_logits: Array
    sh0: Array
    sh_rest: Array
    _: dataclasses.KW_ONLY
    extras: dict[str, Array] = field(default_factory=dict)
    shared: dict[str, Array] = field(default_factory=dict)
    antialiased: bool = False
    offset: Vector = (0.0, 0.0, 0.0)
    background: Vector = (0.0, 0.0, 0.0)
    method: str = "splats"
    seen: Seen = field(default_factory=Seen)
    up: Vector | None = None
    usual_up: Vector | None = None
    crs: str = ""
    map_comments: tuple[str, ...] = ()
    turn: tuple[float, float, float, float] | None = None
    vignettes: tuple[Vignette, ...] = ()
    survey: Survey = field(default_factory=Survey)
    baked: Similarity | None = None

    def __post_init__(self) -> None:
        _check_shapes({name: tuple(column.shape) for name, column in self.columns().items()})

    @classmethod
    def from_columns(cls, columns: Mapping[str, Array], **attributes: Any) -> Self:
        """Build a model from its standard columns; any others become `extras`."""
        extras = {name: column for name, column in columns.items() if name not in STANDARD_COLUMNS}
        standard = {name: columns[name] for name in STANDARD_COLUMNS}
        fields: dict[str, Any] = {**standard, **attributes, "extras": extras}
        return cls(**fields)

    def columns(self) -> dict[str, Array]:
        """Every per-row column by name, the extras included."""
        return {name: getattr(self, name) for name in STANDARD_COLUMNS} | self.extras

    def map_columns(self, change: Callable[[Array], Array]) -> Self:
        """A model with `change` applied to every per-row column."""
        standard: dict[str, Any] = {name: change(getattr(self, name)) for name in STANDARD_COLUMNS}
        extras = {name: change(column) for name, column in self.extras.items()}
        return dataclasses.replace(self, **standard, extras=extras)

    def __len__(self) -> int:
        return self.means.shape[0]

    def __getitem__(self, rows: Array | slice) -> Self:
        """The rows picked by a slice, a mask or indices."""
        return self.map_columns(lambda column: column[rows])

    @property
    def sh_degree(self) -> int:
        return _DEGREE_OF_REST_COUNT[self.sh_rest.shape[1]]

    @np.errstate(all="ignore")
    def finite_rows(self) -> Array:
        """A mask of the rows whose standard columns hold neither NaN nor infinity."""
        finite = self.opacity_logits * 0 == 0  # Infinity times 0 is NaN.
        for name in STANDARD_COLUMNS:
            if not math.isfinite((column := getattr(self, name)).sum().item()):
                finite &= (column * 0).reshape(len(self), -1).sum(1) == 0
        return finite


def _check_shapes(shapes: dict[str, tuple[int, ...]]) -> None:
    count = shapes["means"][0] if shapes["means"] else 0
    rest = shapes["sh_rest"][1] if len(shapes["sh_rest"]) == 3 else 0
    widths = [(3,), (3,), (4,), (), (3,), (rest if rest in _DEGREE_OF_REST_COUNT else 15, 3)]
    expected = dict(zip(STANDARD_COLUMNS, widths, strict=True))
    for name, found in shapes.items():
        if found != (shape := (count, *expected.get(name, found[1:]))):
            remedy = f"Pass a tensor of shape {shape}"
            raise InputError(f"Gaussians {name}", f"has shape {found}", remedy)


StoredModel = Columns[np.ndarray]


@dataclass(eq=False, repr=False)
class GaussianColumns(Columns["Tensor"]):
    """The columns as tensors. They are named again for mypy, which loses `Array` in `replace`."""

    means: Tensor
    log_scales: Tensor
    quaternions: Tensor
    opacity_logits: Tensor
    sh0: Tensor
    sh_rest: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict, kw_only=True)
    shared: dict[str, Tensor] = field(default_factory=dict, kw_only=True)

    @property
    def device(self) -> torch.device:
        return self.means.device

    @property
    def scales(self) -> Tensor:
        return self.log_scales.exp()

    @property
    def opacities(self) -> Tensor:
        return self.opacity_logits.sigmoid()

    def to(self, device: torch.device | str) -> Self:
        moved = self.map_columns(lambda column: column.to(device))
        moved.shared = {name: tensor.to(device) for name, tensor in self.shared.items()}
        return moved

    def with_sh_degree(self, degree: int) -> Self:
        """A model whose harmonics are cut, or padded with zeros, to `degree`."""
        missing = rest_count(degree) - self.sh_rest.shape[1]
        sh_rest = torch.nn.functional.pad(self.sh_rest, (0, 0, 0, missing))
        return dataclasses.replace(self, sh_rest=sh_rest)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Make every floating-point column receive gradients, in place."""
        for column in self.columns().values():
            if column.is_floating_point():
                column.requires_grad_(requires_grad)
        return self

    def __repr__(self) -> str:
        return f"Gaussians({len(self):,} rows, SH degree {self.sh_degree}, {self.device})"


Model = TypeVar("Model", bound=GaussianColumns)
