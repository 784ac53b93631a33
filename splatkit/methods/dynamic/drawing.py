"""Drawing a clip at its camera's time: masks, the kernels, and the full model's decoder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from splatkit.core import clip
from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.core.rays import camera_rays
from splatkit.raster.blend import Depth
from splatkit.raster.render import (
    Frame,
    background_color,
    blended_frame,
    check_features,
    render_view,
)
from splatkit.raster.spacetime import project_clip

# By a model's masks: their version, the count of intervals, the one drawn last, and its rows.
_last_rows = WeakTensorKeyDictionary()


def active_rows(model: Gaussians, time: float) -> Tensor | None:
    """The int32 rows that the masks leave at `time`, or None for all."""
    if (masks := model.extras.get(clip.MASK)) is None:
        return None
    version = 0 if masks.is_inference() else masks._version
    known_version, intervals, last, rows = _last_rows.get(masks, (None,) * 4)
    if known_version != version:
        clip.check(model)
        intervals, last = int(model.shared[clip.INTERVALS]), None
    if (interval := clip.interval_at(time, intervals)) != last:
        with torch.inference_mode(False):  # A later frame may need gradients.
            rows = clip.active_in(masks, interval).nonzero()[:, 0].int()
        _last_rows[masks] = version, intervals, interval, rows
    return rows


def draw_clip(model: Gaussians, camera: Camera, **options: Any) -> Frame:
    """As `render_view`. With masks, the frame has splats only for `active_rows`."""
    draw = render_clip if clip.is_clip(model) else render_view
    return draw(model, camera, **options)


def refuse_rays(*_: object) -> Tensor:
    raise InputError("trace", "was given a clip", "Pass one instant, from model.at_time")


@dataclass(frozen=True, eq=False)
class ClipFrame(Frame):
    """`decoded` [H, W, 3] is what a full model's network has added to `rgb`."""

    decoded: Tensor | None = None


def render_clip(
    model: Gaussians,
    camera: Camera,
    *,
    background: Tensor | Sequence[float] | None = None,
    depth: Depth = "expected",
    features: Tensor | None = None,
    sh_degree: int | None = None,
    absolute_gradients: bool = False,
) -> ClipFrame:
    if sh_degree not in (None, 0):
        raise InputError("sh_degree", f"is {sh_degree}", "Choose 0, a clip's degree")
    color, time = background_color(model, background), camera.time or 0.0
    check_features(model, features)
    rows = active_rows(model, time) if camera.is_plain else None

    def picked(column: Tensor) -> Tensor:
        return (column if rows is None else column.index_select(0, rows)).to(
            model.device, torch.float32
        )

    channels = []
    # Degree 0 asks for the base colours, as it does of other models.
    if is_decoded := clip.FEATURES in model.extras and sh_degree is None:
        by_view, by_time = picked(model.extras[clip.FEATURES]).chunk(2, 1)
        channels += [by_view, by_time * (time - picked(model.extras[clip.TIME]))[:, None]]
    channels += [] if features is None else [picked(features)]
    if camera.is_plain:
        splats = project_clip(model, camera, rows)
        if channels:
            splats.features = torch.cat([splats.features, *channels], 1)
        out = blended_frame(splats, color, depth, absolute_gradients)
    else:  # The clip's own kernel takes plain cameras alone.
        out = render_view(
            clip.posed(model, time),
            camera,
            background=color,
            depth=depth,
            features=torch.cat(channels, 1) if channels else None,
            sh_degree=0,
            absolute_gradients=absolute_gradients,
        )
    own, others = out.features.tensor_split([6 * is_decoded], 2)
    if not is_decoded:
        return ClipFrame(out.rgb, out.alpha, out.depth, others, out.splats)
    decoded = _decode(model, camera, own) * out.alpha[..., None]
    return ClipFrame(out.rgb + decoded, out.alpha, out.depth, others, out.splats, decoded)


def _decode(model: Gaussians, camera: Camera, features: Tensor) -> Tensor:
    """What the network adds to the base colours [H, W, 3], from the features and each ray."""
    weights = model.shared[clip.HIDDEN].float()
    by_feature, by_origin, by_direction, bias = weights.split([6, 3, 3, 1])
    to_world = torch.linalg.inv(camera.world_to_camera.cpu().double())
    origin = (to_world[:3, 3] - to_world.new_tensor(model.offset)).to(weights)
    directions = camera_rays(camera, weights.device)[1]
    unit = (directions * directions.square().sum(0).rsqrt()).permute(1, 2, 0)
    rays = unit @ (to_world[:3, :3].T.to(weights) @ by_direction)
    hidden = features @ by_feature + rays + (origin @ by_origin + bias)
    return hidden.relu() @ model.shared[clip.OUTPUT].float()
