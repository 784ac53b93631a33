"""The normal equations of some views, as products that never form a matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from splatkit.kernels.backend import Status
from splatkit.raster.buffers import Buffers
from splatkit.training.lm.vectors import Space
from splatkit.training.lm.view import Canvas, DrawnView, Problem
from splatkit.training.staged import Portion


class System:
    """Within `cache_bytes` it keeps views' weights, and then whole drawn views. The others are
    drawn again for each product, to the same bits.
    """

    def __init__(
        self,
        space: Space,
        divide: Callable[[Tensor, int, int], Portion],
        device: torch.device,
        cache_bytes: int,
    ) -> None:
        self._space, self._divide, self._device = space, divide, device
        self._cache_bytes, self._scratch = cache_bytes, Buffers(device)
        self._canvas, self._kept_canvases = Canvas(device), list[Canvas]()
        self._kept_weights = Buffers(device)
        self._problems: Sequence[Problem] = ()
        self._values: list[Tensor] = []
        self._views: list[DrawnView] = []
        self._weights: list[Tensor | None] = []

    @property
    def cached_views(self) -> int:
        return len(self._views)

    def loss(self, problems: Sequence[Problem], values: list[Tensor]) -> float:
        status = Status(self._device)
        for problem in problems:
            DrawnView(problem, values, self._divide, self._canvas).add_loss(status)
        return self._space.team.total(status.loss).item()

    def linearise(
        self, problems: Sequence[Problem], values: list[Tensor], gradient: Tensor, diagonal: Tensor
    ) -> tuple[list[float], Tensor]:
        """Add to both vectors. Returns each view's loss, and each row's weighted count of views."""
        self._problems, self._values, self._views, self._weights = problems, values, [], []
        sums = self._space.columns(gradient), self._space.columns(diagonal)
        status, totals = Status(self._device), []
        seen = torch.zeros(len(values[0]), device=self._device)
        cameras = [problem.sample.camera for problem in problems]
        size = self._space.team.size
        room = self._cache_bytes - sum(12 * each.width * each.height // size for each in cameras)
        for number, problem in enumerate(problems):
            keeps = self._all_have_room(room - self._canvas.nbytes) and number == len(self._views)
            canvas = self._kept_canvas(number) if keeps else self._canvas
            view = DrawnView(problem, values, self._divide, canvas)
            weights = view.add_gradient_and_diagonal(*sums, status, self._scratch)
            if keeps:
                self._views.append(view)
                room -= canvas.nbytes
            self._keep_weights(number, weights)
            seen.add_(view.rows.visible, alpha=problem.weight)
            totals.append(status.loss.clone())
        del self._kept_canvases[len(self._views) :]
        running = self._space.team.total(torch.stack(totals))
        return running.diff(prepend=running.new_zeros(1)).tolist(), seen

    def add_product(self, direction: Tensor, into: Tensor) -> None:
        """JᵀWJ times `direction`, at the values of the latest `linearise`."""
        given, sums = self._space.columns(direction), self._space.columns(into)
        unread = Status(self._device)
        for number, problem in enumerate(self._problems):
            if number < len(self._views):
                view = self._views[number]
            else:
                view = DrawnView(problem, self._values, self._divide, self._canvas)
            weights = self._weights[number]
            if weights is None:
                weights = view.weights(unread, self._scratch)
            view.add_product(given, weights, sums, self._scratch)

    def _all_have_room(self, room: int) -> bool:
        """Drawing is a collective, so the ranks must skip it together."""
        has_size = self._canvas.nbytes > 0
        return not self._space.team.total(torch.tensor(float(room < 0 or not has_size)))

    def _kept_canvas(self, number: int) -> Canvas:
        if number == len(self._kept_canvases):
            self._kept_canvases.append(Canvas(self._device))
        return self._kept_canvases[number]

    def _keep_weights(self, number: int, weights: Tensor | None) -> None:
        held = sum(each.nbytes for each in self._weights if each is not None)
        if weights is not None and held + weights.nbytes <= self._cache_bytes:
            self._weights.append(self._kept_weights(str(number), *weights.shape).copy_(weights))
        else:
            self._weights.append(None)
