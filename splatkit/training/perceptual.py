"""LPIPS, through the optional `lpips` package and its VGG weights."""

import contextlib
import sys
import threading
import warnings

import torch
from torch import Tensor

_SMALLEST_SIDE = 16
_LOADING = threading.Lock()  # Two threads would restore each other's standard output.


class Lpips:
    """`unavailable` says why there are no scores, and is None where there are."""

    def __init__(self, device: torch.device) -> None:
        self.unavailable: str | None = None
        try:
            # The first use downloads weights, and says so on standard output.
            with _LOADING, warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
                warnings.simplefilter("ignore")
                import lpips

                self._network = lpips.LPIPS(net="vgg", verbose=False).to(device)
        except ModuleNotFoundError as error:
            self.unavailable = f'{error.name} is not installed; pip install ".[lpips]" adds it'
        except Exception as error:  # A metric is never worth losing a run's other results.
            self.unavailable = f"VGG could not be loaded ({error}); it needs a download, "
            self.unavailable += "and a torchvision from the same index as torch"

    def scores(self, image: Tensor, target: Tensor) -> dict[str, float]:
        """Of two [H, W, 3] images from 0 to 1.

        Papers feed those to a network that expects -1 to 1. `lpips` does the same, to be
        comparable; `lpips_normalized` scales them first.
        """
        if self.unavailable is None and min(image.shape[:2]) < _SMALLEST_SIDE:
            self.unavailable = f"it needs images of at least {_SMALLEST_SIDE} pixels a side"
        if self.unavailable is not None:
            return {}
        pair = [picture.permute(2, 0, 1)[None] for picture in (image, target)]
        return {
            "lpips": self._network(*pair).item(),
            "lpips_normalized": self._network(*pair, normalize=True).item(),
        }
