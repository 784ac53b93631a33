"""The twin of the kernels that correct photos, and their distance from it.

The kernels that learn have no twin, but a known answer: they must find a flaw that was put in.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from splatkit.core.photo import Photo
from splatkit.core.vignette import Vignette
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import backend_for
from splatkit.kernels.status import Status
from splatkit.raster.checks import relative_error, sample_photo
from splatkit.raster.corrections import EXPOSURE, SUM_FLOATS, TONE, VIGNETTE, Corrector, Rows
from splatkit.raster.loss import depth_loss

_LUMA = torch.tensor([0.299, 0.587, 0.114], dtype=torch.float64)
_BACKGROUND = torch.tensor([0.2, 0.5, 0.9], dtype=torch.float64)


def gains_of(photo: Photo, exposure: Tensor, tones: Tensor, vignette: Tensor) -> Tensor:
    """[H, W, 3], from one photo's corrections and its lens's."""
    (height, width, _), nodes = photo.rgb.shape, constant("TONE_NODES")
    # A grid of twice the size has its odd samples at the pixels' centres.
    grid = tones.view(1, nodes, nodes, 2).permute(0, 3, 1, 2)
    size = 2 * height + 1, 2 * width + 1
    level, slope = interpolate(grid, size, mode="bilinear", align_corners=True)[0, :, 1::2, 1::2]
    local = level + slope * (photo.rgb.double() / 255 @ _LUMA - 0.5)
    return (exposure[:3] + local[..., None]).exp() * Vignette(1, *vignette.tolist()).gains(
        width, height
    )


def targets_of(
    photo: Photo, image: Tensor, gains: Tensor, offsets: Tensor, background: Tensor
) -> Tensor:
    alpha = 1 if photo.alpha is None else photo.alpha[..., None] / 255
    targets = (photo.rgb / 255 - alpha * offsets) / gains + (1 - alpha) * background
    return torch.where(photo.rgb == 255, targets.maximum(image.clamp_max(1)), targets)


def cell_sums(
    photo: Photo, image: Tensor, alpha: Tensor, targets: Tensor, background: Tensor
) -> Tensor:
    """[cells, CELL_SUMS], for a photo of under 600 pixels, whose slopes look one pixel away."""
    weight = alpha**2 * (1 if photo.mask is None else photo.mask / 255)
    weight = weight * (1 if photo.alpha is None else photo.alpha == 255)
    rendered = image + (1 - alpha[..., None]) * (targets - background)
    luma, error = image @ _LUMA, (rendered - targets) @ _LUMA
    x = pad(luma[1:-1, 2:] - luma[1:-1, :-2], (1, 1, 1, 1)) / 2
    y = pad(luma[2:, 1:-1] - luma[:-2, 1:-1], (1, 1, 1, 1)) / 2
    own = weight[..., None] * (photo.rgb <= 250)
    products = weight[..., None] * torch.dstack(
        [x * x, x * y, y * y, x * error, y * error, error**2, x, y, error, x**0]
    )
    terms = torch.dstack([own, own * rendered, own * targets, products])
    return torch.stack(
        [terms[cell].sum((0, 1)) for cell in itertools.product(*map(_cuts, alpha.shape))]
    )


def _cuts(pixels: int) -> list[slice]:
    count = min(max(1, pixels // constant("LEAST_CELL_SIDE")), constant("MOST_CELLS"))
    return [slice(n * pixels // count, (n + 1) * pixels // count) for n in range(count)]


def compare_errors(width: int, height: int, device: torch.device) -> dict[str, float]:
    """Of the second of two masked, partly transparent photos."""
    generator = torch.Generator().manual_seed(4)
    shapes = {EXPOSURE: (2, 6), TONE: (2, constant("TONE_FLOATS")), VIGNETTE: (2, 2)}
    values = {name: 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    image, alpha = torch.rand(height, width, 4, generator=generator).split([3, 1], 2)
    photo, alpha = sample_photo(width, height, alpha=True, mask=True), alpha[..., 0]
    assert photo.alpha is not None
    photo = replace(photo, alpha=torch.where(photo.alpha > 64, 255, photo.alpha))

    facts = Arguments(
        "ViewFacts",
        photo=1,
        lens=1,
        stray_gains=(),
        gain_slack=0,
        subject_depth=1,
        face=(),
        intrinsics=(),
        nearness=(),
    )
    views = facts.to_tensor()[None].to(device)
    corrector = Corrector(views, {name: each.to(device) for name, each in values.items()})
    found = {name: torch.empty(height, width, 3, device=device) for name in ("targets", "gains")}
    found["sums"] = torch.empty(SUM_FLOATS, device=device)
    planes, rows = (image.to(device), alpha.to(device)), Rows(0, 0, height, height)
    corrector.compare(0, planes, photo.to(device), _BACKGROUND, rows, **found)

    exposure, tones, vignette = (each[1].double() for each in values.values())
    gains = gains_of(photo, exposure, tones, vignette)
    targets = targets_of(photo, image.double(), gains, 0.1 * exposure[3:], _BACKGROUND)
    sums = cell_sums(photo, image.double(), alpha.double(), targets, _BACKGROUND)
    found_sums = found["sums"][: sums.numel()].view_as(sums)
    return {
        "gains": relative_error(found["gains"], gains),
        "targets": relative_error(found["targets"], targets),
        "sums": max(map(relative_error, found_sums.T, sums.T)),
    }


def depth_errors(width: int, height: int, device: torch.device) -> dict[str, float]:
    values = torch.rand(height, width, 6, generator=torch.Generator().manual_seed(5))
    image, alpha = values[..., :4].contiguous(), 0.1 + 0.9 * values[..., 4]
    photo = replace(sample_photo(width, height, mask=True), depth=(4 * values[..., 5] - 1).relu())
    on_device, status = photo.to(device), Status(device)
    d_image, d_alpha = (torch.zeros_like(plane, device=device) for plane in (image, alpha))
    arguments = Arguments(
        "DepthLossArguments",
        image=image.to(device),
        alpha=alpha.to(device),
        depth=on_device.depth,
        mask=on_device.mask,
        image_gradients=d_image,
        alpha_gradients=d_alpha,
        status=status.tensor,
        count=width * height,
        weight=1 / (width * height),
    )
    backend_for(device).run("depth_loss", arguments)
    image, alpha = (plane.double().requires_grad_() for plane in (image, alpha))
    (expected := depth_loss(image[..., 3] / alpha, photo)).backward()
    return {
        "loss": relative_error(status.loss, expected),
        "depth gradient": relative_error(d_image, image.grad),
        "alpha gradient": relative_error(d_alpha, alpha.grad),
    }
