"""The settings of --optimizer lm."""

import math
from dataclasses import dataclass

from splatkit.core.limits import check_fields
from splatkit.core.sizes import parse_size

_COUNT = (1, math.inf)


@dataclass(frozen=True)
class LmSettings:
    """How --optimizer lm finishes a run."""

    start: float = 0.0
    """The share of the run that Adam takes, if more than until growth ends."""
    iterations: int = 0
    """These take the place of the remaining steps. 0: as many as take under half of their time."""
    views: int = 32
    """Photos in each subset."""
    subsets: int = 1
    """Subsets in each iteration. Each is solved alone, and the updates are merged."""
    solver_steps: int = 2
    """The most steps of conjugate gradients for one subset."""
    damping: float = 0.5
    """The least, in units of the diagonal. It rises after a step that was too long."""
    momentum: float = 0.5
    """The share of each step that the next one repeats."""
    cache: str = ""
    """Memory for what the products can reuse, such as 2GB. Empty: a sixth of the peak so far."""

    def __post_init__(self) -> None:
        counts = dict.fromkeys(("views", "subsets", "solver_steps"), _COUNT)
        check_fields(self, start=(0, 0.99), damping=(1e-4, 1e4), momentum=(0, 0.99), **counts)
        self.cache_bytes()

    def cache_bytes(self) -> int | None:
        return parse_size("cache", self.cache) if self.cache else None
