"""The plain-torch twin of the kernels for passers-by, and their distance from it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from splatkit.core.camera import Camera
from splatkit.core.photo import Photo
from splatkit.raster.checks import relative_error
from splatkit.raster.corrections import Rows
from splatkit.raster.passers import PATCH_BYTES, Patches, grid_shape, patch_grid, projection

_WALL_DEPTH = 4.0


def patch_sums(
    image: Tensor, alpha: Tensor, target: Tensor, mask: Tensor, camera: Camera
) -> Tensor:
    """[PATCH_SUMS, down, across]. `image` has the blended depth as its fourth channel."""
    x, y = image[..., :3], target
    products = [each.mean(2, keepdim=True) for each in (x * x, y * y, x * y)]
    planes = [torch.ones_like(products[0]), x, y, *products, image[..., 3:], alpha[..., None]]
    across, down = grid_shape(camera)
    columns, rows = _membership(camera.width, across), _membership(camera.height, down)
    return torch.einsum(
        "hwc,hw,hy,wx->cyx", torch.cat(planes, 2).double(), mask.double(), rows, columns
    )


def judge(
    sums: Tensor,
    before: Tensor,
    camera: Camera,
    witnesses: Sequence[tuple[Camera, Tensor]],
    is_in_crowd: bool,
) -> tuple[Tensor, float]:
    """A view's new patches, and its crowding. cuda/math/passers.h names the numbers.

    Patches are [5, down, across]: the depth, three bytes of colour, and the verdict.
    """
    means, around = sums / sums[0], _around(sums) / _around(sums[0])
    render, photo = means[1:4], means[4:7]
    errors, is_known = (render - photo).abs().mean(0), sums[11] > 0.1 * sums[0]
    depth = torch.where(is_known, sums[10] / sums[11], 0)
    typical = max(
        0.003, (min(255, int(2048 * errors[is_known].median().nan_to_num())) + 0.5) / 2048
    )

    def covariance(product: int, a: int, b: int) -> Tensor:
        return around[product] - (around[a : a + 3] * around[b : b + 3]).mean(0)

    spreads = (covariance(7, 1, 1).clamp_min(0) * covariance(8, 4, 4).clamp_min(0)).sqrt()
    unlike = 1 - (covariance(9, 1, 4) + 2e-4) / (spreads + 2e-4)
    excess = _around(torch.where(is_known, errors, 0)) / typical
    score = unlike * excess
    each = [_votes(255 * render, 255 * photo, depth, camera, *witness) for witness in witnesses]
    votes, firm_votes = torch.stack(each).sum(0)
    suspect = is_known & (excess > 1) & (score > 1) & (votes >= 0)
    sure = suspect & (votes >= 3) & (unlike > 0.6)

    blatant = _around(sure & (score > 4) & (firm_votes >= 3)) > 0.5
    if is_in_crowd:
        stays = (before[4] == 2) & (_around(suspect) > 0.5)
        inside = stays | (_around(sure & (score > 4)) > 0.5)
    else:
        inside = blatant & ~_is_out_of_sight(depth, camera, [other for other, _ in witnesses])
    needed = torch.where(_around(suspect) > 0.3, 0, 0.4)
    for _ in range(6 if is_in_crowd else 3):
        inside = inside | (_around(inside) > needed)
    verdicts = (_around(inside) > 0).double() + inside
    colors = (255 * photo.nan_to_num().clamp(0, 1)).round()
    return torch.cat([depth[None], colors, verdicts[None]]), blatant.double().mean().item()


def _middles(depth: Tensor) -> tuple[Tensor, ...]:
    """Of the patches, down and across, from 0 to 1."""
    sides = ((torch.arange(n) + 0.5).double() / n for n in depth.shape)
    return torch.meshgrid(*sides, indexing="ij")


def _seen_from(camera: Camera, own: Camera, depth: Tensor) -> tuple[Tensor, ...]:
    """The patches' points as `projection` has them, and whether they are in view."""
    ys, xs = _middles(depth)
    points = torch.stack([xs * depth, ys * depth, depth, torch.ones_like(depth)], 2)
    between = torch.tensor(projection(camera)) @ torch.tensor(projection(own)).inverse()
    x, y, z, _ = (points @ between.T).unbind(2)
    return x, y, z, (x >= 0) & (x < z) & (y >= 0) & (y < z)


def _is_out_of_sight(depth: Tensor, own: Camera, others: Sequence[Camera]) -> Tensor:
    behind, in_front = (
        torch.stack([_seen_from(other, own, share * depth)[3] for other in others]).sum(0)
        for share in (1, 0.3)
    )
    return ((torch.stack(_middles(depth)) - 0.5).abs().amax(0) >= 0.3) & (behind > 2 * in_front)


def _votes(
    render: Tensor, photo: Tensor, depth: Tensor, own: Camera, camera: Camera, patches: Tensor
) -> Tensor:
    """One witness's part of each field of `Votes`."""
    x, y, z, sees = _seen_from(camera, own, depth)
    row, column = (
        torch.where(sees, n * at / z, 0).long()
        for n, at in zip(patches.shape[1:], (y, x), strict=True)
    )
    there = patches[:, row, column]
    from_render, from_photo = ((there[1:4] - each).abs().sum(0) for each in (render, photo))
    sides = [2 * (times * from_render < from_photo) - 1 for times in (1, 2)]
    return torch.stack(sides) * (sees & (there[0] > 0.85 * z))


def _membership(pixels: int, patches: int) -> Tensor:
    """[pixels, patches]: 1 where the one lies in the other."""
    edges = torch.arange(1, patches + 1) * pixels // patches
    return functional.one_hot(
        torch.bucketize(torch.arange(pixels), edges, right=True), patches
    ).double()


def _around(planes: Tensor) -> Tensor:
    """The mean over each patch and those next to it."""
    stack = planes.double().reshape(-1, *planes.shape[-2:])
    return functional.avg_pool2d(stack, 3, 1, 1, count_include_pad=False).view(planes.shape)


def wall_view(index: int, width: int, height: int) -> tuple[Camera, Tensor]:
    """One of a row of cameras before a patterned wall, and its render with depth, [H, W, 4]."""
    pose = torch.eye(4, dtype=torch.float64)
    pose[:2, 3] = torch.tensor([0.173 * index, -0.057 * index])
    K = torch.tensor([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]])
    camera = Camera(pose, K, width, height)
    ys, xs = ((torch.arange(n) + 0.5 - n / 2) * _WALL_DEPTH / width for n in (height, width))
    phases = (xs - pose[0, 3])[:, None] * torch.tensor([5, 3, -4]) + 4 * (ys - pose[1, 3])[
        :, None, None
    ]
    return camera, functional.pad(0.4 + 0.25 * phases.sin().float(), (0, 1), value=_WALL_DEPTH)


def passers_errors(device: torch.device, width: int = 131, height: int = 83) -> dict[str, float]:
    """Over two epochs of six views. Some have a passer-by, a mask, and a hole in the render."""
    cameras, images = zip(*(wall_view(index, width, height) for index in range(6)), strict=True)
    others = [[other for other in range(6) if other != index] for index in range(6)]
    (across, down), random = grid_shape(cameras[0]), torch.Generator().manual_seed(0)
    grids = torch.stack([*map(patch_grid, cameras, others)]).to(device)
    patches = Patches(
        grids, grids.new_zeros(6, across * down, PATCH_BYTES), torch.zeros(6, device=device)
    )
    sums, rows, errors = patches.new_sums(1)[0], Rows(0, 0, height, height), dict[str, float]()

    def stored(index: int) -> Tensor:
        memory = patches.memory[index].cpu()
        return (
            torch.cat([memory.view(torch.float32)[:, :1], memory[:, 4:]], 1)
            .T.double()
            .view(5, down, across)
        )

    for index in 2 * [*range(6)]:
        image, (alpha, mask) = images[index], torch.ones(2, height, width)
        rgb = image[..., :3] + 0.02 * torch.randn(height, width, 3, generator=random)
        if index % 3:
            passer = rgb[height // 4 :, 10 * index : 10 * index + width // 5]
            passer.lerp_(
                torch.tensor([0.9, 0.1, 0.5]),
                torch.linspace(1, 0.2, len(passer))[:, None, None] ** 0.3,
            )
            alpha[: height // 3, : width // 3], mask[-9:] = 0, 0
        photo = Photo((255 * rgb).byte(), mask=(255 * mask).byte() if index % 3 else None)
        twin_sums = patch_sums(image, alpha, photo.rgb / 255, mask, cameras[index])
        witnesses = [(cameras[other], stored(other)) for other in others[index]]
        is_in_crowd = (patches.crowding[others[index]] > 0.003).sum().item() >= 3
        twin, crowding = judge(twin_sums, stored(index), cameras[index], witnesses, is_in_crowd)
        verdicts = _membership(height, down) @ twin[4] @ _membership(width, across).T
        twin_kept = image * (verdicts == 0)[..., None]

        given = (image.to(device), alpha.to(device)), photo.to(device), sums.new_zeros(3)
        targets = photo.rgb.to(device) / 255 if index > 2 else None
        patches.summing(patches.index(index), *given, targets, rows, sums)()
        patches.judging(patches.index(index), sums)()
        found, kept = stored(index), image.to(device, copy=True)
        patches.ignoring(patches.index(index), kept, None, rows)()
        # Few patches are blatant, so their number is compared, with one to spare for rounding.
        miscounted = across * down * abs(patches.crowding[index].item() - crowding)
        latest = {
            "sums": relative_error(sums, twin_sums.flatten(1).T),
            "depths": relative_error(found[0], twin[0]),
            "colours": relative_error(found[1:4], twin[1:4]),
            # As shares, since rounding may tip a patch that lies on a threshold.
            "verdicts": (found[4] != twin[4]).float().mean().item(),
            "gradient": (kept.cpu() != twin_kept).float().mean().item(),
            "crowding": max(miscounted - 1, 0) / (across * down * crowding + 1),
        }
        errors = {name: errors.get(name, 0) + error / 12 for name, error in latest.items()}
    return errors
