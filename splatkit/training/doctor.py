"""Running every kernel of a device against its reference."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from splatkit.core.camera import Lens
from splatkit.fields.checks import field_checks, tcnn_checks
from splatkit.formats.sog.checks import grid_sort_errors, kmeans_errors
from splatkit.methods.splats.growth_checks import growth_errors
from splatkit.raster.checks import (
    loss_errors,
    playback_errors,
    rasterizer_errors,
    sample_camera,
    sample_model,
    sample_photo,
    sample_real_camera,
    span_errors,
)
from splatkit.raster.correction_checks import compare_errors, depth_errors
from splatkit.raster.jacobian_checks import jacobian_errors
from splatkit.raster.passers_checks import passers_errors
from splatkit.raster.spacetime_checks import clip_errors
from splatkit.raster.surfels.checks import surfel_errors
from splatkit.tracing.checks import sample_rays, tracer_errors
from splatkit.training.checks import correction_errors, dropout_errors, noise_errors, step_errors
from splatkit.training.lm.checks import block_step_errors
from splatkit.training.view_checks import crowded_playback_errors, crowded_step_errors

_ROWS = 203
# Enough for every sort and scan to span many blocks, and on a GPU for blocks to wait their turn.
_CROWD = {"cpu": 20_000, "cuda": 500_000}
# Gaussians in a small view, and more in one tile of it than a block sorts alone.
_LONG_LIST = 768, 70_000


@dataclass(frozen=True)
class Check:
    """`needed_by` names the runs that use its kernels: a method, an optimiser or the like."""

    name: str
    errors: Callable[[], dict[str, float]]
    tolerance: float = 1e-3
    needed_by: tuple[str, ...] = ()

    def worst(self) -> tuple[str, float]:
        """The result that is furthest from its reference, and its error. NaN counts as infinite."""
        errors = {n: math.inf if math.isnan(error) else error for n, error in self.errors().items()}
        return max(errors.items(), key=lambda item: item[1])


def checks(device: torch.device, crowd: int = 0) -> Iterator[Check]:
    """`crowd` is the number of Gaussians in the large checks; 0 chooses it for the device."""
    gaussians, crowd = ("gaussians",), crowd or _CROWD[device.type]
    lenses: tuple[Lens, ...] = "pinhole", "orthographic", "orthographic", "pinhole"
    for degree, lens in enumerate(lenses):
        antialiased = degree % 2 == 0
        model = dataclasses.replace(sample_model(_ROWS, degree), antialiased=antialiased)
        name = f"rasterizer: {lens}, SH degree {degree}{', antialiased' * antialiased}"
        errors = partial(rasterizer_errors, model, sample_camera(lens=lens), device)
        yield Check(name, errors, needed_by=gaussians)
    errors = partial(playback_errors, sample_model(_ROWS), sample_camera(75, 41), device)
    yield Check("playback", errors, 3e-3)
    fisheye = sample_real_camera(lens="fisheye")
    errors = partial(rasterizer_errors, sample_model(_ROWS), fisheye, device)
    yield Check("distortion and a rolling shutter", errors)
    panorama = sample_camera(lens="equirectangular")
    errors = partial(playback_errors, sample_model(_ROWS), panorama, device)
    yield Check("playback of a panorama", errors, 3e-3)
    cameras = [sample_camera(), sample_camera().with_origin((0.3, 0.2, -0.5))]
    yield Check(
        "a batch of cameras", partial(rasterizer_errors, sample_model(_ROWS), cameras, device)
    )
    errors = partial(jacobian_errors, sample_model(131), sample_camera(35, 19), device)
    yield Check("Levenberg-Marquardt products", errors, needed_by=("lm",))
    yield Check("Levenberg-Marquardt step", partial(block_step_errors, device), 1e-2, ("lm",))
    errors = partial(span_errors, sample_model(_ROWS), sample_camera(), device)
    yield Check("bands of an image", errors, needed_by=("ranks",))
    errors = partial(surfel_errors, sample_model(_ROWS), sample_camera(), device)
    yield Check("2D Gaussians", errors, needed_by=("surface", "reflective"))
    # Enough for a level of the tree to fill two blocks, and as sparse as the others.
    model = sample_model(2101)
    model = dataclasses.replace(model, means=2 * model.means)
    for name, surfels in (("3D", False), ("2D", True)):
        errors = partial(tracer_errors, model, sample_rays(_ROWS), surfels, device)
        yield Check(f"ray tracer: {name} Gaussians", errors, needed_by=("reflective",))
    for masked in (False, True):
        errors = partial(clip_errors, sample_camera(), device, masked=masked)
        yield Check(f"Spacetime Gaussians{', masked' * masked}", errors, needed_by=("dynamic",))
    errors = partial(loss_errors, sample_photo(75, 41, alpha=True, mask=True), 0.2, device)
    yield Check("L1 + SSIM loss", errors, needed_by=gaussians)
    yield Check("passers-by", partial(passers_errors, device), 2e-3, gaussians)
    yield Check("depth loss", partial(depth_errors, 75, 41, device), needed_by=gaussians)
    yield Check("corrected photos", partial(compare_errors, 75, 41, device), needed_by=gaussians)
    yield Check("learning corrections", partial(correction_errors, device), 0.035, gaussians)
    yield Check("Adam on stored gradients", partial(step_errors, False, device), 1e-2, gaussians)
    yield Check("fused training step", partial(step_errors, True, device), 1e-2, gaussians)
    for name, sizes in ((f"{crowd:,} Gaussians", (crowd, 0)), ("a long list", _LONG_LIST)):
        yield Check(f"a step on {name}", partial(crowded_step_errors, *sizes, device))
        yield Check(f"playback of {name}", partial(crowded_playback_errors, *sizes, device), 1e-2)
    yield from (Check(*each, needed_by=("nerf",)) for each in field_checks(device))
    yield from (Check(*each) for each in tcnn_checks(device))
    errors = partial(growth_errors, sample_model(_ROWS), device)
    yield Check("densification", errors, needed_by=gaussians)
    yield Check("dropout", partial(dropout_errors, device), 2e-2, gaussians)
    yield Check("MCMC noise", partial(noise_errors, device), 3e-2, ("mcmc",))
    yield Check("k-means", partial(kmeans_errors, device))
    yield Check("grid sort", partial(grid_sort_errors, device))
