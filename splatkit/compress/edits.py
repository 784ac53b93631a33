"""What a user may change on the way out. The fields are flags, so this imports no torch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from splatkit.core.errors import InputError

Triple = Annotated[tuple[float, float, float], tyro.conf.arg(metavar="X Y Z")]


@dataclass(frozen=True)
class Edits:
    """Changes to the model, made in the order in which they are listed."""

    merge: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="MODEL...")] = ()
    """Further models to add, each where it stands."""
    crop: Annotated[
        tuple[float, float, float, float, float, float] | None,
        tyro.conf.arg(metavar="X0 Y0 Z0 X1 Y1 Z1"),
    ] = None
    """Keep the Gaussians whose centres lie in the box between these two corners."""
    scale: float = 1.0
    """A factor, about the origin."""
    rotate: Triple = (0.0, 0.0, 0.0)
    """Degrees about the x axis, then about y, then about z."""
    move: Triple = (0.0, 0.0, 0.0)
    """A shift, in the units after scaling."""
    drop_floaters: tyro.conf.FlagCreatePairsOff[bool] = False
    """Remove specks and small clumps that touch nothing else."""
    sh_degree: Annotated[int | None, tyro.conf.arg(metavar="0..3")] = None
    """Leave out the view-dependent colour above this degree."""

    def __post_init__(self) -> None:
        if not 1e-12 <= self.scale <= 1e12:
            raise InputError("--scale", f"is {self.scale}", "Pass a factor from 1e-12 to 1e12")
        for name in ("rotate", "move"):
            if not all(map(math.isfinite, getattr(self, name))):
                raise InputError(f"--{name}", f"is {getattr(self, name)}", "Pass finite numbers")
        if any(map(math.isnan, self.crop or ())):
            raise InputError("--crop", f"is {self.crop}", "Pass the corners of a box")
        if self.sh_degree not in (None, 0, 1, 2, 3):
            raise InputError("--sh-degree", f"is {self.sh_degree}", "Choose 0 to 3")

    @property
    def moves(self) -> bool:
        return self.reshapes or any(self.move)

    @property
    def reshapes(self) -> bool:
        return self.scale != 1 or any(self.rotate)
