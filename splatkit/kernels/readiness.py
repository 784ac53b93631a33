"""Whether PyTorch and our kernels can use this machine's NVIDIA card, and if not, what to do."""

import functools
import os
import warnings
from importlib.util import find_spec

import torch

from splatkit.core.errors import InputError, log
from splatkit.kernels.cards import OLDEST_ARCHITECTURE, find_card, has_code_for


def has_usable_gpu() -> bool:
    """If there is a card and it is not usable, this says why, once."""
    try:
        check_card()
    except InputError as error:
        _warn_once(str(error))
        return False
    return torch.cuda.is_available()


def check_card() -> None:
    """Raises an InputError for a card that is there and cannot be used."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    with warnings.catch_warnings(action="ignore"):  # PyTorch's own advice is less exact.
        is_available, cuda = torch.cuda.is_available(), torch_cuda()
        if is_available and not cuda:
            return  # Another maker's card, which the back end refuses by name.
        if is_available and cuda and _has_bindings():
            major, minor = torch.cuda.get_device_capability()
            architecture = 10 * major + minor
            if architecture >= OLDEST_ARCHITECTURE and has_code_for(cuda, architecture):
                return
    if card := _card():
        card.check(cuda, _has_bindings())
        if not is_available:
            remedy = "Check CUDA_VISIBLE_DEVICES, or restart the machine"
            raise InputError(card.name, "has a driver, and PyTorch cannot start it", remedy)


def torch_cuda() -> tuple[int, ...] | None:
    return tuple(map(int, torch.version.cuda.split(".")[:2])) if torch.version.cuda else None


_card = functools.cache(find_card)


def _has_bindings() -> bool:
    return bool(find_spec("cuda") and find_spec("cuda.bindings"))


@functools.cache
def _warn_once(reason: str) -> None:
    log.warning("%s Until then splatkit uses the CPU, which is far slower.", reason)
