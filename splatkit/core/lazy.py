"""Importing on first use, so that the command line can answer without waiting for torch."""

import gc
import importlib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any


class _OnFirstUse:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


# For modules of which `splatkit info` needs a part, and only another part needs torch.
if TYPE_CHECKING:
    import torch as torch
else:
    torch = _OnFirstUse("torch")


def lazy_attribute(package: str, name: str, homes: Mapping[str, str]) -> Any:
    """The body of a package's `__getattr__`. `homes` gives the module that defines each name."""
    if name not in homes:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    was_collecting = gc.isenabled()
    gc.disable()  # Looking for garbage among torch's new objects is a fifth of importing it.
    try:
        value = getattr(importlib.import_module(homes[name]), name)
    finally:
        if was_collecting:
            gc.enable()
    setattr(sys.modules[package], name, value)
    return value
