"""The settings of --offload."""

from dataclasses import dataclass
from typing import Literal

from splatkit.core.errors import InputError
from splatkit.core.limits import check_fields
from splatkit.core.sizes import parse_size

_ROW_STEP = 16


@dataclass(frozen=True)
class PagingSettings:
    """How --offload stores and moves Gaussians."""

    order: Literal["trajectory", "shuffled"] = "trajectory"
    """trajectory goes from each photo to a nearby one, so that few blocks change per step."""
    precision: Literal["single", "half"] = "single"
    """half stores all but positions in 16 bits. Training still computes in 32."""
    block_rows: int = 4096
    """Gaussians in a block; a multiple of 16."""
    working_set: str = ""
    """Device memory for the rows in view. Empty: all that the memory limits leave."""
    cache: str = ""
    """Host memory for blocks. Empty: all that the memory limits leave."""
    overlap: bool = True
    """Read ahead and write behind while a step computes."""
    model_files: bool = True
    """Also write scene.ply and model.safetensors, where the disk has room for them."""

    def __post_init__(self) -> None:
        check_fields(self, block_rows=(_ROW_STEP, 2**16))
        if self.block_rows % _ROW_STEP:
            remedy = f"Choose a multiple of {_ROW_STEP}"
            raise InputError("block_rows", f"is {self.block_rows}", remedy)
        for name in ("working_set", "cache"):
            self.bytes_of(name)

    def bytes_of(self, name: str) -> int:
        """One of the sizes, or 0 where it is empty."""
        text = getattr(self, name)
        return parse_size(name, text) if text else 0
