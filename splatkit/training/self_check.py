"""Before a GPU first trains, its kernels must agree with their references. A pass is remembered."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from splatkit.core.errors import InputError, log
from splatkit.core.photo import Photo
from splatkit.core.resources import resource_folder
from splatkit.kernels import backend
from splatkit.kernels.cuda import cache
from splatkit.kernels.cuda.gpu import GpuDriver
from splatkit.kernels.cuda.sources import fingerprint
from splatkit.kernels.errors import REPORT, KernelMismatch
from splatkit.kernels.loading import counted_as_loading
from splatkit.methods.settings import SplatSettings
from splatkit.scenes import Scene, View
from splatkit.training.config import Config
from splatkit.training.doctor import Check, checks
from splatkit.training.view_checks import seeded_view, view_errors

# Stopping a run takes more than a failure in doctor does: faults are large, and rounding is not.
_LENIENCE = 5
_DEVICE_SUFFIXES = (".cu", ".cuh", ".h")


def check_device(config: Config, scene: Scene, device: torch.device) -> None:
    """Check a step on `scene`, and the other kernels that this run uses. Nothing is changed."""
    if _gpu_driver(device) is None:
        return
    uses, wanted = {config.method}, []
    if config.method != "nerf":
        uses |= {"gaussians", config.optimizer, config.splats.growth.strategy}
        uses |= {"ranks"} if config.ranks > 1 else set()
        wanted += scene_checks(scene, config.splats, device)
    require(wanted + [check for check in checks(device) if uses & set(check.needed_by)], device)


def scene_checks(scene: Scene, settings: SplatSettings, device: torch.device) -> list[Check]:
    """At the degrees of harmonics that a run begins and ends with."""
    return [
        Check(
            f"a step on the scene, SH degree {degree}",
            partial(_scene_errors, scene, dataclasses.replace(settings, sh_degree=degree), device),
        )
        for degree in sorted({0, settings.sh_degree})
    ]


def require(wanted: Iterable[Check], device: torch.device) -> None:
    """Raise KernelMismatch unless each check passes on this GPU now, or has before."""
    if (driver := _gpu_driver(device)) is None:
        return
    machine = driver.describe()
    meeting = fingerprint(machine, str(torch.cuda.get_device_properties(device).uuid), _sources())
    keyed = {fingerprint(meeting, check.name): check for check in wanted}
    if not (pending := {key: c for key, c in keyed.items() if cache.read_entry(key) is None}):
        return
    log.info(f"Compiling and checking the kernels for {device}. Later runs skip this.")
    with counted_as_loading(device), torch.inference_mode(False), torch.enable_grad():
        for key, check in pending.items():
            worst, error = check.worst()
            if error >= (limit := _LENIENCE * check.tolerance):
                raise KernelMismatch(
                    f"The kernels compute wrongly on {device}, so nothing was trained. In "
                    f"'{check.name}', {worst} is off by {error:.1e}, and {limit:.0e} is allowed. "
                    f"This is {machine}. {REPORT}. --device cpu trains "
                    "without the GPU."
                )
            cache.write_entry(key, b"", f"{check.name} passed on {machine}")


def _scene_errors(scene: Scene, settings: SplatSettings, device: torch.device) -> dict[str, float]:
    view, photo = _first_readable(scene)
    return view_errors(*seeded_view(scene.points, view.camera), photo, settings, device)


def _first_readable(scene: Scene) -> tuple[View, Photo]:
    """Training goes on without a damaged photo, so this must too."""
    for view in scene.views[:-1]:
        with suppress(InputError):
            return view, view.read()
    return scene.views[-1], scene.views[-1].read()


def _gpu_driver(device: torch.device) -> GpuDriver | None:
    driver = getattr(backend.backend_for(device), "driver", None) if device.type == "cuda" else None
    return driver if isinstance(driver, GpuDriver) else None


def _sources() -> list[str]:
    """The kernels, and the code that compiles and launches them."""
    device_code = [p for p in resource_folder("cuda").rglob("*") if p.suffix in _DEVICE_SUFFIXES]
    paths = [*sorted(device_code), *sorted(Path(backend.__file__).parent.rglob("*.py"))]
    return [path.read_text(encoding="utf-8") for path in paths]
