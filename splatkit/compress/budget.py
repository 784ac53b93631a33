"""How small an export should be. The fields are flags, so this imports no torch."""

from dataclasses import dataclass
from typing import Annotated

import tyro

from splatkit.core.errors import InputError
from splatkit.core.keep import Keep
from splatkit.core.sizes import parse_size_flag


@dataclass(frozen=True)
class Budget:
    size: Annotated[str | None, tyro.conf.arg(metavar="SIZE")] = None
    """The most that the file may take, such as 5MB. It lands within 5% under that."""
    keep: Annotated[str | None, tyro.conf.arg(metavar="SHARE|COUNT|SIZE")] = None
    """How many Gaussians to keep, the most important first: 10%, 0.1, 50k or 5MB."""
    steps: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """Steps of fine-tuning for .skz; 0 for none. By default, more the more is pruned."""

    def __post_init__(self) -> None:
        self.most_bytes()
        if self.steps is not None and self.steps < 0:
            raise InputError("--steps", f"is {self.steps}", "Pass 0 or more")

    @property
    def size_flag(self) -> str:
        return "--keep" if self.size is None else "--size"

    def most_bytes(self) -> int | None:
        kept = Keep.parse("--keep", self.keep).size if self.keep is not None else 0
        if kept and self.size is not None:
            raise InputError("--keep", "is a size, and so is --size", "Pass one of them")
        return (kept or None) if self.size is None else max(1, parse_size_flag("--size", self.size))

    def count(self, available: int) -> int | None:
        """How many of `available` Gaussians to keep, or None where that is left open."""
        if self.keep is None or (keep := Keep.parse("--keep", self.keep)).size:
            return None
        return keep.rows(available, 0)
