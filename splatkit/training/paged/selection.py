"""Picking rows of a paged model in passes over it: those in a box, and the largest of those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from splatkit.core.elastic import RANK, log_importance
from splatkit.core.gaussians import Gaussians
from splatkit.core.survey import box_under
from splatkit.core.transforms import in_box
from splatkit.formats.dispatch import read_model_parts
from splatkit.training.paged.model import PagedModel

_RANKS, _RANKS_PER_E = 1 << 14, 128


class FileModel:
    """A model file of `rows` rows that is read a part at a time, as a paged model is."""

    def __init__(self, path: Path, rows: int, device: torch.device) -> None:
        self._path, self._rows, self._device = path, rows, device
        self.empty = next(self.parts())[:0]

    def __len__(self) -> int:
        return self._rows

    def parts(self, box: np.ndarray | None = None) -> Iterator[Gaussians]:
        """All rows: a file cannot tell which are near `box`."""
        return (part.to(self._device) for part in read_model_parts(self._path))


class Selection:
    def __init__(self, model: PagedModel | FileModel, corners: Sequence[float] | None) -> None:
        """`corners` are those of a box in calibrated coordinates, or None for all rows."""
        self._model, self._lowest_rank, self._ties = model, -1, 0
        self._first: int | None = None
        self._box = None if corners is None else np.sort(np.reshape(corners, (2, 3)), axis=0)
        self.count = len(model) if corners is None else sum(map(len, self._in_box()))

    def keep(self, count: int) -> None:
        """Only the `count` rows that matter most."""
        ranked = (torch.bincount(_ranks(part), minlength=_RANKS) for part in self._in_box())
        above = [*sum(ranked, next(ranked)).flip(0).cumsum(0).flip(0).tolist()[1:], 0]
        self._lowest_rank = next(rank for rank, rows in enumerate(above) if rows <= count)
        self._ties, self.count = count - above[self._lowest_rank], count

    def keep_first(self, count: int | None) -> None:
        """Of an elastic model, only the first `count` rows of its ranking."""
        if count is not None:
            self._first = count
            self.count = sum(map(len, self._in_box()))

    def parts(self) -> Iterator[Gaussians]:
        ties = self._ties
        for part in self._in_box():
            if self._lowest_rank >= 0:
                ranks = _ranks(part)
                is_tied = ranks == self._lowest_rank
                part = part[(ranks > self._lowest_rank) | (is_tied & (is_tied.cumsum(0) <= ties))]
                ties -= int(is_tied.sum())
            yield part

    def _in_box(self) -> Iterator[Gaussians]:
        near, known = self._box, self._model.empty.survey.calibration
        if near is not None and known:
            near = box_under(np.linalg.inv(known.matrix), near)
        for part in self._model.parts(near):
            if self._first is not None:
                part = part[part.extras[RANK] < self._first]
            if self._box is not None:
                part = part[in_box(part, self._box)]
            yield part


def _ranks(model: Gaussians) -> Tensor:
    if not len(model):
        return model.opacity_logits.long()
    return (log_importance(model) * _RANKS_PER_E + _RANKS / 2).clamp(0, _RANKS - 1).long()
