"""Handing tensors to the kernels of neural fields."""

from typing import overload

import torch
from torch import Tensor

from splatkit.kernels.arguments import Arguments
from splatkit.kernels.backend import backend_for

_ALIGNMENT = 16


@overload
def operand(tensor: Tensor) -> Tensor: ...
@overload
def operand(tensor: None) -> None: ...
def operand(tensor: Tensor | None) -> Tensor | None:
    """As contiguous float32 that may be read four at a time; a copy only where it is not so."""
    if tensor is None:
        return None
    if tensor.dtype != torch.float32 or not tensor.is_contiguous():
        tensor = tensor.float().contiguous()
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def run(name: str, arguments: Arguments, beside: Tensor) -> None:
    backend_for(beside.device).run(name, arguments)
