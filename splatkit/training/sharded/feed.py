"""The views of each step, of whose photos a rank decodes only those that it draws."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from splatkit.core.errors import InputError, log
from splatkit.core.photo import Photo
from splatkit.methods.context import Sample
from splatkit.placements.sharded.ranks import Ranks
from splatkit.scenes import PhotoCache, View
from splatkit.training.schedule import Feed, Order

_VIEWS_AHEAD = 16
# Rank 0 speaks for all, but only a rank that draws a photo can find it unreadable.
_own_log = log.getChild("rank")


class _DeferredPhoto(Photo):
    """Read when one of its planes is first used."""

    def __init__(self, read: Callable[[], Photo]) -> None:
        object.__setattr__(self, "_read", cache(read))

    def __getattribute__(self, name: str) -> Any:
        if name in Photo.__dataclass_fields__:
            return getattr(self._read(), name)
        return super().__getattribute__(name)


class RankFeed(Feed):
    """Bands are cut only once a view is projected, so reading ahead goes by each view's last load.

    Attributes:
        round_size: how many of a batch's views are shared out together.
    """

    def __init__(
        self, views: Sequence[View], cache: PhotoCache, order: Order, done: int, team: Ranks
    ) -> None:
        self._team, self.round_size = team, 1
        self._loads_per_pixel: dict[int, float] = {}
        super().__init__(views, cache, order, done)

    @property
    def decodes(self) -> int:
        return self._cache.decodes

    def batch(self, step: int, views: int = 1) -> list[Sample]:
        starts = range(step - views, step + max(views, _VIEWS_AHEAD), views)
        self._cache.prefetch(index for start in starts for index in self._expected(start, views))
        return [
            Sample(index, self._views[index].camera, _DeferredPhoto(partial(self._photo, index)))
            for index in map(self._order.at, range(step - views, step))
        ]

    def note_load(self, index: int, load: float) -> None:
        self._loads_per_pixel[index] = load / self._pixels(index)

    def _announce(self, position: int) -> None:
        """`batch` reads ahead instead."""

    def _expected(self, start: int, views: int) -> Iterator[int]:
        """The views of one batch that this rank is likely to draw a part of."""
        for first in range(start, start + views, self.round_size):
            positions = range(first, min(first + self.round_size, start + views))
            indices = [self._order.at(position) for position in positions]
            known = [self._loads_per_pixel[i] for i in indices if i in self._loads_per_pixel]
            usual = statistics.fmean(known or [1])
            loads = [self._loads_per_pixel.get(i, usual) * self._pixels(i) for i in indices]
            reached, ranks_per_load = 0.0, self._team.size / sum(loads)
            for index, load in zip(indices, loads, strict=True):
                begin, reached = reached, reached + load * ranks_per_load
                is_own = begin < self._team.rank + 0.999 and reached > self._team.rank + 0.001
                if is_own and index not in self._unreadable:
                    yield index

    def _photo(self, index: int) -> Photo:
        """The others are already projecting an unreadable photo's view, so it is masked out."""
        if index not in self._unreadable:
            try:
                return self._cache.get(index)
            except InputError as error:
                self._unreadable.add(index)
                if 2 * len(self._unreadable) >= len(self._views):
                    raise
                where = f"Rank {self._team.rank} trains without"
                _own_log.warning(f"{where} {error.subject}: {error.cause}.")
        camera = self._views[index].camera
        rgb = torch.zeros(camera.height, camera.width, 3, dtype=torch.uint8)
        return Photo(rgb, mask=rgb[..., 0].contiguous()).to(self._team.device)

    def _pixels(self, index: int) -> int:
        camera = self._views[index].camera
        return camera.width * camera.height
