"""A small generated clip, and the distance of its kernels from their float64 twin."""

from __future__ import annotations

import dataclasses

import torch

from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.raster import reference
from splatkit.raster.blend import blend
from splatkit.raster.checks import relative_error, sample_model
from splatkit.raster.spacetime import COLUMNS, project_clip


def in_motion(model: Gaussians, seed: int = 0) -> Gaussians:
    """`model` as a clip, with lives of many lengths."""
    generator, count = torch.Generator().manual_seed(seed + 1), len(model)
    extras = {
        clip.TIME: torch.rand(count, generator=generator),
        clip.LOG_DURATION: 0.8 * torch.randn(count, generator=generator) - 1.2,
        clip.MOTION: torch.randn(count, 3, 3, generator=generator),
        clip.SPIN: 2 * torch.randn(count, 4, generator=generator),
    }
    return dataclasses.replace(model.with_sh_degree(0), extras=extras, method="dynamic")


def clip_errors(camera: Camera, device: torch.device, *, masked: bool) -> dict[str, float]:
    """The relative error of the image and of every gradient, of all rows or of two in three."""
    model = in_motion(sample_model(203))
    rows = (torch.arange(len(model)) % 3).nonzero()[:, 0] if masked else torch.arange(len(model))
    generator = torch.Generator().manual_seed(2)
    weights = torch.randn(camera.height, camera.width, 3, generator=generator)
    results = []
    for where, dtype in ((device, torch.float32), (torch.device("cpu"), torch.float64)):
        columns = {name: c.to(where, dtype, copy=True) for name, c in model.columns().items()}
        leaves = Gaussians.from_columns(columns, antialiased=masked).requires_grad_()
        pose = camera.world_to_camera.to(dtype, copy=True).requires_grad_()
        moment = camera.replace(world_to_camera=pose, time=0.4)
        if dtype == torch.float64:
            rgb = reference.render(clip.posed(leaves, 0.4)[rows], moment, pose.new_zeros(3))[0]
        else:
            rgb = blend(
                project_clip(leaves, moment, rows.int().to(where) if masked else None)
            ).image
        (rgb * weights.to(rgb)).sum().backward()
        gradients = {f"{name} gradient": columns[name].grad for name in COLUMNS}
        results.append({"rgb": rgb, "pose gradient": pose.grad, **gradients})
    return {name: relative_error(results[0][name], twin) for name, twin in results[1].items()}
