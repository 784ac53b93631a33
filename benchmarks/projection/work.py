"""The work that is counted. Each view is done twice, and counted when the buffers fit it."""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

import splatkit
from benchmarks.projection.driver import CountingDriver, Launched
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.kernels.backend import substitute_backend
from splatkit.kernels.cuda.backend import CudaBackend
from splatkit.scenes import Scene
from splatkit.training.loop import Progress
from splatkit.training.placer import Placer
from splatkit.training.request import resolve
from splatkit.training.run import Run


class _Enough(Exception):
    pass


@contextlib.contextmanager
def counting() -> Iterator[CountingDriver]:
    """Serve CPU tensors from the CUDA back end, and count."""
    driver = CountingDriver()
    with substitute_backend("cpu", CudaBackend(driver, torch.device("cpu"))):
        yield driver


def step(model: splatkit.Gaussians, scene: Scene, path: Path) -> tuple[list[Launched], int]:
    """The launches of some steps of the default recipe, and how many steps they were.

    It is at the full degree of harmonics, and still gathers the statistics to grow by.
    """
    views, skipped, done = len(scene.views), 0, 0

    def watch(progress: Progress) -> None:
        nonlocal skipped, done
        done = progress.step
        if skipped < views:
            skipped = done
            driver.take()
        elif done >= skipped + views:
            raise _Enough

    with tempfile.TemporaryDirectory() as scratch, counting() as driver:
        splatkit.save(model, start := Path(scratch, "model.safetensors"))
        settings = {"scene": path, "init": start, "device": "cpu", "steps": 30_000, "eval": False}
        request = resolve(settings | {"splats": {"sh_interval": 0}}, out=Path(scratch, "run"))
        with contextlib.suppress(_Enough):
            Run(request, Placer(), scene).execute([lambda run: contextlib.nullcontext(watch)])
    return driver.take(), done - skipped


@torch.no_grad()
def frames(
    make_draw: Callable[[], Callable[[splatkit.Camera], object]], cameras: Sequence[splatkit.Camera]
) -> tuple[list[Launched], int]:
    with counting() as driver:
        draw = make_draw()
        for _ in range(2):
            driver.take()
            for camera in cameras:
                draw(camera)
    return driver.take(), len(cameras)


def stand_in(model: splatkit.Gaussians, count: int) -> splatkit.Gaussians:
    """`count` smaller Gaussians in random order, which cover the same area as thickly.

    Each is its parent shrunk along the two longest axes, at a point drawn from the parent.
    """
    generator = torch.Generator().manual_seed(0)
    children = model[torch.randperm(count, generator=generator) % len(model)]
    shrinks = children.log_scales.argsort(1).argsort(1) > 0
    share = len(model) / count
    spread = children.scales * shrinks * math.sqrt(1 - share)
    shifts = spread * torch.randn(count, 3, generator=generator)
    axes = quaternion_to_matrix(children.quaternions)
    return dataclasses.replace(
        children,
        means=children.means + (axes * shifts[:, None]).sum(2),
        log_scales=children.log_scales + shrinks * math.log(share) / 2,
    )
