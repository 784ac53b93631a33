"""What a radiance field shows from its own viewpoints, as Gaussians."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from splatkit.core.camera import Camera
from splatkit.core.framing import Framing, frame_model
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.harmonics import rgb_to_sh0
from splatkit.fields.radiance import RadianceField
from splatkit.fields.render import render_field

_OPACITY_LOGIT = 1.0
_FRAMING_PIXELS = 10_000


@torch.no_grad()
def surface_splats(field: RadianceField, pixels: int) -> Gaussians:
    """About one for each patch of surface that so many pixels in all can tell apart, on the CPU."""
    space, found = field.space, [torch.zeros(0, 7)]
    for camera in field.viewpoints:
        scale = min(1, pixels / len(field.viewpoints) / (camera.width * camera.height)) ** 0.5
        camera = camera.resized(*(max(1, round(s * scale)) for s in (camera.width, camera.height)))
        frame = render_field(field, camera, background=(0, 0, 0), depth="median")
        hits = frame.depth.flatten().nonzero()[:, 0]
        rays, gains = space.rays(camera, hits)
        depths, colors = (
            frame.depth.flatten()[hits],
            (frame.rgb / frame.alpha[..., None]).flatten(0, 1),
        )
        points = space.radius * (rays[:, :3] + (depths / gains)[:, None] * rays[:, 3:6])
        found.append(
            torch.column_stack([points, colors[hits], depths / camera.K[0, 0].item()]).cpu()
        )
    points, colors, footprints = torch.cat(found).split(3, 1)

    # Views overlap, so only one point is kept in each cell of about a pixel's size.
    octaves = footprints.log2().round()
    cells, cell_of = torch.cat([(points / 2**octaves).floor(), octaves], 1).unique(
        dim=0, return_inverse=True
    )
    numbers = torch.arange(len(points))
    kept = numbers.new_zeros(len(cells)).scatter_reduce_(0, cell_of, numbers, "amax")
    return Gaussians(
        means=points[kept],
        log_scales=(0.5 * 2 ** octaves[kept]).log().repeat(1, 3),
        quaternions=torch.eye(1, 4).repeat(len(kept), 1),
        opacity_logits=torch.full((len(kept),), _OPACITY_LOGIT),
        sh0=rgb_to_sh0(colors[kept]),
        sh_rest=torch.zeros(len(kept), 0, 3),
        offset=space.centre,
    )


def frame_field(
    field: RadianceField, cameras: Sequence[Camera], up: Vector | None = None
) -> Framing:
    return frame_model(surface_splats(field, _FRAMING_PIXELS), cameras or field.viewpoints, up=up)
