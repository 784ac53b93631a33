"""Scratch memory for kernels that are called without autograd."""

import math

import torch
from torch import Tensor

_HEADROOM = 1.1


class Buffers:
    """Named tensors that keep their memory from use to use."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._held: dict[str, Tensor] = {}

    def __call__(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        count = math.prod(shape)
        if name not in self._held or len(self._held[name]) < count:
            headroom = 1 if self._held.pop(name, None) is None else _HEADROOM
            self._held[name] = torch.empty(int(count * headroom), dtype=dtype, device=self.device)
        return self._held[name][:count].view(shape)

    def outgrows(self, name: str, *shape: int) -> bool:
        """Whether asking for this shape would replace the memory of earlier uses."""
        return name in self._held and len(self._held[name]) < math.prod(shape)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._held.values())

    def clear(self) -> None:
        self._held.clear()
