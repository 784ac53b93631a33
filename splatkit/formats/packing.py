"""Between a model's columns and what formats store: choosing rows, rounding, saying what hurt."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.core.harmonics import MAX_SH_DEGREE, rest_count
from splatkit.core.ply_file import BLOCK_ROWS
from splatkit.core.reading import damaged, require_memory
from splatkit.core.transforms import SMALLEST_LOG_SCALE

_OTHER_THREE = torch.tensor([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])
_LARGEST_LOG_SCALE = 40.0


def model_bytes(count: int, rest: int) -> int:
    """The memory that `count` rows take, with `rest` higher harmonics per colour channel."""
    return 4 * count * (14 + 3 * rest)


def empty_model(path: Path, count: int, stored_rest: int, **attributes: Any) -> Gaussians:
    """A model of zeros for a reader to fill, given the file's coefficients per colour channel."""
    degree = math.isqrt(stored_rest + 1) - 1
    if rest_count(degree) != stored_rest:
        raise damaged(path, f"{stored_rest} harmonics per colour make no whole degree")
    if degree > MAX_SH_DEGREE:
        log.warning("%s: harmonics above degree %d are dropped", path, MAX_SH_DEGREE)
    shapes = [(3,), (3,), (4,), (), (3,), (rest_count(min(degree, MAX_SH_DEGREE)), 3)]
    require_memory(path, model_bytes(count, stored_rest))
    columns = [torch.from_numpy(np.zeros((count, *shape), np.float32)) for shape in shapes]
    return Gaussians(*columns, **attributes)


def fill_rows(model: Gaussians, start: int, **columns: Tensor) -> None:
    """Copy decoded columns into `model`, from row `start` on."""
    for name, values in columns.items():
        kept = values[:, : model.sh_rest.shape[1]] if name == "sh_rest" else values
        getattr(model, name)[start : start + len(values)] = kept


def standard_rows(model: Gaussians, rows: Tensor | slice) -> Gaussians:
    """Some rows of a model on any device, as plain float32 on the CPU and without extras."""
    columns = (getattr(model, name).detach()[rows] for name in STANDARD_COLUMNS)
    return Gaussians(*(column.to("cpu", torch.float32) for column in columns))


def alpha_to_logit(alpha: Tensor) -> Tensor:
    """Finite for alphas of 0, of 1 and beyond, so that a loaded model can be trained."""
    return torch.logit(alpha.double(), eps=1e-9).float()


def scale_to_log(scales: Tensor) -> Tensor:
    return scales.abs().log().clamp_min(SMALLEST_LOG_SCALE)


def drawable_rows(model: Gaussians, path: Path) -> Tensor:
    """The indices of the rows that have a meaning. Others would poison shared ranges and tables."""
    masks = [torch.zeros(0, dtype=torch.bool)]
    for start in range(0, len(model), BLOCK_ROWS):
        block = standard_rows(model, slice(start, start + BLOCK_ROWS))
        values = [block.means, block.quaternions, block.sh0, block.sh_rest.flatten(1)]
        # An infinite logit and a log-scale of minus infinity are how others store 0 and 1.
        values += [block.scales, block.opacities[:, None]]
        masks.append(torch.cat(values, 1).isfinite().all(1))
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
    return values.round().clamp(0, 255).to(torch.uint8)


def from_array(array: np.ndarray, dtype: type = np.float32) -> Tensor:
    """A tensor that owns a converted copy of `array`, which may be read-only or unaligned."""
    with np.errstate(over="ignore", invalid="ignore"):
        return torch.from_numpy(np.array(array, dtype, order="C"))


def pack_bits(fields: Tensor, widths: Sequence[int]) -> np.ndarray:
    """Whole numbers [N, fields] to uint32 [N], the first field in the highest bits."""
    shifts = torch.tensor([sum(widths[index + 1 :]) for index in range(len(widths))])
    return (fields.long() << shifts).sum(1).numpy().astype("<u4")


def unpack_bits(words: np.ndarray, widths: Sequence[int]) -> Tensor:
    shifts = torch.tensor([sum(widths[index + 1 :]) for index in range(len(widths))])
    return (from_array(words, np.int64)[:, None] >> shifts) & (2 ** torch.tensor(widths) - 1)


def smallest_three(quaternions: Tensor) -> tuple[Tensor, Tensor]:
    """The index [N] of each unit quaternion's largest part, and the others [N, 3] in -1..1."""
    largest = quaternions.abs().argmax(1)
    positive = quaternions * quaternions.gather(1, largest[:, None]).sign()
    others = positive.gather(1, _OTHER_THREE.to(largest.device)[largest])
    return largest, (others * math.sqrt(2)).clamp(-1, 1)


def from_smallest_three(largest: Tensor, others: Tensor) -> Tensor:
    others = others / math.sqrt(2)
    missing = (1 - others.square().sum(1, keepdim=True)).clamp_min(0).sqrt()
    return missing.repeat(1, 4).scatter_(1, _OTHER_THREE[largest], others)


def count_outside(values: Tensor, low: float, high: float) -> int:
    """How many rows have a value outside low..high."""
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
