"""LPIPS on VGG-16, as version 0.1 of Zhang et al.'s `lpips` package computes it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import conv2d, max_pool2d, normalize

from splatkit.core.errors import log

FOLDER_VARIABLE = "SPLATKIT_VGG16"
_REPOSITORY, _FILE = "timm/vgg16.tv_in1k", "model.safetensors"
# The package's learned weight for each channel of each stage. Its licence lies beside them.
LINEAR_LAYERS = Path(__file__).with_name("lpips_linear.safetensors")
# Each stage's convolutions, as the file numbers them. Each stage halves the size of the last.
STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
_SHIFT, _SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)
_SMALLEST_SIDE = 16
# A megapixel takes 1 GB, so large photos go by tiles. A feature sees 90 pixels beyond its own.
_TILE, _MARGIN = 1024, 96


class Lpips:
    """`unavailable` says why there are no scores, if so."""

    def __init__(self, device: torch.device) -> None:
        self.unavailable: str | None = None
        try:
            with safe_open(vgg_on_disk() or _downloaded_vgg(), "pt") as file:

                def layer(number: int) -> list[Tensor]:
                    names = (f"features.{number}.{part}" for part in ("weight", "bias"))
                    return [file.get_tensor(name).to(device) for name in names]

                self._stages = [[layer(number) for number in stage] for stage in STAGES]
        except Exception as error:  # A metric is never worth losing the other results.
            self.unavailable = (
                f"VGG-16 could not be loaded ({error}); put the {_FILE} of Hugging Face's "
                f"{_REPOSITORY} in a folder, and set {FOLDER_VARIABLE} to that"
            )
        linear = load_file(LINEAR_LAYERS)
        self._linear = [linear[str(stage)].to(device) for stage in range(len(STAGES))]

    def scores(self, image: Tensor, target: Tensor) -> dict[str, float]:
        """Of two [H, W, 3] images from 0 to 1.

        Papers feed those to a network that expects -1 to 1. `lpips` does the same, to be
        comparable; `lpips_normalized` scales them first.
        """
        if self.unavailable is None and min(image.shape[:2]) < _SMALLEST_SIDE:
            self.unavailable = f"it needs images of at least {_SMALLEST_SIDE} pixels a side"
        if self.unavailable is not None:
            return {}
        return {
            "lpips": self._distance(image, target),
            "lpips_normalized": self._distance(2 * image - 1, 2 * target - 1),
        }

    def _distance(self, image: Tensor, target: Tensor) -> float:
        """The sum over the stages of the mean weighted square of the features' difference."""
        height, width, _ = image.shape
        total = 0.0
        for top, left in itertools.product(range(0, height, _TILE), range(0, width, _TILE)):
            y, x = min(top, _MARGIN), min(left, _MARGIN)
            tile = slice(top - y, top + _TILE + _MARGIN), slice(left - x, left + _TILE + _MARGIN)
            pairs = zip(self._features(image[tile]), self._features(target[tile]), strict=True)
            for stage, (first, second) in enumerate(pairs):
                errors = first.sub_(second).square_() @ self._linear[stage]
                own = errors[y >> stage :, x >> stage :][: _TILE >> stage, : _TILE >> stage]
                total += own.sum().item() / ((height >> stage) * (width >> stage))
        return total

    def _features(self, image: Tensor) -> Iterator[Tensor]:
        """Each stage's [H, W, C], of unit length."""
        x = (image - image.new_tensor(_SHIFT)) / image.new_tensor(_SCALE)
        x = x[None].permute(0, 3, 1, 2)  # Channels stay last in memory, which is faster.
        for index, stage in enumerate(self._stages):
            x = max_pool2d(x, 2) if index else x
            for weight, bias in stage:
                x = conv2d(x, weight, bias, padding=1).relu_()
            yield normalize(x[0].permute(1, 2, 0), dim=2, eps=1e-10)


def is_cheap(device: torch.device) -> bool:
    """Whether LPIPS takes neither a download nor seconds for each photo."""
    return device.type == "cuda" and vgg_on_disk() is not None


def vgg_on_disk() -> Path | None:
    """The weights in the user's own folder, or else in Hugging Face's cache."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        return Path(folder).expanduser() / _FILE
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(_REPOSITORY, _FILE)
    return Path(cached) if isinstance(cached, str) else None


def _downloaded_vgg() -> Path:
    from huggingface_hub import hf_hub_download

    log.info(f"LPIPS needs {_REPOSITORY} from Hugging Face: 553 MB, once. --no-lpips does without.")
    return Path(hf_hub_download(_REPOSITORY, _FILE))
