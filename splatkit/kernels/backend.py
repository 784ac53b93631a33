"""What a back end offers, and which one serves a device.

Every operation takes the struct of the same name in `cuda/arguments/`. On a GPU it only queues
work: nothing here waits for the device but reading a `Status`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from splatkit.core.errors import InputError
from splatkit.kernels.arguments import Arguments
from splatkit.kernels.readiness import check_card, has_usable_gpu
from splatkit.kernels.status import Status


class Blender(Protocol):
    """Sorts splats into tiles and blends them. It holds what the backward pass needs."""

    def prepare(self, frame: Arguments, pairs: int = 0, playback: bool = False) -> None:
        """Make room for these BlendArguments, and for at least `pairs` (tile, splat) pairs."""

    def count_pairs(self, frame: Arguments, status: Status) -> None:
        """Comes before each forward pass, and says early whether that will be void.

        If the pairs do not fit, this sets `status`'s overflow flag, and no splat is blended.
        """

    def blend(self, arguments: Arguments) -> None:
        """The forward pass."""

    def blend_backward(self, arguments: Arguments) -> None:
        """The backward pass of the latest `blend`."""

    def play(self, arguments: Arguments) -> None:
        """As `blend`, prepared for playback: RGB alone, less exactly, with no backward pass."""

    def blend_tangent(self, arguments: Arguments) -> None:
        """How the latest `blend`, which must be RGB, changes with its splats."""

    def blend_curvature(self, arguments: Arguments) -> None:
        """Each splat's block of JᵀWJ for the latest `blend`, which must be RGB."""

    def blend_surfels(self, arguments: Arguments) -> None:
        """As `blend`, for 2D Gaussians."""

    def blend_surfels_backward(self, arguments: Arguments) -> None:
        """The backward pass of the latest `blend_surfels`."""

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""


class Backend(Protocol):
    name: str
    tile_height: int

    def blender(self) -> Blender: ...
    def project(self, arguments: Arguments) -> None: ...
    def project_backward(self, arguments: Arguments) -> None: ...
    def project_tangent(self, arguments: Arguments) -> None: ...
    def project_curvature(self, arguments: Arguments) -> None: ...
    def photometric_loss(self, arguments: Arguments) -> None: ...
    def adam(self, arguments: Arguments) -> None: ...
    def update(self, arguments: Arguments) -> None: ...
    def perturb(self, arguments: Arguments) -> None: ...
    def find_spans(self, arguments: Arguments) -> None: ...

    def run(self, name: str, arguments: Arguments) -> None:
        """An operation of one of the families in `kernels/cuda/families/`."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that does what `work` does, which may only call kernels, at less cost."""


_substitutes: dict[str, Backend] = {}


def backend_for(device: torch.device) -> Backend:
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _substitutes.get(device.type) or _native_backend(device)


@contextmanager
def substitute_backend(device_type: str, backend: Backend) -> Iterator[None]:
    """Serve one type of device from `backend`, in every thread, for checks of that back end."""
    before = dict(_substitutes)
    _substitutes[device_type] = backend
    try:
        yield
    finally:
        _substitutes.clear()
        _substitutes.update(before)


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """The device that `name` stands for; `auto` is the GPU where there is one."""
    if str(name) == "auto":
        name = "cuda" if has_usable_gpu() else "cpu"
    kind, _, number = str(name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise InputError(f"device {name}", "is not supported", "Use auto, cpu, cuda or cuda:N")
    check_card()
    if int(number or 0) >= torch.cuda.device_count():
        cause = "PyTorch finds no such GPU" if torch.version.cuda else "this PyTorch has no CUDA"
        remedy = "Use the device cpu, or install the NVIDIA driver and a CUDA build of PyTorch"
        raise InputError(f"device {name}", cause, remedy)
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    from splatkit.kernels.cpu import describe_processor

    return describe_processor()


@functools.cache
def _native_backend(device: torch.device) -> Backend:
    if choose_device(device).type == "cpu":
        from splatkit.kernels.cpu import CpuBackend

        return CpuBackend()
    from splatkit.kernels.cuda.backend import CudaBackend
    from splatkit.kernels.cuda.gpu import GpuDriver

    return CudaBackend(GpuDriver(device), device)
