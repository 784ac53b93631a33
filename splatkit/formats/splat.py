"""The headerless .splat of antimatter15's viewer: 32 bytes a Gaussian, base colour only."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from splatkit.core.columns import StoredModel
from splatkit.core.errors import log
from splatkit.core.files import atomic_path
from splatkit.core.harmonics import rgb_to_sh0, sh0_to_rgb
from splatkit.core.lazy import torch
from splatkit.core.ply_file import BLOCK_ROWS
from splatkit.core.reading import damaged
from splatkit.formats import packing
from splatkit.formats.comments import drawing_comments
from splatkit.formats.packing import alpha_to_logit, empty_model, fill_rows, floats, scale_to_log

if TYPE_CHECKING:
    from splatkit.core.gaussians import Gaussians


_ROW = np.dtype([("mean", "<f4", 3), ("scale", "<f4", 3), ("rgba", "u1", 4), ("rotation", "u1", 4)])


def write_splat(model: Gaussians, path: Path) -> None:
    rows = packing.drawable_rows(model, path)
    # Viewers draw while they download, so the most prominent Gaussians come first.
    prominence = (model.log_scales.sum(1) + model.opacities.log()).detach().cpu()
    rows = rows[prominence[rows].argsort(descending=True, stable=True)]
    clipped = 0
    with atomic_path(path) as partial, partial.open("wb") as file:
        for block_rows in rows.split(BLOCK_ROWS):
            block = packing.tidy_rows(model, block_rows)
            rgba = torch.cat([sh0_to_rgb(block.sh0), block.opacities[:, None]], 1)
            stored = np.empty(len(block), _ROW)
            stored["mean"], stored["scale"] = block.means.numpy(), block.scales.numpy()
            stored["rgba"] = packing.to_bytes(rgba * 255).numpy()
            stored["rotation"] = packing.to_bytes(block.quaternions * 128 + 128).numpy()
            file.write(stored.tobytes())
            # Renderers clamp negative colours anyway.
            clipped += packing.count_outside(rgba, -torch.inf, 1.002)
    packing.warn_clipped(path, len(rows), colour=clipped)
    lost = ["view-dependent colour"] * (model.sh_degree > 0) + drawing_comments(model)
    lost += ["labels, viewpoints or the way back from a calibration"] * bool(model.survey)
    if lost := lost + [model.crs] * bool(model.crs) + list(model.map_comments):
        log.warning("%s: .splat cannot store %s; .spz and .sog can", path, ", ".join(lost))


def read_splat(path: Path) -> StoredModel:
    count, remainder = divmod(path.stat().st_size, _ROW.itemsize)
    if remainder:
        raise damaged(path, f"its size is no multiple of {_ROW.itemsize} bytes")
    model = empty_model(path, count, 0)
    with path.open("rb") as file:
        for start in range(0, count, BLOCK_ROWS):
            content = file.read(BLOCK_ROWS * _ROW.itemsize)
            rows = np.frombuffer(content, _ROW)
            scales, rgba = floats(rows["scale"]), floats(rows["rgba"]) / 255
            # With no header to check, text and noise show only in the values.
            is_text = len(rows) > 1 and content.isascii() and b"\0" not in content
            if is_text or ((scales < 0) & np.isfinite(scales)).mean() > 0.25:
                raise damaged(path, "its bytes are not Gaussians")
            fill_rows(
                model,
                start,
                means=floats(rows["mean"]),
                log_scales=scale_to_log(scales),
                quaternions=floats(rows["rotation"]) / 128 - 1,
                opacity_logits=alpha_to_logit(rgba[:, 3]),
                sh0=rgb_to_sh0(rgba[:, :3]),
            )
    return model
