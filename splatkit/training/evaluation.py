"""Scoring a model on photos. Renders are clamped and rounded to 8 bits."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.images import Rendering, psnr, to_bytes
from splatkit.core.photo import Photo
from splatkit.core.terminal import reporting
from splatkit.core.vignette import Vignette, through_lens
from splatkit.fields.radiance import RadianceField
from splatkit.methods.drawing import Renderer, renderer_for
from splatkit.raster.loss import photometric_loss
from splatkit.scenes import PhotoCache, Scene, View
from splatkit.scenes.scene import world_camera
from splatkit.training.lpips import Lpips

# Is handed each view with its photo and its render, both [H, W, 3] from 0 to 1.
Onlooker = Callable[[View, Tensor, Tensor], None]

_METRICS = ("psnr", "fitted_psnr", "ssim", "lpips", "lpips_normalized")
_CACHE_BYTES = 256 * 2**20


@torch.no_grad()
def evaluate(
    model: Gaussians | RadianceField | Renderer,
    scene: Scene,
    views: Sequence[View],
    *,
    background: Vector | None = None,
    perceptual: bool = True,
    vignettes: Sequence[Vignette] | None = None,
    onlooker: Onlooker | None = None,
) -> dict[str, Any]:
    """The mean of each metric, or None where it was not measured, and what it was measured on.

    A photo weighs by the share of its pixels that count, and `per_view` has each one's scores.
    Photos are drawn through `vignettes`, by default the model's own, and corrected in no other way.
    Whether the model has trained on them is the caller's affair: see `held_out.score_held_out`.
    """
    renderer = renderer_for(model)
    color = background or renderer.background
    vignettes = vignettes_of(model) if vignettes is None else vignettes
    lpips = Lpips(renderer.device) if views and perceptual else None
    scores: dict[str, dict[str, float]] = {}
    sizes: Counter[str] = Counter()
    with PhotoCache(views, _CACHE_BYTES, renderer.device) as cache:
        cache.prefetch(range(len(views)))
        for index, view in enumerate(reporting(views, "Scoring photo")):
            try:
                photo = cache.get(index)
            except InputError as error:
                log.warning(f"Scoring without {error.subject}: {error.cause}.")
                continue
            if photo.mask is None or photo.mask.any():
                drawn = renderer.draw(world_camera(scene, view), background)
                behind = drawn.rgb.new_tensor(color)
                image = as_photographed(drawn, view, vignettes, behind)
                scores[view.name] = score_image(image, photo, behind, lpips)
                if onlooker:
                    onlooker(view, photo.over(behind), image)
                sizes[f"{view.camera.width}x{view.camera.height}"] += 1
    each = list(scores.values())
    weights = [one.pop("weight") for one in each]
    measured = [name for name in _METRICS if each and all(name in one for one in each)]
    means = {name: statistics.fmean([one[name] for one in each], weights) for name in measured}
    skipped = "it was not asked for; `splatkit eval` measures it"
    reason = lpips.unavailable if lpips else skipped if views else "no photos were held out"
    return {
        **dict.fromkeys(_METRICS),
        **means,
        "lpips_reason": reason,
        "test_images": len(scores),
        "test_sizes": dict(sizes.most_common()),
        "background": [float(value) for value in color],
        "per_view": scores,
    }


def vignettes_of(model: object) -> Sequence[Vignette]:
    return getattr(model, "vignettes", ())


def as_photographed(
    drawn: Rendering, view: View, vignettes: Sequence[Vignette], background: Tensor
) -> Tensor:
    """[H, W, 3] from 0 to 1, in steps of 8 bits."""
    rgb = drawn.rgb
    if vignettes and not view.face:
        # What shows through a transparent photo has passed no lens.
        behind = (1 - drawn.alpha[..., None]) * background if view.source.has_alpha else 0
        rgb = through_lens(rgb - behind, vignettes, view.camera.K) + behind
    return to_bytes(rgb) / 255


def conditions(scores: dict[str, Any]) -> str:
    """What `evaluate`'s scores can be compared under, such as `800x533, on black`."""
    sizes, color = list(scores["test_sizes"]), tuple(scores["background"])
    names = {(0, 0, 0): "black", (1, 1, 1): "white"}
    others = f" and {len(sizes) - 1} other size{'s' * (len(sizes) > 2)}" * (len(sizes) > 1)
    return f"{sizes[0]}{others}, on {names.get(color, ' '.join(f'{part:g}' for part in color))}"


def score_image(
    image: Tensor, photo: Photo, background: Tensor, lpips: Lpips | None = None
) -> dict[str, float]:
    """Masked pixels count neither for the model nor against it."""
    weights = torch.ones_like(image[..., :1]) if photo.mask is None else photo.mask[..., None] / 255
    target, counted = photo.over(background), weights.mean().item()

    # Torch is several times as fast on whole planes as on three numbers at a time.
    drawn, wanted, shares = (
        each.permute(2, 0, 1).contiguous() for each in (image, target, weights)
    )

    def error(planes: Tensor) -> float:
        return (planes - wanted).square_().mul_(shares).mean().item() / counted

    dissimilarity = photometric_loss(image, photo, ssim_weight=1, background=background).item()
    scores = {
        "psnr": psnr(error(drawn)),
        "fitted_psnr": psnr(error(_color_fitted(drawn, wanted, shares))),
        "ssim": 1 - dissimilarity / counted,
        "weight": counted,
    }
    distances = lpips.scores(image * weights, target * weights) if lpips else {}
    return scores | {name: distance / counted for name, distance in distances.items()}


def _color_fitted(image: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """`image` [3, H, W] with the gain and offset in each channel that bring it nearest `target`."""
    shares = weights / weights.sum()

    def mean(values: Tensor) -> Tensor:
        return (values * shares).sum((1, 2), keepdim=True)

    centred, middle = image - mean(image), mean(target)
    gain = mean(centred * (target - middle)) / mean(centred.square()).clamp_min(1e-12)
    return centred.mul_(gain).add_(middle).clamp_(0, 1)


def side_by_side(photo: Tensor, render: Tensor) -> Tensor:
    """Bytes [H, 3 W, 3]: the two, and their difference made four times as bright."""
    return to_bytes(torch.cat([photo, render, 4 * (photo - render).abs()], 1))
