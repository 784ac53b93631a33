"""What a user chooses of a fit."""

from dataclasses import dataclass, field

from splatkit.core.limits import check_fields
from splatkit.fields.settings import GridSettings
from splatkit.fields.specs import NetworkSpec


@dataclass(frozen=True)
class FitSettings:
    steps: int = 0
    """The length of the run. 0: chosen for the input and the device."""
    time_limit: float = 0.0
    """Seconds for training; the schedule is fitted to them. 0: no limit."""
    batch: int = 0
    """Samples in each step. 0: chosen."""
    rate: float = 0.0
    """Adam's learning rate. 0: chosen."""
    probe_rate: float = 0.04
    """The same, for the choices of learned probes."""
    width: int = 64
    """Neurons in a hidden layer: 16, 32, 64, 128 or 256."""
    hidden_layers: int = 2
    """Of the network."""
    seed: int = 0
    """Of the random numbers."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    grid: GridSettings = field(default_factory=GridSettings)

    def __post_init__(self) -> None:
        check_fields(self, batch=(0, 2**24))
        NetworkSpec(1, 1, self.width, self.hidden_layers)
