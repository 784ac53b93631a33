"""The views of each step, with their photos read ahead."""

from collections.abc import Sequence

from splatkit.core.errors import InputError, log
from splatkit.methods.context import Sample
from splatkit.scenes import PhotoCache, View
from splatkit.training.schedule import Order


class Feed:
    def __init__(
        self, views: Sequence[View], cache: PhotoCache, order: Order, done: int = 0
    ) -> None:
        self._views, self._cache, self._order = views, cache, order
        self._unreadable: set[int] = set()
        self._announce(done)

    @property
    def wait_seconds(self) -> float:
        return self._cache.wait_seconds

    @property
    def promised_bytes(self) -> int:
        """What the photo cache has yet to take."""
        return max(0, self._cache.limit_bytes - self._cache.used_bytes)

    @property
    def cache_bytes(self) -> int:
        """The most that the photo cache takes."""
        return self._cache.limit_bytes

    def close(self) -> None:
        """Free the photos, after the last step."""
        self._cache.close()

    def batch(self, step: int, views: int = 1) -> list[Sample]:
        """The views of the update that ends at `step`."""
        return [self._sample(position) for position in range(step - views, step)]

    def _sample(self, position: int) -> Sample:
        """The view at `position` of the order, or the next one whose photo can be read."""
        if position not in self._announced:
            self._announce(position)
        while True:
            index = self._order.at(position)
            position += 1
            if index in self._unreadable:
                continue
            try:
                return Sample(index, self._views[index].camera, self._cache.get(index))
            except InputError as error:
                self._unreadable.add(index)
                if 2 * len(self._unreadable) >= len(self._views):
                    raise
                log.warning(f"Training without {error.subject}: {error.cause}.")

    def _announce(self, position: int) -> None:
        epoch = len(self._views)
        self._announced = range(position, position + epoch)
        self._cache.prefetch(map(self._order.at, range(position, position + 2 * epoch)))
