"""The counters that a step's kernels keep, and reading them without waiting for later work."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from splatkit.kernels.arguments import struct_type


@dataclass(frozen=True)
class Report:
    loss: float
    most_pairs: int
    overflowed: bool
    completed_steps: int


class Status:
    """Counters that kernels keep in device memory."""

    # It may be kept, and a tensor made in inference mode could not be cleared outside it.
    @torch.inference_mode(False)
    def __init__(self, device: torch.device) -> None:
        size = ctypes.sizeof(struct_type("Status"))
        self.tensor = torch.zeros(size // 8, dtype=torch.float64, device=device)

    @property
    def loss(self) -> Tensor:
        return self.tensor[0]

    def read(self) -> Report:
        """Wait for the device, and return the counters."""
        return self.read_later()()

    def read_later(self) -> Callable[[], Report]:
        """The counters after the work queued so far. Calling that waits for no later work."""
        copy = self.tensor.to("cpu", non_blocking=True, copy=True)
        device = self.tensor.device
        copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

        def report() -> Report:
            if copied is not None:
                copied.synchronize()
            raw = struct_type("Status").from_address(copy.data_ptr())
            return Report(raw.loss, raw.most_pairs, bool(raw.overflowed), raw.completed_steps)

        return report

    def clear(self) -> None:
        self.tensor.zero_()
