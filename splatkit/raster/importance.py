"""What each splat does for a picture."""

from __future__ import annotations

import torch
from torch import Tensor

from splatkit.kernels.arguments import constant
from splatkit.raster.blend import blend, substitute
from splatkit.raster.project import Splats


def splat_importance(splats: Splats, generator: torch.Generator) -> Tensor:
    """[N, 2]: each splat's blending weights summed over the pixels, and the error of removing it.

    The gradient of a picture weighted by random signs has the sum of the pixels' squared gradients
    as its expected square. A fourth channel of zeros, weighted by 1, gives the blending weights.
    Ranks that share a frame must draw the same signs.
    """
    rows, opacity = splats.rows.detach().requires_grad_(), constant("SPLAT_OPACITY")
    colors = torch.nn.functional.pad(splats.features.detach()[:, :3].clamp_max(2), (0, 1))
    with torch.enable_grad():
        image = blend(Splats(rows, colors.requires_grad_(), splats.width, splats.height)).image
    weights = torch.randint(2, image.shape, generator=generator, device=image.device) * 2.0 - 1
    weights[..., 3] = 1
    if other := substitute.get():
        weights /= other.gain
    d_rows, d_colors = torch.autograd.grad(image, [rows, colors], weights)
    removal = (d_rows[:, opacity] * rows.detach()[:, opacity]).square()
    return torch.stack([d_colors[:, 3], removal], 1).nan_to_num(0, 0, 0)
