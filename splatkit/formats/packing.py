"""Between a model's columns and what formats store: choosing rows, rounding, saying what hurt."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from splatkit.core.columns import SMALLEST_LOG_SCALE, STANDARD_COLUMNS, Columns, StoredModel
from splatkit.core.errors import InputError, log
from splatkit.core.harmonics import MAX_SH_DEGREE, rest_count
from splatkit.core.lazy import torch
from splatkit.core.ply_file import BLOCK_ROWS
from splatkit.core.reading import damaged, require_memory
from splatkit.formats.tensor_file import as_array, as_tensor

if TYPE_CHECKING:
    from torch import Tensor

    from splatkit.core.gaussians import Gaussians


_OTHER_THREE = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])
_LARGEST_LOG_SCALE = 40.0


def as_gaussians(stored: StoredModel) -> Gaussians:
    """On the same memory."""
    from splatkit.core.gaussians import Gaussians

    return Gaussians(**_converted(stored, as_tensor))


def as_stored(model: Gaussians) -> StoredModel:
    return Columns(**_converted(model, as_array))


def _converted(model: Columns, convert: Callable) -> dict[str, Any]:
    shared = {name: convert(values) for name, values in model.shared.items()}
    return vars(model.map_columns(convert)) | {"shared": shared}


def model_bytes(count: int, rest: int) -> int:
    """The memory that `count` rows take, with `rest` higher harmonics per colour channel."""
    return 4 * count * (14 + 3 * rest)


def empty_model(path: Path, count: int, stored_rest: int, **attributes: Any) -> StoredModel:
    """A model of zeros for a reader to fill, given the file's coefficients per colour channel."""
    degree = math.isqrt(stored_rest + 1) - 1
    if rest_count(degree) != stored_rest:
        raise damaged(path, f"{stored_rest} harmonics per colour make no whole degree")
    if degree > MAX_SH_DEGREE:
        log.warning("%s: harmonics above degree %d are dropped", path, MAX_SH_DEGREE)
    shapes = [(3,), (3,), (4,), (), (3,), (rest_count(min(degree, MAX_SH_DEGREE)), 3)]
    require_memory(path, model_bytes(count, stored_rest))
    return Columns(*(np.zeros((count, *shape), np.float32) for shape in shapes), **attributes)


def fill_rows(model: StoredModel, start: int, **columns: np.ndarray) -> None:
    """Copy decoded columns into `model`, from row `start` on."""
    for name, values in columns.items():
        into = getattr(model, name)[start : start + len(values)]
        if name != "sh_rest":
            into[:] = values
        elif values.flags.c_contiguous:
            into[:] = values[:, : into.shape[1]]
        else:  # Numpy would copy three numbers at a time.
            for channel in range(3):
                into[..., channel] = values[:, : into.shape[1], channel]


def standard_rows(model: Gaussians, rows: Tensor | slice) -> Gaussians:
    """Some rows of a model on any device, as plain float32 on the CPU and without extras."""
    whole = (getattr(model, name).detach() for name in STANDARD_COLUMNS)
    columns = (
        column[rows] if isinstance(rows, slice) else column.index_select(0, rows.to(column.device))
        for column in whole
    )
    return type(model)(*(column.to("cpu", torch.float32) for column in columns))


def alpha_to_logit(alpha: np.ndarray) -> np.ndarray:
    """Finite for alphas of 0, of 1 and beyond, so that a loaded model can be trained."""
    alpha = alpha.astype(np.float64).clip(1e-9, 1 - 1e-9)
    return np.log(alpha / (1 - alpha)).astype(np.float32)


def scale_to_log(scales: np.ndarray) -> np.ndarray:
    return np.log(np.abs(scales)).clip(min=SMALLEST_LOG_SCALE)


def drawable_rows(model: Gaussians, path: Path) -> Tensor:
    """The indices of the rows that have a meaning. Others would poison shared ranges and tables."""
    masks = [torch.zeros(0, dtype=torch.bool)]
    for start in range(0, len(model), BLOCK_ROWS):
        block = standard_rows(model, slice(start, start + BLOCK_ROWS))
        # An infinite logit and a log-scale of minus infinity are how others store 0 and 1.
        block.log_scales, block.opacity_logits = block.scales, block.opacities
        masks.append(block.finite_rows())
    rows = torch.cat(masks).nonzero()[:, 0]
    if len(rows) == 0:
        remedy = "Pass a model that has some, or write .ply"
        raise InputError(path, "would hold no Gaussians that can be drawn", remedy)
    if left_out := len(model) - len(rows):
        log.warning("%s: %d Gaussians with NaN or infinite values are left out", path, left_out)
    return rows


def tidy_rows(model: Gaussians, rows: Tensor) -> Gaussians:
    """A CPU copy of some drawable rows, with unit quaternions and finite log-scales."""
    block = standard_rows(model, rows)
    quaternions = block.quaternions.double()
    quaternions[:, 0] += ~quaternions.any(1)
    block.quaternions = (quaternions / quaternions.norm(dim=1, keepdim=True)).float()
    block.log_scales = block.log_scales.clamp(SMALLEST_LOG_SCALE, _LARGEST_LOG_SCALE)
    return block


def to_bytes(values: Tensor) -> Tensor:
    return values.round().clamp_(0, 255).to(torch.uint8)


def floats(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32)


def pack_bits(fields: Tensor, widths: Sequence[int]) -> np.ndarray:
    """Whole numbers [N, fields] to uint32 [N], the first field in the highest bits."""
    shifts = torch.tensor([sum(widths[index + 1 :]) for index in range(len(widths))])
    return (fields.long() << shifts).sum(1).numpy().astype("<u4")


def unpack_bits(words: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    """The inverse of `pack_bits`."""
    words, fields = words.astype(np.uint32), np.empty((len(widths), len(words)), np.int16)
    for index, width in enumerate(widths):
        fields[index] = (words >> sum(widths[index + 1 :])) & (2**width - 1)
    return fields.T


def smallest_three(quaternions: Tensor) -> tuple[Tensor, Tensor]:
    """The index [N] of each unit quaternion's largest part, and the others [N, 3] in -1..1."""
    largest = quaternions.abs().argmax(1)
    positive = quaternions * quaternions.gather(1, largest[:, None]).sign()
    others = positive.gather(1, largest.new_tensor(_OTHER_THREE)[largest])
    return largest, (others * math.sqrt(2)).clamp(-1, 1)


def from_smallest_three(largest: np.ndarray, others: np.ndarray) -> np.ndarray:
    a, b, c = others.T / np.float32(math.sqrt(2))
    missing = np.sqrt((1 - (a * a + b * b + c * c)).clip(min=0))
    # Each part is the one in its place, the missing one, or the one before it.
    places = enumerate([(a, a), (b, a), (c, b), (c, c)])
    parts = [np.where(largest == i, missing, np.where(largest > i, *pair)) for i, pair in places]
    return np.stack(parts, 1)


def count_outside(values: Tensor, low: float, high: float) -> int:
    """How many rows have a value outside low..high."""
    if not values.numel() or (low <= values.min() and values.max() <= high):
        return 0
    return int(((values < low) | (values > high)).unsqueeze(-1).flatten(1).any(1).sum())


def count_displaced(model: Gaussians, stored_means: Tensor) -> int:
    """How many Gaussians rounding has moved by more than their own size."""
    return int(((stored_means - model.means).norm(dim=1) > model.scales.amax(1)).sum())


def warn_clipped(path: Path, total: int, **counts: int) -> None:
    """One warning for all the quantities, named by keyword, that a format's range has cut."""
    if cuts := [f"the {name} of {count:,}" for name, count in counts.items() if count]:
        message = "%s: this format's range clips %s of %s Gaussians; .ply and .glb clip nothing"
        log.warning(message, path, " and ".join(cuts), f"{total:,}")


def warn_displaced(path: Path, total: int, count: int) -> None:
    # Every trained scene has some specks far below any format's step.
    if count > total / 50:
        message = "%s: rounding moves %d of %d Gaussians by more than their size; %s"
        log.warning(message, path, count, total, "crop the far ones, or write .ply or .glb")
