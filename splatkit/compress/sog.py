"""The best SOG for a model whose cameras are known: its palette is fitted to what they see."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from splatkit.compress.contribution import coverage
from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.core.transforms import turned, turned_points
from splatkit.formats import write_sog
from splatkit.formats.sog.kmeans import kmeans

# Harmonics of degree 3 vary slowly, so more viewpoints add little. Each costs 4 bytes a Gaussian.
_MOST_VIEWPOINTS = 64


def write_sog_for_cameras(
    model: Gaussians, path: Path, cameras: Sequence[Camera], turn: np.ndarray | None = None
) -> None:
    """Write a SOG that looks best from `cameras` and near them. No photo is needed.

    `turn` is the rotation that stands the file upright.
    """
    if not cameras:
        raise InputError("cameras", "is empty", "Pass the cameras that the model was trained on")
    if model.sh_degree == 0:
        return write_sog(turned(model, turn), path)
    positions = torch.stack([c.with_origin(model.offset).position.detach().cpu() for c in cameras])
    viewpoints, labels = kmeans(positions.to(model.device), _MOST_VIEWPOINTS)
    importance = torch.zeros(len(model), len(viewpoints), device=model.device)
    for camera, label in zip(cameras, labels.tolist(), strict=True):
        importance[:, label] += coverage(model, camera)
    write_sog(turned(model, turn), path, importance, turned_points(viewpoints, model, turn))
