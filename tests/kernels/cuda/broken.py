"""Kernels that are broken on purpose, whatever they compute."""

import torch
from torch._C import DisableTorchFunction

from splatkit.kernels.cuda.driver import Launch


def run_wrongly(command, run, name):
    """`run` it. If it is the kernel `name`, the floats that it changes come out a fifth too small.

    Those that it only clears are not cleared. Returns whether it changed any.
    """
    if not isinstance(command, Launch) or command.kernel.name != name:
        run(command)
        return False
    with DisableTorchFunction():
        given = [each for each in command.arguments.tensors() if each.dtype == torch.float32]
        outputs = {
            (each.data_ptr(), each.numel()): each.detach().numpy() for each in given
        }.values()
    before = [each.copy() for each in outputs]
    run(command)
    changes = [new.view("i4") != old.view("i4") for new, old in zip(outputs, before, strict=True)]
    for output, changed in zip(outputs, changes, strict=True):
        output[changed] = 0.8 * output[changed] if output[changed].any() else 0.1
    return any(changed.any() for changed in changes)
