"""The distance of the surfel kernels from their float64 twin."""

from __future__ import annotations

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.raster.checks import relative_error
from splatkit.raster.surfels import reference
from splatkit.raster.surfels.render import render_surfels


def surfel_images(model: Gaussians, camera: Camera, background: Tensor) -> dict[str, Tensor]:
    """What the twin gives, from the kernels."""
    frame = render_surfels(model, camera, background=background, depth="accumulated")
    images = {name: getattr(frame, name) for name in ("rgb", "alpha", "normals", "distortion")}
    median = render_surfels(model, camera, depth="median").depth
    return images | {"accumulated": frame.depth, "median": median}


def surfel_errors(model: Gaussians, camera: Camera, device: torch.device) -> dict[str, float]:
    """The relative error of every image and gradient."""
    results = []
    for where, dtype in ((device, torch.float32), (torch.device("cpu"), torch.float64)):
        columns = {n: c.to(where, dtype, copy=True) for n, c in model.columns().items()}
        leaves = Gaussians.from_columns(columns, antialiased=model.antialiased).requires_grad_()
        pose = camera.world_to_camera.to(dtype, copy=True).requires_grad_()
        draw = reference.render if dtype == torch.float64 else surfel_images
        background = torch.tensor([0.2, 0.5, 0.9], dtype=dtype)
        images = draw(leaves, camera.replace(world_to_camera=pose), background)
        stacked = torch.dstack([images[name] for name in sorted(images)])
        weights = torch.randn(stacked.shape, generator=torch.Generator().manual_seed(2))
        (stacked * weights.to(stacked)).sum().backward()
        inputs = leaves.columns() | {"pose": pose}
        results.append(images | {f"{n} gradient": t.grad for n, t in inputs.items() if t.numel()})
    return {name: relative_error(results[0][name], twin) for name, twin in results[1].items()}
