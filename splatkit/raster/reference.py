"""The rasterizer and the loss in plain torch, in any precision: the twin that kernels are checked
against. It holds every (pixel, Gaussian) pair at once, so it suits small scenes only.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from splatkit.core import optics
from splatkit.core.camera import Camera, Lens
from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.harmonics import sh_basis
from splatkit.core.photo import Photo
from splatkit.raster.pictures import Planes, draw_pictures
from splatkit.raster.structs import LossWeights
from splatkit.raster.views import Views

MAX_ALPHA = 0.999
MIN_ALPHA = 1 / 255
MIN_TRANSMITTANCE = 1e-4
DILATION = 0.3
JACOBIAN_MARGIN = 0.15
MOST_STRETCH = 2
LEAST_SHUTTER_PACE = 0.1
SHUTTER_STEPS = 3
WINDOW = 0.3


def project(
    model: Gaussians, camera: Camera, cap_zoom: float | None = None
) -> tuple[Tensor, Tensor]:
    """Splat rows [N, 7] (without the radius) and colours [N, 3]. Only range culls."""
    pose, motion = (each.to(model.means) for each in optics.halfway(camera))
    points = model.means @ pose[:3, :3].T + pose[:3, 3]
    axes = pose[:3, :3] @ quaternion_to_matrix(model.quaternions) * model.scales[:, None]
    gain = None if cap_zoom else optics.pinhole_gain(camera)
    lens = partial(_through_lens, camera, gain, axes @ axes.mT)
    centres, jacobians, moved = _through_shutter(points, camera, motion, lens)
    is_distance = camera.lens == "equirectangular" or cap_zoom
    depths = moved.norm(dim=1) if is_distance else moved[:, 2]
    ranges = points.norm(dim=1) if is_distance or optics.sees_around(camera) else points[:, 2]
    sharp = jacobians @ axes @ (jacobians @ axes).mT
    covariances = sharp + DILATION * (cap_zoom or 1) ** 2 * torch.eye(2).to(sharp)
    conics = torch.linalg.inv(covariances)
    opacities = model.opacities * ((ranges >= camera.near) & (ranges <= camera.far))
    if not (is_distance or optics.sees_around(camera)):
        opacities = opacities * (depths >= camera.near)
    if model.antialiased:
        opacities = opacities * (torch.linalg.det(sharp) / torch.linalg.det(covariances)).sqrt()
    shape = [conics[:, 0, 0], conics[:, 0, 1], conics[:, 1, 1], opacities, depths]

    directions = torch.nn.functional.normalize(model.means - torch.linalg.inv(pose)[:3, 3], dim=-1)
    coefficients = torch.cat([model.sh0[:, None], model.sh_rest], 1)
    colors = (sh_basis(directions, model.sh_degree)[..., None] * coefficients).sum(1) + 0.5
    return torch.cat([centres, torch.stack(shape, 1)], 1), colors.clamp_min(0)


def blend_weights(rows: Tensor, width: int, height: int, shifts: Tensor | None = None) -> Tensor:
    """Each splat's share of each pixel, [H, W, N].

    `shifts` [H, W, N, 2] moves splats for one pixel alone, so its gradient is that pixel's.
    """
    shapes = rows[:, :6]
    if shifts is not None:
        shapes = shapes + torch.nn.functional.pad(shifts, (0, 4))
    return weights_of(shapes, rows[:, 6], width, height)


def weights_of(shapes: Tensor, depths: Tensor, width: int, height: int) -> Tensor:
    """`blend_weights`, from the first six entries of each row: [N, 6], or [H, W, N, 6]."""
    ys, xs = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    pixels = torch.stack([xs, ys], -1).to(shapes)[:, :, None] + 0.5
    dx, dy = (pixels - shapes[..., :2]).unbind(-1)
    xx, xy, yy, opacities = shapes[..., 2:].unbind(-1)
    distances = xx * dx * dx + 2 * xy * dx * dy + yy * dy * dy
    alphas = (opacities * torch.exp(-distances / 2)).clamp_max(MAX_ALPHA)
    order = torch.argsort(depths, stable=True)
    alphas = (alphas * (alphas >= MIN_ALPHA))[..., order]
    behind = torch.cumprod(1 - alphas, -1)
    weights = alphas * behind / (1 - alphas) * (behind > MIN_TRANSMITTANCE)
    return weights[..., torch.argsort(order)]


def render(model: Gaussians, camera: Camera, background: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Colour [H, W, 3], alpha [H, W] and accumulated depth [H, W]."""

    def picture(camera: Camera, cap_zoom: float | None) -> tuple[Tensor, Tensor]:
        rows, colors = project(model, camera, cap_zoom)
        order = rows[:, 6]
        if camera.lens == "equirectangular":
            fx, _, cx, _ = camera.intrinsics
            turns = torch.where(rows[:, :1] < cx, 1, -1).to(rows) * (math.tau * fx)
            rows = torch.cat([rows, rows + torch.nn.functional.pad(turns, (0, 6))])
            colors, order = colors.repeat(2, 1), order.repeat(2)
        elif optics.sees_around(camera):
            position = torch.linalg.inv(optics.halfway(camera)[0])[:3, 3]
            order = (model.means - position.to(rows)).norm(dim=1)
        weights = weights_of(rows[:, :6], order, camera.width, camera.height)
        alpha = weights.sum(-1)
        rgb = weights @ colors + (1 - alpha[..., None]) * background
        return torch.dstack([rgb, weights @ rows[:, 6]]), alpha

    def draw(views: Views) -> Planes:
        pictures = [picture(each, views.cap_zoom) for each in views.cameras]
        return Planes(*(torch.stack(planes) for planes in zip(*pictures, strict=True)))

    image, alpha, _ = draw_pictures([camera], draw, background, model.device)
    assert alpha is not None
    return image[0, ..., :3], alpha[0], image[0, ..., 3]


def photometric_loss(rgb: Tensor, photo: Photo, ssim_weight: float, background: Tensor) -> Tensor:
    return weighted_loss(rgb, photo, LossWeights(1 - ssim_weight, ssim_weight), background)


def weighted_loss(rgb: Tensor, photo: Photo, weights: LossWeights, background: Tensor) -> Tensor:
    mask = 1 if photo.mask is None else photo.mask[..., None].to(rgb) / 255
    x, y = rgb * mask, photo.over(background).to(rgb) * mask
    taps = torch.exp(-((torch.arange(11).to(rgb) - 5) ** 2) / (2 * 1.5**2))
    window = torch.outer(taps, taps)[None, None] / taps.sum() ** 2

    def mean(image: Tensor) -> Tensor:
        return torch.nn.functional.conv2d(image.permute(2, 0, 1)[:, None], window, padding=5)

    mx, my = mean(x), mean(y)
    variances, covariance = mean(x * x) - mx**2 + mean(y * y) - my**2, mean(x * y) - mx * my
    ssim = (2 * mx * my + 0.01**2) / (mx**2 + my**2 + 0.01**2)
    ssim = ssim * (2 * covariance + 0.03**2) / (variances + 0.03**2)
    pointwise = weights.l1 * (x - y).abs() + weights.squared * (x - y).square()
    return pointwise.mean() + weights.ssim * (1 - ssim.mean())


def _through_shutter(
    points: Tensor, camera: Camera, motion: Tensor, lens: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor, Tensor]:
    """As `_through_lens`, and then the points in the camera's axes as they are read out."""
    if camera.end_pose is None:
        return *lens(points), points
    turn, shift = motion.split(3)
    readout, offset = points.new_tensor(optics.readout(camera)).split(2)
    times = waits = torch.zeros_like(points[:, :1])
    for _ in range(SHUTTER_STEPS):
        times = (times + waits).clamp(-0.5, 0.5)
        moved = optics.turned(times * turn, points - times * shift)
        pixels, jacobians = lens(moved)
        velocities = torch.linalg.cross(turn[None], moved) - optics.turned(times * turn, shift)
        speeds = (jacobians @ velocities[..., None])[..., 0]
        paces = (1 - speeds @ readout[:, None]).clamp_min(LEAST_SHUTTER_PACE)
        waits = (pixels @ readout[:, None] + offset - times) / paces
    jacobians = jacobians + speeds[..., None] * (readout @ jacobians / paces)[:, None]
    return pixels + speeds * waits, optics.turned(-times[..., None] * turn, jacobians), moved


def _through_lens(
    camera: Camera, gain: float | None, covariances: Tensor, points: Tensor
) -> tuple[Tensor, Tensor]:
    """Pixel positions [N, 2] and Jacobians [N, 2, 3]; the latter come from autograd.

    With the `gain` of `optics.pinhole_gain`, the lens warps a pinhole's splats.
    """
    K = camera.K.to(points)
    focal, principal = K.diagonal()[:2], K[:2, 2]
    lens = "pinhole" if gain else camera.lens
    corner = -principal / (focal * (gain or 1))
    size = K.new_tensor([camera.width, camera.height]) / (focal * (gain or 1))
    at = points
    if lens == "pinhole":
        low, high = corner - JACOBIAN_MARGIN * size, corner + (1 + JACOBIAN_MARGIN) * size
        slopes = torch.clamp(points[:, :2] / points[:, 2:], low, high)
        at = torch.cat([slopes * points[:, 2:], points[:, 2:]], 1)
    places, jacobians = _ideal(lens, points), _jacobians(partial(_ideal, lens), at)
    if lens == "equirectangular":
        stretches = points.norm(dim=1) / points[:, ::2].norm(dim=1)
        gains = [(MOST_STRETCH / stretches).clamp_max(1), torch.ones_like(stretches)]
        jacobians = jacobians * torch.stack(gains, 1)[..., None]

    anchors = places
    if gain:
        window, middle = torch.diag((WINDOW * size) ** 2), corner + size / 2
        pulls = torch.linalg.solve(jacobians @ covariances @ jacobians.mT + window, places - middle)
        anchors = torch.clamp(middle + pulls @ window, corner, corner + size)
    if gain and camera.lens == "fisheye":

        def to_angles(place: Tensor) -> Tensor:
            return _ideal("fisheye", torch.nn.functional.pad(place, (0, 1), value=1))

        places, jacobians = _bent(to_angles, anchors, places, jacobians)
        anchors = to_angles(anchors)
    if camera.distortion is not None:
        terms, field = optics.distortion_terms(camera).to(points), optics.field_of(camera).radius

        def distorted(place: Tensor) -> Tensor:
            return torch.stack(optics.distorted(place[:, 0], place[:, 1], terms), 1)

        anchors = anchors * field / anchors.square().sum(1, True).clamp_min(field**2).sqrt()
        places, jacobians = _bent(distorted, anchors, places, jacobians)
    return places * focal + principal, jacobians * focal[:, None]


def _ideal(lens: Lens, points: Tensor) -> Tensor:
    """Where they land at a focal length of 1, without distortion."""
    xy, z = points[:, :2], points[:, 2:]
    if lens == "fisheye":
        radius = (xy.square().sum(1, keepdim=True) + 1e-14).sqrt()
        return xy * torch.atan2(radius, z) / radius
    if lens == "equirectangular":
        return torch.atan2(xy, torch.cat([z, torch.hypot(xy[:, :1], z)], 1))
    return xy / z if lens == "pinhole" else xy


def _bent(
    warp: Callable[[Tensor], Tensor], anchors: Tensor, places: Tensor, jacobians: Tensor
) -> tuple[Tensor, Tensor]:
    """Through `warp`, taken to be linear around each anchor."""
    slopes = _jacobians(warp, anchors)
    return warp(anchors) + (slopes @ (places - anchors)[..., None])[..., 0], slopes @ jacobians


def _jacobians(function: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    # Each row's result depends on that row alone, so summing over rows loses nothing.
    return torch.func.jacrev(lambda rows: function(rows).sum(0))(at).transpose(0, 1)
