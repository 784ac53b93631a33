"""The Gaussians that training starts from, with a distant dome of them for the sky."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import morton_order
from splatkit.core.harmonics import rest_count, rgb_to_sh0
from splatkit.methods.context import Setup
from splatkit.scenes import Scene

_NEIGHBOURS = 3
_SKY_OPACITY = 0.9


def initial_model(setup: Setup, limit: int) -> Gaussians:
    """The setup's part of at most `limit` Gaussians, in local coordinates and spatial order."""
    if setup.initial is None:
        model = _from_points(setup, limit)
    else:
        own_limit = len(range(setup.part, limit, setup.parts))
        model = _from_model(setup, setup.initial.to("cpu"), own_limit)
    return model[morton_order(model.means)].to(setup.device)


def _from_points(setup: Setup, limit: int) -> Gaussians:
    scene, settings = setup.scene, setup.settings
    generator = torch.Generator().manual_seed(setup.random_seed("seeding"))
    kept = torch.randperm(len(scene.points), generator=generator)[:limit]
    points, colors = scene.points[kept], scene.colors[kept]
    sizes = _spacing(points, scene.extent) * settings.initial_scale
    opacities = torch.full_like(sizes, settings.initial_opacity)
    if settings.sky:
        far_points, far_colors, spacing = dome(scene)
        far = torch.ones(min(len(far_points), limit // 2))
        near = slice(limit - len(far))
        points, colors = (
            torch.cat([points[near], far_points[: len(far)]]),
            torch.cat([colors[near], far_colors[: len(far)]]),
        )
        sizes, opacities = (
            torch.cat([sizes[near], far * spacing]),
            torch.cat([opacities[near], far * _SKY_OPACITY]),
        )
    own = slice(setup.part, None, setup.parts)
    quaternions = torch.randn(len(points), 4, generator=generator)[own]
    points, colors, sizes, opacities = points[own], colors[own], sizes[own], opacities[own]
    return Gaussians(
        means=points,
        log_scales=sizes.log()[:, None].repeat(1, 3),
        quaternions=torch.nn.functional.normalize(quaternions),
        opacity_logits=opacities.logit(),
        sh0=rgb_to_sh0(colors),
        sh_rest=torch.zeros(len(points), rest_count(settings.sh_degree), 3),
    )


def _from_model(setup: Setup, model: Gaussians, limit: int) -> Gaussians:
    model = model.at_time(0).map_columns(Tensor.detach).with_sh_degree(setup.settings.sh_degree)
    shift = np.subtract(model.offset, setup.scene.offset)
    model.means = (model.means.double() + torch.from_numpy(shift)).float()
    model.extras = {}
    model = model[model.finite_rows()]
    if len(model) > limit:
        log.warning(f"Starting from the {limit:,} most opaque of {len(model):,} Gaussians.")
        model = model[model.opacity_logits.argsort(descending=True, stable=True)[:limit]]
    return model


def _spacing(points: Tensor, extent: float) -> Tensor:
    """The root mean square distance from each point to its nearest neighbours."""
    from scipy.spatial import KDTree

    neighbours = min(_NEIGHBOURS, len(points) - 1)
    if neighbours < 1:
        return torch.full((len(points),), 0.1 * extent)
    tree = KDTree(points.numpy(), balanced_tree=False)
    distances, _ = tree.query(points.numpy(), neighbours + 1, workers=-1)
    spacing = np.sqrt(np.square(np.asarray(distances)[:, 1:]).mean(1))
    return torch.from_numpy(spacing).float().clamp_min(1e-5 * extent)


_POINTS = 4000
_RADII_AWAY = 20
_PHOTOS = 32
_THUMBNAIL_SIDE = 64


def dome(scene: Scene) -> tuple[Tensor, Tensor, float]:
    """Points [M, 3] in the directions that the cameras look, their colours, and their spacing."""
    # A Fibonacci lattice covers the sphere evenly.
    index = torch.arange(_POINTS) + 0.5
    z, angle = 1 - 2 * index / _POINTS, index * math.pi * (3 - math.sqrt(5))
    ring = (1 - z * z).sqrt()
    radius = _radius(scene)
    points = _centre(scene) + radius * torch.stack([ring * angle.cos(), ring * angle.sin(), z], 1)

    seen = torch.zeros(_POINTS, dtype=torch.bool)
    samples = [torch.full((_POINTS, 3), math.nan)]
    for number, view in enumerate(scene.views):
        camera = view.camera
        pose = camera.world_to_camera.float()
        projected = (points @ pose[:3, :3].T + pose[:3, 3]) @ camera.K.float().T
        places = projected[:, :2] / projected[:, 2:] / torch.tensor([camera.width, camera.height])
        inside = (projected[:, 2] > 0) & ((places - 0.5).abs() < 0.55).all(1)
        if number % math.ceil(len(scene.views) / _PHOTOS) == 0:
            try:
                photo = view.source.read((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
            except InputError:
                continue  # Training names it when it gets there.
            x, y = (
                (places.nan_to_num() * _THUMBNAIL_SIDE)
                .clamp(0, _THUMBNAIL_SIDE - 1)
                .long()
                .unbind(1)
            )
            samples.append(torch.where(inside[:, None], photo.rgb[y, x] / 255, math.nan))
        seen |= inside
    # In most photos that look a given way, whatever stands in front is somewhere else.
    colors = torch.stack(samples).nanmedian(0).values.nan_to_num(0.5)
    return points[seen], colors[seen], radius * math.sqrt(4 * math.pi / _POINTS)


def is_sky(means: Tensor, scene: Scene) -> Tensor:
    return (means - _centre(scene).to(means)).norm(dim=1) > _radius(scene) / 2


def _radius(scene: Scene) -> float:
    """Far enough beyond the cameras and nearly all points to show no parallax."""
    distances = (scene.points - _centre(scene)).norm(dim=1)
    return _RADII_AWAY * max(
        scene.extent, distances.kthvalue(math.ceil(0.9 * len(distances))).values.item()
    )


def _centre(scene: Scene) -> Tensor:
    return torch.stack([view.camera.position for view in scene.views]).mean(0).float()
