"""What a user chooses of a field's encoding."""

from dataclasses import dataclass, replace
from typing import Literal

from splatkit.core.errors import InputError
from splatkit.core.limits import check_fields
from splatkit.fields.specs import MOST_COLUMNS, GridSpec, check_choice, span

_COARSEST, _WIDEST_SPAN = 16, 128
# Levels and features. The dense two are those of "Hardware Acceleration of Neural Graphics".
_SHAPES = {"hash": (8, 4), "probes": (8, 4), "dense": (8, 2), "coarse": (2, 8)}
_MOST_DENSE_VERTICES = {"dense": 173**3, "coarse": 128**3}
_PROBED_SAVING = 4  # of log2_rows


@dataclass(frozen=True)
class GridSettings:
    """The encoding. A size of 0 is chosen for the input and the device."""

    kind: Literal["hash", "probes", "dense", "coarse"] = "hash"
    """hash: levels of hash tables. probes: small ones with learned probes, for small files.
    dense: levels of plain grids. coarse: two plain grids of one low resolution."""
    levels: int = 0
    """Grids, from the coarsest to the finest."""
    features: int = 0
    """Numbers in each row: 1, 2, 4 or 8."""
    resolution: int = 0
    """Vertices along a side of the finest level."""
    log2_rows: int = 0
    """hash and probes: the most rows that a level has."""
    log2_slots: int = 0
    """probes: the most choices that a level learns."""
    probes: int = 8
    """probes: rows that a vertex chooses among: 2, 4, 8 or 16."""

    def __post_init__(self) -> None:
        check_fields(self, resolution=(0, 2**24), log2_rows=(0, 30), log2_slots=(0, 26))
        check_choice("features", self.features, (0, 1, 2, 4, 8))
        check_choice("probes", self.probes, (2, 4, 8, 16))
        levels, features = self._shape
        if levels * features > MOST_COLUMNS:
            cause = f"are {levels} of {features} features each"
            raise InputError("levels", cause, f"Choose at most {MOST_COLUMNS} features in all")

    @classmethod
    def of(cls, spec: GridSpec) -> "GridSettings":
        finest = round(spec.coarsest * spec.growth ** (spec.levels - 1))
        sizes = (spec.levels, spec.features, finest, spec.log2_rows, spec.log2_slots)
        if spec.probes > 1:
            return cls("probes", *sizes, spec.probes)
        return cls("hash" if spec.log2_rows else "coarse" if spec.growth == 1 else "dense", *sizes)

    def sized(self, dimensions: int, resolution: int, log2_rows: int) -> "GridSettings":
        """With every size chosen. The given ones are those of a hash grid that suits the input."""
        levels, features = self._shape
        rows, slots = log2_rows, 0
        if self.kind == "probes":
            rows, slots = max(log2_rows - _PROBED_SAVING, 6), log2_rows
        elif self.kind != "hash":
            rows, most = 0, _MOST_DENSE_VERTICES[self.kind]
            resolution = min(resolution, round(most ** (1 / dimensions)))
        return replace(
            self,
            levels=levels,
            features=features,
            resolution=self.resolution or resolution,
            log2_rows=self.log2_rows or rows,
            log2_slots=self.log2_slots or slots,
        )

    def spec(self, dimensions: int) -> GridSpec:
        """Of settings that are sized."""
        coarsest = (
            self.resolution
            if self.kind == "coarse"
            else max(_COARSEST, self.resolution // _WIDEST_SPAN)
        )
        return GridSpec(
            dimensions,
            self.levels,
            self.features,
            *span(coarsest, self.resolution, self.levels),
            log2_rows=self.log2_rows if self.kind in ("hash", "probes") else 0,
            probes=self.probes if self.kind == "probes" else 1,
            log2_slots=self.log2_slots if self.kind == "probes" else 0,
        )

    @property
    def _shape(self) -> tuple[int, int]:
        levels, features = _SHAPES[self.kind]
        return self.levels or levels, self.features or features
