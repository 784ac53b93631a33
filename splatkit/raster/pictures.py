"""From blended views to a camera's picture, where a lens makes those differ.

No ellipse on a panorama is like a splat near its pole. So only its middle is drawn directly, and
each pole is a cap: a fisheye's view straight up or down, which is then resampled.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.rays import blind_pixels
from splatkit.kernels.arguments import Arguments
from splatkit.kernels.backend import backend_for
from splatkit.raster.views import Views

# The latitudes between which the middle fades into the caps.
_FADE = math.radians(40), math.radians(48)
# Resampling blurs, so caps have more pixels per radian.
_CAP_ZOOM = 1.5
_CAP_TURNS = torch.tensor(
    [
        [[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]],
        [[1, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]],
    ],
    dtype=torch.float64,
)


class Planes(NamedTuple):
    """Of B pictures: `image` [B, H, W, C], and the others [B, H, W] where they are wanted."""

    image: Tensor
    alpha: Tensor | None = None
    median: Tensor | None = None


def draw_pictures(
    cameras: Sequence[Camera],
    draw: Callable[[Views], Planes],
    background: Tensor,
    device: torch.device,
) -> Planes:
    """What equal cameras see. `background` is that of the image's first channels."""
    if cameras[0].lens == "equirectangular":
        return _panoramas(cameras, draw, device)
    views = Views(cameras)
    planes = draw(views)
    return planes if views.is_plain else within_rims(cameras, planes, background)


def within_rims(cameras: Sequence[Camera], planes: Planes, background: Tensor) -> Planes:
    """Pixels that no ray reaches show the background."""
    image = planes.image
    each = [blind_pixels(camera, image.device) for camera in cameras]
    if all(blind is None for blind in each):
        return planes
    none = image.new_zeros((), dtype=torch.bool).expand(image.shape[1:3])
    blind = torch.stack([none if own is None else own for own in each])
    behind = torch.nn.functional.pad(background.to(image), (0, image.shape[3] - len(background)))
    others = (None if plane is None else plane.masked_fill(blind, 0) for plane in planes[1:])
    return Planes(torch.where(blind[..., None], behind, image), *others)


class _Layout(NamedTuple):
    """How a panorama is cut up.

    Attributes:
        middle: the rows that are drawn directly.
        caps: each one's pole, 0 for the upper, its K, and the rows that it has a share in.
        shares: [H], the caps' share in each row.
        places: [H, W, 2], where pixels lie in the caps, one above the other, from -1 to 1.
    """

    middle: slice
    caps: list[tuple[int, Tensor, slice]]
    cap_size: tuple[int, int]
    shares: Tensor
    places: Tensor


def _panoramas(
    cameras: Sequence[Camera], draw: Callable[[Views], Planes], device: torch.device
) -> Planes:
    first = cameras[0]
    layout = _layout(first.width, first.height, first.intrinsics, device)
    rows, middle = layout.middle, None
    if rows.stop > rows.start:
        K = first.K.clone()
        K[1, 2] -= rows.start
        middle = draw(Views([c.replace(K=K, height=rows.stop - rows.start) for c in cameras]))
        if not layout.caps:
            return middle
    width, height = layout.cap_size
    fisheyes = [
        camera.replace(
            world_to_camera=_CAP_TURNS[pole] @ camera.world_to_camera.cpu().double(),
            K=K,
            width=width,
            height=height,
            lens="fisheye",
        )
        for camera in cameras
        for pole, K, _ in layout.caps
    ]
    caps = draw(Views(fisheyes, cap_zoom=_CAP_ZOOM))

    def joined(name: str) -> Any:
        if (ends := getattr(caps, name)) is None:
            return None
        ends = ends.reshape(len(cameras), len(layout.caps) * height, width, -1)
        size = len(cameras), rows.stop - rows.start, first.width, ends.shape[-1]
        band = ends.new_empty(size) if middle is None else getattr(middle, name).reshape(size)
        if name == "median" or ends.requires_grad or ends.dtype != torch.float32:
            whole = _joined_by_torch(layout, band, ends, is_median=name == "median")
        else:
            whole = _joined_by_kernel(layout, band, ends)
        return whole if name == "image" else whole.squeeze(-1)

    return Planes(*map(joined, Planes._fields))


def _joined_by_kernel(layout: _Layout, middle: Tensor, caps: Tensor) -> Tensor:
    pictures, middle_height, width, channels = middle.shape
    whole = caps.new_empty(pictures, len(layout.shares), width, channels)
    arguments = Arguments(
        "JoinPanoramaArguments",
        middle=middle,
        caps=caps,
        places=layout.places,
        shares=layout.shares,
        whole=whole,
        pictures=pictures,
        width=width,
        height=len(layout.shares),
        channels=channels,
        middle_top=layout.middle.start,
        middle_height=middle_height,
        caps_width=caps.shape[2],
        caps_height=caps.shape[1],
    )
    backend_for(caps.device).run("join_panorama", arguments)
    return whole


def _joined_by_torch(layout: _Layout, middle: Tensor, caps: Tensor, is_median: bool) -> Tensor:
    """That kernel's twin, with gradients. A median is some splat's depth, so it is never mixed."""
    shares = (layout.shares.round() if is_median else layout.shares).to(caps)[:, None, None]
    margins = 0, 0, 0, 0, layout.middle.start, len(shares) - layout.middle.stop
    whole = torch.nn.functional.pad(middle * (1 - shares[layout.middle]), margins)
    for _, _, rows in layout.caps:
        sampled = torch.nn.functional.grid_sample(
            caps.permute(0, 3, 1, 2),
            layout.places[rows].to(caps).expand(len(caps), -1, -1, -1),
            "nearest" if is_median else "bilinear",
            align_corners=False,
        )
        whole[:, rows].addcmul_(sampled.permute(0, 2, 3, 1), shares[rows])
    return whole


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)
def _layout(
    width: int, height: int, intrinsics: tuple[float, ...], device: torch.device
) -> _Layout:
    fx, fy, cx, cy = intrinsics
    longitudes = (torch.arange(width, dtype=torch.float64) + 0.5 - cx) / fx
    latitudes = (torch.arange(height, dtype=torch.float64) + 0.5 - cy) / fy
    shares = ((latitudes.abs() - _FADE[0]) / (_FADE[1] - _FADE[0])).clamp(0, 1).float()
    focal, caps = _CAP_ZOOM * max(fx, fy), []
    places = torch.zeros(height, width, 2)
    for pole, sign in enumerate((-1, 1)):
        rows = _span((shares > 0) & (sign * latitudes > 0))
        if rows.stop > rows.start:
            around = torch.stack([longitudes.sin(), -sign * longitudes.cos()], 1)
            pixels = focal * (math.pi / 2 - latitudes[rows].abs())[:, None, None] * around
            principal = 1 - pixels.amin((0, 1)).floor()
            places[rows] = pixels + principal
            K = torch.diag(torch.tensor([focal, focal, 1], dtype=torch.float64))
            K[:2, 2] = principal
            caps.append((pole, K, rows))
    cap_width, cap_height = (math.ceil(side) + 1 for side in places.amax((0, 1)).tolist())
    for _, _, rows in caps[1:]:
        places[rows, :, 1] += cap_height
    places = 2 * places / torch.tensor([cap_width, cap_height * max(1, len(caps))]) - 1
    size = cap_width, cap_height
    return _Layout(_span(shares < 1), caps, size, shares.to(device), places.to(device))


def _span(marks: Tensor) -> slice:
    marked = marks.nonzero()[:, 0].tolist()
    return slice(marked[0], marked[-1] + 1) if marked else slice(0, 0)
