"""The surfel rasterizer in plain torch, in any precision: every pixel's ray against every plane."""

from __future__ import annotations

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.raster import reference

SURFEL_REACH = 3.4
MOST_NEARNESS = 10
LEAST_FACING = 1e-4


def render(model: Gaussians, camera: Camera, background: Tensor) -> dict[str, Tensor]:
    """What `render_surfels` gives through a pinhole, with both accumulated and median depth."""
    pose, K = camera.world_to_camera.to(model.means), camera.K.to(model.means)
    centres = model.means @ pose[:3, :3].T + pose[:3, 3]
    axes = pose[:3, :3] @ quaternion_to_matrix(model.quaternions)
    tangents, depths = axes[..., :2] * model.scales[:, None, :2], centres[:, 2]
    sights = centres / depths[:, None]
    normals = axes[..., 2] * -(axes[..., 2] * centres).sum(1, keepdim=True).sign()

    ys, xs = torch.meshgrid(torch.arange(camera.height), torch.arange(camera.width), indexing="ij")
    rays = torch.stack([xs + 0.5, ys + 0.5, torch.ones_like(xs)], -1).to(K) @ K.inverse().T
    offsets = rays[:, :, None] - sights
    facing = (normals * sights).sum(1).clamp_max(-LEAST_FACING)
    reach = SURFEL_REACH * ((tangents[:, 2] / depths[:, None]).square().sum(1) + 1e-14).sqrt()
    nearest = (1 - reach).clamp_min(1 / MOST_NEARNESS)
    # The depth at which the ray meets the plane, over the centre's, held to the disc's own range.
    ratios = 1 / (1 + (offsets * normals).sum(-1) / facing).clamp(1 / (1 + reach), 1 / nearest)

    spans = (
        K[:2, :2]
        @ (tangents[:, :2] - sights[:, :2, None] * tangents[:, 2:])
        / depths[:, None, None]
    )
    sharp = spans @ spans.mT
    blurred = sharp + reference.DILATION * torch.eye(2).to(K)
    pixels = offsets[..., :2] @ K[:2, :2] * ratios[..., None]
    distances = torch.einsum("hwni,nij,hwnj->hwn", pixels, blurred.inverse(), pixels)
    opacities = model.opacities * ((depths >= camera.near) & (depths <= camera.far))
    if model.antialiased:
        opacities = opacities * (spans.det().square() / blurred.det()).sqrt()
    alphas = (opacities * torch.exp(-distances / 2)).clamp_max(reference.MAX_ALPHA)

    order = depths.argsort(stable=True)
    alphas, hits = (
        (alphas * (alphas >= reference.MIN_ALPHA))[..., order],
        (depths * ratios)[..., order],
    )
    behind = torch.cumprod(1 - alphas, -1)
    ahead = behind / (1 - alphas)
    weights = alphas * ahead * (behind > reference.MIN_TRANSMITTANCE)
    alpha, inverse = weights.sum(-1), 1 / hits
    spread = inverse - (weights * inverse).sum(-1, keepdim=True) / alpha[..., None].clamp_min(1e-12)
    colors = reference.project(model, camera)[1]
    return {
        "rgb": weights @ colors[order] + (1 - alpha[..., None]) * background,
        "alpha": alpha,
        "normals": weights @ normals[order],
        "accumulated": (weights * hits).sum(-1),
        "median": (hits * ((ahead > 0.5) & (behind <= 0.5) & (weights > 0))).sum(-1),
        "distortion": alpha * (weights * spread.square()).sum(-1),
    }
