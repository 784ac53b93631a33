"""Running every kernel of a device against its reference."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from splatkit.core.camera import LENSES
from splatkit.fields.checks import field_checks
from splatkit.raster.checks import (
    loss_errors,
    playback_errors,
    rasterizer_errors,
    sample_camera,
    sample_model,
    sample_photo,
    span_errors,
)
from splatkit.raster.jacobian_checks import jacobian_errors
from splatkit.raster.spacetime_checks import clip_errors
from splatkit.raster.surfels.checks import surfel_errors
from splatkit.tracing.checks import sample_rays, tracer_errors
from splatkit.training.checks import noise_errors, step_errors


@dataclass(frozen=True)
class Check:
    name: str
    errors: Callable[[], dict[str, float]]
    tolerance: float = 1e-3


def checks(device: torch.device) -> Iterator[Check]:
    for degree, lens in enumerate((LENSES[0], *reversed(LENSES))):
        antialiased = degree % 2 == 0
        model = dataclasses.replace(sample_model(203, degree), antialiased=antialiased)
        name = f"rasterizer: {lens}, SH degree {degree}{', antialiased' * antialiased}"
        yield Check(name, partial(rasterizer_errors, model, sample_camera(lens=lens), device))
    errors = partial(playback_errors, sample_model(203), sample_camera(75, 41), device)
    yield Check("playback", errors, 3e-3)
    model, camera = sample_model(43), sample_camera(35, 19)
    yield Check("Levenberg-Marquardt products", partial(jacobian_errors, model, camera, device))
    yield Check(
        "bands of an image", partial(span_errors, sample_model(203), sample_camera(), device)
    )
    yield Check("2D Gaussians", partial(surfel_errors, sample_model(120), sample_camera(), device))
    for name, surfels in (("3D", False), ("2D", True)):
        errors = partial(tracer_errors, sample_model(303), sample_rays(200), surfels, device)
        yield Check(f"ray tracer: {name} Gaussians", errors)
    for masked in (False, True):
        name = f"Spacetime Gaussians{', masked' * masked}"
        yield Check(name, partial(clip_errors, sample_camera(), device, masked=masked))
    photo = sample_photo(75, 41, alpha=True, mask=True)
    yield Check("L1 + SSIM loss", partial(loss_errors, photo, 0.2, device))
    yield Check("Adam on stored gradients", partial(step_errors, False, device), 1e-2)
    yield Check("fused training step", partial(step_errors, True, device), 1e-2)
    yield from (Check(*each) for each in field_checks(device))
    yield Check("MCMC noise", partial(noise_errors, device), 3e-2)
