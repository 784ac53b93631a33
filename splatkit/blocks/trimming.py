"""What a model needs of a finished block: the Gaussians of its cell, and a seam around it.

A block must explain its photos whole, so it trains on many times that. Within a seam the two
blocks' Gaussians fade into each other, which hides what they disagree on.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from splatkit.blocks.manifest import Manifest
from splatkit.blocks.partition import faded
from splatkit.core.gaussians import Gaussians
from splatkit.formats import read_any, write_model
from splatkit.raster.reference import MAX_ALPHA, MIN_ALPHA
from splatkit.training.run_folder import RunFolder

# In margins, to each side of a border. A whole margin is stored, since alignment moves a block.
_SEAM = 0.5
_ROWS_AT_ONCE = 2**16


def trim(run: RunFolder, manifest: Manifest, block: int) -> None:
    """The checkpoint goes last, so a block that still has one is trimmed on resuming."""
    if not run.checkpoint.exists():
        return
    if isinstance(model := read_any(run.model), Gaussians):
        write_model(model[_beyond(model, manifest, block) < manifest.cells.margin], run.model)
    run.ply.unlink(missing_ok=True)
    run.checkpoint.unlink()


def own_part(model: Gaussians, manifest: Manifest, block: int) -> Gaussians:
    """What a block's aligned model adds to the merged one."""
    cells = manifest.cells
    if not manifest.is_trimmed:
        return model[torch.from_numpy(cells.owners(_places(model, manifest)) == block)]
    shares = faded(_beyond(model, manifest, block), _SEAM * cells.margin).float()
    # By optical depth, so that two copies of a Gaussian together hide as much as one.
    opacities = 1 - (1 - model.opacities.clamp_max(MAX_ALPHA)) ** shares
    logits = torch.where(shares < 1, opacities.logit(), model.opacity_logits)
    return replace(model, opacity_logits=logits)[(shares == 1) | (opacities >= MIN_ALPHA)]


def _beyond(model: Gaussians, manifest: Manifest, block: int) -> Tensor:
    pieces = np.array_split(_places(model, manifest), 1 + len(model) // _ROWS_AT_ONCE)
    return torch.from_numpy(np.concatenate([manifest.cells.beyond(block, p) for p in pieces]))


def _places(model: Gaussians, manifest: Manifest) -> np.ndarray:
    means = model.means.double().numpy() + np.subtract(model.offset, manifest.offset)
    return manifest.cells.ground.places(np.nan_to_num(means))
