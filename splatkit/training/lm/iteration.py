"""One iteration: solve each subset's damped system, merge, and search along the result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.core.table import Table
from splatkit.training.lm.solver import Space, solve
from splatkit.training.lm.system import Problem, System
from splatkit.training.loop import are_finite

# How far a value may move before its quadratic model is worthless. For means, in their own scales.
_REACH = {
    "means": 1.0,
    "log_scales": 0.5,
    "quaternions": 0.3,
    "opacity_logits": 2.0,
    "sh0": 1.0,
    "sh_rest": 0.1,
}
# Moving a value by its reach costs this many times a Gaussian's share of the loss, so that what a
# subset hardly sees is not fitted to it.
_PRIOR = 2.5
_TINY = 1e-30
_SHORTENING, _MOST_TRIALS = 0.5, 3
# The line search scores every third view.
_SEARCH_STRIDE = 3


@dataclass(frozen=True)
class Verdict:
    """`agreement` is the fall in the loss over the model's promise. A `length` of 0 is undone."""

    loss: float
    length: float
    agreement: float
    is_finite: bool = True


@dataclass(eq=False)
class Iteration:
    """`momentum` is the share of the last step that is added, which averages over subsets."""

    space: Space
    system: System
    table: Table
    damping: float
    solver_steps: int
    momentum: float = 0.0

    def __post_init__(self) -> None:
        self._values = [self.table[name] for name in STANDARD_COLUMNS]
        self._has_finite_diagonal = True

    def run(self, subsets: Sequence[Sequence[Problem]]) -> Verdict:
        """Each subset's weights add up to 1."""
        moves = [self.table.state_of(name, "step").mul_(self.momentum) for name in STANDARD_COLUMNS]
        if len(subsets) == 1:
            _, promised, losses = self.solve(subsets[0], moves)
        else:
            promised, losses = self._solve_and_merge(subsets, moves)
        searched = [problem for subset in subsets for problem in subset][::_SEARCH_STRIDE]
        length, fall = self._search(searched, sum(losses[::_SEARCH_STRIDE]), moves)
        for move in moves:
            move.mul_(length) if length else move.zero_()
        expected = promised * length * (1 - length / 2) * sum(each.weight for each in searched)
        is_finite = math.isfinite(promised) and self._has_finite_diagonal
        agreement = fall / max(expected, _TINY) if math.isfinite(expected) else 0.0
        return Verdict(sum(losses) / len(subsets), length, agreement, is_finite)

    def solve(
        self, problems: Sequence[Problem], into: Sequence[Tensor]
    ) -> tuple[Tensor, float, list[float]]:
        """Adds the step. Returns the diagonal, the step dotted with minus the gradient, and each
        view's loss.
        """
        gradient, diagonal = self.space.zeros("gradient"), self.space.zeros("diagonal")
        losses, seen = self.system.linearise(problems, self._values, gradient, diagonal)
        self._add_penalties(problems[0], gradient, seen)
        self._add_floor(gradient, diagonal, sum(losses))

        def multiply(direction: Tensor, out: Tensor) -> None:
            torch.mul(direction, diagonal, out=out).mul_(self.damping)
            self.system.add_product(direction, out)

        gain = solve(self.space, multiply, gradient.neg_(), diagonal, self.solver_steps, into)
        return diagonal, gain, losses

    def _solve_and_merge(
        self, subsets: Sequence[Sequence[Problem]], into: Sequence[Tensor]
    ) -> tuple[float, list[float]]:
        sums, weights = self.space.zeros("sums"), self.space.zeros("weights")
        promised, losses = 0.0, []
        for subset in subsets:
            step = self.space.zeros("step")
            diagonal, gain, own_losses = self.solve(subset, self.space.columns(step))
            sums.addcmul_(step, diagonal)
            weights.add_(diagonal)
            promised += gain / len(subsets)
            losses += own_losses
        for column, mean in zip(into, self.space.columns(sums.div_(weights)), strict=True):
            column.add_(mean)
        return promised, losses

    def _add_penalties(self, problem: Problem, gradient: Tensor, seen: Tensor) -> None:
        columns = {
            n: self.table[n].detach().requires_grad_() for n in ("opacity_logits", "log_scales")
        }
        with torch.enable_grad():
            problem.method.penalty(replace(self.table, columns=columns), seen).backward()
        for name, column in columns.items():
            if column.grad is not None:
                self._named(gradient)[name].add_(column.grad)

    def _add_floor(self, gradient: Tensor, diagonal: Tensor, loss: float) -> None:
        """With it, a step of gradient over diagonal stays within each value's reach."""
        sizes = self.table["log_scales"].mean(1, keepdim=True).exp()
        prior = _PRIOR * loss / max(1, len(self.table) + self.table.rows_elsewhere)
        slopes = self._named(torch.abs(gradient, out=self.space.zeros("product")))
        for name, column in self._named(diagonal).items():
            reach = _REACH[name] * sizes if name == "means" else _REACH[name]
            column.add_(slopes[name].add_(prior / reach).div_(reach))
        self._has_finite_diagonal &= are_finite(self.space.columns(diagonal))
        diagonal.nan_to_num_(1 / _TINY, 1 / _TINY).clamp_(min=_TINY)

    def _search(
        self, problems: Sequence[Problem], before: float, moves: list[Tensor]
    ) -> tuple[float, float]:
        """Move the values by a length that lowers the loss. Returns that length and the fall."""
        trial, length = self.space.columns(self.space.zeros("product")), 1.0
        for _ in range(_MOST_TRIALS):
            for value, move, out in zip(self._values, moves, trial, strict=True):
                torch.add(value, move, alpha=length, out=out)
            if (fall := before - self.system.loss(problems, trial)) > 0:
                for value, out in zip(self._values, trial, strict=True):
                    value.copy_(out)
                return length, fall
            length *= _SHORTENING
        return 0.0, 0.0

    def _named(self, vector: Tensor) -> dict[str, Tensor]:
        return dict(zip(STANDARD_COLUMNS, self.space.columns(vector), strict=True))
