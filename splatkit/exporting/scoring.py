"""What an export has cost: as a whole, and where it cost most."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from splatkit.compress.contribution import shared_out
from splatkit.compress.parts import neighbourhoods
from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.images import psnr, to_bytes
from splatkit.core.photo import Photo
from splatkit.exporting.views import scene_of
from splatkit.methods.drawing import draw_model
from splatkit.raster.loss import photometric_loss
from splatkit.scenes import View
from splatkit.training.evaluation import conditions, evaluate

_LEAST_ALPHA = 0.05
_LEAST_PART_PIXELS = 100
# Parts are large, so errors are shared out in a picture of about this width.
_SHARING_WIDTH = 200
_PATCH_SIDE = 32


def score_on_photos(
    before: Gaussians, after: Gaussians, views: Sequence[View]
) -> dict[str, Any] | None:
    """None where no photo can be read. The worst is the photo whose PSNR fell most."""
    scene = scene_of(views)
    # A file that holds no vignette is compared with the model without its own.
    score = partial(evaluate, perceptual=False, vignettes=after.vignettes)
    old, new = (score(model, scene, views) for model in (before, after))
    pairs = [(old["per_view"][name]["psnr"], one["psnr"]) for name, one in new["per_view"].items()]
    if not pairs:
        return None
    worst_before, worst = max(pairs, key=lambda pair: pair[0] - pair[1])
    return {
        "psnr": new["psnr"],
        "psnr_before": old["psnr"],
        "psnr_worst": worst,
        "psnr_worst_before": worst_before,
        "ssim": new["ssim"],
        "ssim_before": old["ssim"],
        "scored_on": f"{new['test_images']} held-out photos ({conditions(new)})",
        "test_sizes": new["test_sizes"],
        "background": new["background"],
    }


class _Parts:
    """Sums of pictures' planes over each neighbourhood of a model."""

    def __init__(self, model: Gaussians) -> None:
        parts = neighbourhoods(model)
        self._lengths = [len(part) for part in parts]
        self._shapes = model.with_sh_degree(0)[torch.cat(list(parts))]
        self._by_row = model.means.new_zeros(len(self._shapes), 2)

    def add(self, camera: Camera, planes: Tensor) -> None:
        shapes = self._shapes
        shown = clip.posed(shapes, camera.time or 0.0) if clip.is_clip(shapes) else shapes
        self._by_row += shared_out(shown, camera, planes, max(1, camera.width // _SHARING_WIDTH))

    def sums(self) -> list[list[float]]:
        return [rows.sum(0).tolist() for rows in self._by_row.split(self._lengths)]


@torch.no_grad()
def score_on_renders(
    original: Gaussians, after: Gaussians, cameras: Sequence[Camera], by_parts: bool = True
) -> dict[str, Any]:
    """Errors are pooled over the pixels that show something, so no empty or easy view flatters.

    The worst is a part of the original: each pixel's error is shared out among its Gaussians.
    Without `by_parts` it is a patch of a picture, which takes no pass over the rows.
    """
    background = original.means.new_tensor(original.background)
    parts, sums = _Parts(original) if by_parts else None, list[list[float]]()
    error = dissimilarity = pixels = 0.0
    for camera in cameras:
        old, new = (
            draw_model(m, camera, background=original.background) for m in (original, after)
        )
        target, image = (to_bytes(frame.rgb) for frame in (old, new))
        errors = (image / 255 - target / 255).square().mean(2)
        photo = Photo(target.contiguous())
        loss = photometric_loss(image / 255, photo, ssim_weight=1, background=background)
        error += errors.sum().item()
        dissimilarity += loss.item() * errors.numel()
        pixels += (old.alpha.maximum(new.alpha) > _LEAST_ALPHA).sum().item()
        planes = torch.stack([errors, torch.ones_like(errors)], 2)
        if parts:
            parts.add(camera, planes)
        else:
            patches = avg_pool2d(planes.permute(2, 0, 1), _PATCH_SIDE, divisor_override=1)
            sums += patches.flatten(1).T.tolist()
    error, dissimilarity = error / max(1, pixels), dissimilarity / max(1, pixels)
    sums = parts.sums() if parts else sums
    worst = max([error, *(total / area for total, area in sums if area >= _LEAST_PART_PIXELS)])
    sizes = Counter(f"{camera.width}x{camera.height}" for camera in cameras)
    drawn = {"test_sizes": dict(sizes.most_common()), "background": list(original.background)}
    return {
        "psnr": psnr(min(error, 1)),
        "psnr_before": None,
        "psnr_worst": psnr(min(worst, 1)),
        "psnr_worst_before": None,
        "ssim": max(0.0, 1 - dissimilarity),
        "ssim_before": None,
        "scored_on": f"{len(cameras)} renders of the original ({conditions(drawn)})",
        **drawn,
    }
