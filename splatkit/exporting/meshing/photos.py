"""A view's colours for a mesh: its photo, corrected by the model, or the model's own picture."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from splatkit.core.errors import InputError, log
from splatkit.core.photo import Photo
from splatkit.exporting.meshing.pictures import Picture, draw_picture, sampled
from splatkit.exporting.region import with_longer_side
from splatkit.methods.drawing import Renderer
from splatkit.scenes import View

LAST_RESORT = 1e-3  # The weight of what should count only where there is nothing better.
_GUIDE_SIDE = 400  # Of the model's picture that a photo is compared with.
_STRANGE = 0.15  # A colour this far from the model's is of something that came and went.
_IN_FRONT = 0.95  # Of a point's depth. What the model shows nearer than this hides the point.


def reduction(view: View) -> float:
    """How many times as wide its photo is as its camera."""
    return view.source.pinhole.width / view.camera.width


def enlarged(view: View, factor: float) -> View:
    """To its photo's own size at most."""
    longer = min(reduction(view), factor) * max(view.camera.width, view.camera.height)
    return replace(view, camera=with_longer_side(view.camera, longer))


def with_photo(drawn: Picture, view: View) -> Picture:
    """The model's picture with the sharper colours and outline of the view's photo, at its size."""
    from scipy import ndimage

    if (photo := _read(view)) is None:
        return drawn
    planes, guide = _guided(photo, drawn)
    size = planes.shape[:2]
    guide = _resized(np.dstack([guide[..., :6], drawn.alpha]), size)
    rgb = planes[..., :3] / planes[..., 3:].clip(0.01) * guide[..., :3] + guide[..., 3:6]
    # The photo's outline may lie a little beyond the model's.
    depth = np.where(drawn.depth > 0, drawn.depth, ndimage.maximum_filter(drawn.depth, 3))
    finer = torch.nn.functional.interpolate(
        torch.from_numpy(depth)[None, None], size, mode="nearest-exact"
    )
    alpha = guide[..., 6] if photo.alpha is None else planes[..., 3]
    return Picture(view.camera, rgb, finer[0, 0].numpy(), alpha.copy())


@dataclass(frozen=True, eq=False)
class Source:
    """A view's colours, and what the model knows about them, in pictures of several sizes.

    Attributes:
        rgba: the photo or the model's picture, with its colours multiplied by alpha.
        nearness: the inverse depth of the nearest thing around each pixel.
        guide: for a photo, a gain and an offset for each colour, and how far to trust them.
    """

    rgba: np.ndarray
    nearness: np.ndarray
    guide: np.ndarray | None = None

    @classmethod
    def of(cls, model: Renderer, view: View, use_photo: bool) -> Source:
        from scipy import ndimage

        camera, photo = view.camera, _read(view) if use_photo else None
        if photo and max(camera.width, camera.height) > _GUIDE_SIDE:
            camera = with_longer_side(camera, _GUIDE_SIDE)
        drawn = draw_picture(model, camera, "median")
        nearness = ndimage.maximum_filter(1 / np.where(drawn.depth > 0, drawn.depth, np.inf), 3)
        if photo is None:
            return cls(np.dstack([drawn.rgb * drawn.alpha[..., None], drawn.alpha]), nearness)
        planes, guide = _guided(photo, drawn)
        return cls(planes, nearness, guide)

    def colors(self, pixels: Tensor, z: Tensor, weights: Tensor) -> Tensor:
        """[N, 4]: the colours of the points that are seen there, times their weights, and those."""
        places = pixels / torch.tensor(self.rgba.shape[1::-1])
        found = sampled(self.rgba, places)
        is_hidden = sampled(self.nearness[..., None], places)[0] * z * _IN_FRONT > 1
        weights = weights * torch.where(is_hidden, LAST_RESORT, 1.0)
        if self.guide is not None:
            guide = sampled(self.guide, places)
            found[:3] = found[:3] * guide[:3] + found[3] * guide[3:6]
            weights = weights * guide[6]
        return (found * weights).T


def _read(view: View) -> Photo | None:
    try:
        return view.read()
    except InputError as error:
        log.warning(f"The model stands in for a photo. {error}")
        return None


def _guided(photo: Photo, drawn: Picture) -> tuple[np.ndarray, np.ndarray]:
    """A `Source`'s `rgba` and `guide`."""
    from scipy import ndimage

    whole = torch.full(photo.rgb.shape[:2], 255, dtype=torch.uint8)
    planes = np.dstack([whole if p is None else p for p in (photo.rgb, photo.alpha, photo.mask)])
    planes = planes / np.float32(255)
    small = _resized(planes, drawn.depth.shape)
    is_kept = ndimage.minimum_filter(small[..., 4] > 0.99, 3)
    counts = is_kept & (small[..., 3] > 0.99) & (drawn.depth > 0)
    gains, usual = _compare(small[..., :3], drawn.rgb, counts)
    # Where the photo is masked or shows a passer-by, the model shows what is behind.
    own = (usual * is_kept)[..., None]
    return planes[..., :4], np.dstack([own * gains, (1 - own) * drawn.rgb, own.clip(0.02)])


def _compare(
    photo: np.ndarray, guide: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Smooth gains [H, W, 3] that take exposure, white balance and vignette out of a photo, and
    for each pixel, from 0 to 1, whether it then shows what the model does."""
    from scipy import ndimage

    if not counts.any():
        return np.ones_like(photo), np.ones(counts.shape, np.float32)
    overall = np.median((guide[counts] + 0.01) / (photo[counts] + 0.01), 0)
    errors = ndimage.uniform_filter((photo * overall - guide) * counts[..., None], (5, 5, 0))
    errors = ndimage.maximum_filter(np.abs(errors).max(-1), 5)
    usual = 1 / (1 + (errors / _STRANGE) ** 8)
    pair = _resized(np.dstack([guide, photo]) * (usual * counts)[..., None], (32, 32))
    pair = ndimage.gaussian_filter(pair, (2, 2, 0))
    gains = (pair[..., :3] + 0.01 * overall) / (pair[..., 3:] + 0.01)
    return _resized(gains, counts.shape), usual


def _resized(picture: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    planes = torch.from_numpy(picture).float().permute(2, 0, 1)[None]
    shrinks = shape[0] < picture.shape[0]
    found = torch.nn.functional.interpolate(planes, shape, mode="bilinear", antialias=shrinks)
    return found[0].permute(1, 2, 0).numpy()
