"""From a model to the pixels that a tab shows, in two halves: only the first needs the model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from splatkit.core.camera import Camera
from splatkit.methods.drawing import Renderer

LAYERS = ("Colour", "Depth", "Alpha")
_SOLID = 0.5
_MOST_SAMPLES = 10_000
# From far to near. Lightness rises all along it, so it reads without colour vision too.
_DEPTH_RAMP = [(20, 14, 60), (92, 34, 128), (186, 58, 112), (246, 132, 72), (252, 240, 176)]


@dataclass(frozen=True, eq=False)
class Picture:
    """Arrays on the host that share nothing with the model. `rgb` and `alpha` are 8-bit."""

    rgb: np.ndarray
    alpha: np.ndarray
    depth: np.ndarray

    def pixels(self, layer: str) -> np.ndarray:
        """[H, W, 3] uint8."""
        if layer == "Depth":
            return self._coloured_depth()
        return self.alpha[..., None].repeat(3, 2) if layer == "Alpha" else self.rgb

    def solid_depth(self, step: int = 1) -> np.ndarray:
        """The depth at every `step`th pixel; infinite where little is drawn."""
        depth = self.depth[::step, ::step]
        return np.where((self.alpha[::step, ::step] >= 255 * _SOLID) & (depth > 0), depth, np.inf)

    def _coloured_depth(self) -> np.ndarray:
        sample = self.solid_depth(max(1, round((self.depth.size / _MOST_SAMPLES) ** 0.5)))
        sample = sample[np.isfinite(sample)]
        if not len(sample):
            sample = self.depth[self.depth > 0]
        if not len(sample):
            return np.zeros_like(self.rgb)
        # On a logarithmic scale between quantiles, neither the sky nor a floater takes the range.
        near, far = np.log(np.quantile(sample, [0.02, 0.98])).tolist()
        nearness = (far - np.log(np.maximum(self.depth, 1e-30))) / max(far - near, 1e-3)
        stops = np.linspace(0, 255, len(_DEPTH_RAMP))
        ramp = [np.interp(np.arange(256), stops, channel) for channel in np.transpose(_DEPTH_RAMP)]
        colors = np.transpose(ramp).astype(np.uint16)[(nearness.clip(0, 1) * 255).astype(np.uint8)]
        return (colors * self.alpha[..., None] // 255).astype(np.uint8)


@torch.no_grad()
def draw(renderer: Renderer, camera: Camera, layer: str) -> Picture:
    frame = renderer.draw(camera) if layer in LAYERS else renderer.extra_views()[layer](camera)
    rgb, alpha = (
        plane.mul(255).nan_to_num_().clamp_(0, 255).round_().byte()
        for plane in (frame.rgb, frame.alpha)
    )
    depth = frame.depth.nan_to_num(0.0, 0.0, 0.0)
    return Picture(*(plane.contiguous().cpu().numpy() for plane in (rgb, alpha, depth)))
