"""What a camera sees of a model, and pictures as bytes and files."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from splatkit.core.files import atomic_path

_SMALLEST_ERROR = 1e-10  # so that a perfect picture scores 100 dB, which JSON can hold


@dataclass(frozen=True, eq=False)
class Rendering:
    """One view of any kind of model.

    Attributes:
        rgb: [H, W, 3], in front of the background. Not clamped: it can pass 1.
        alpha: [H, W].
        depth: [H, W] camera z, 0 where nothing is drawn.
    """

    rgb: Tensor
    alpha: Tensor
    depth: Tensor

    def as_bytes(self) -> Tensor:
        """[H, W, 3] uint8 on the host, as a viewer would show it."""
        return to_bytes(self.rgb).cpu()

    def as_rgba_bytes(self) -> Tensor:
        """Of a view over black. Colours are not multiplied by alpha, as PNG and TIFF expect."""
        alpha = self.alpha[..., None]
        return to_bytes(torch.cat([self.rgb / alpha.clamp_min(1e-6), alpha], -1)).cpu()


def to_bytes(values: Tensor) -> Tensor:
    return values.clamp(0, 1).mul_(255).round_().byte()


def psnr(mean_squared_error: float) -> float:
    return -10 * math.log10(max(mean_squared_error, _SMALLEST_ERROR))


def write_png(path: Path, pixels: Tensor) -> None:
    """Write uint8 [H, W, 3] or [H, W, 4], atomically."""
    from PIL import Image

    with atomic_path(path) as partial:
        Image.fromarray(pixels.cpu().numpy()).save(partial, "PNG", compress_level=3)
