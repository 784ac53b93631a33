"""Autograd for a grid or a network, with kernels up to the second derivative.

An eikonal loss takes the gradient with respect to an operation's inputs, and differentiates that
again. Call the gradient that comes back to it a direction. What is wanted then is the backward pass
of the operation's tangents: its change as the inputs move in that direction. So one backward kernel
serves both orders. Third derivatives, and those of a parameter's gradient, go through the twin.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

Tensors = Sequence[Any]  # each a tensor or None


@dataclass(frozen=True)
class Request:
    """What one backward pass is to find.

    Attributes:
        wanted: for each of the operation's tensors, whether it needs a gradient.
        gradient: of the result or, with `directions`, of its tangents.
        tangents: receives those, where it is given.
        is_final: nothing will differentiate the gradients, so they may go straight to `grad`.
    """

    wanted: Sequence[bool]
    gradient: Tensor
    directions: Tensor | None = None
    tangents: Tensor | None = None
    is_final: bool = True


class Operation(Protocol):
    """The first of its tensors holds the inputs, a row for each point."""

    def forward(self, *tensors: Any) -> Tensor: ...

    def backward(self, request: Request, *tensors: Any) -> Tensors:
        """A gradient or None for each tensor."""

    def twin(self, *tensors: Any) -> Tensor:
        """`forward` in plain torch."""


def differentiable(operation: Operation, *tensors: Tensor | None) -> Tensor:
    return _Forward.apply(operation, *tensors)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, *tensors: Tensor | None) -> Tensor:
        ctx.operation = operation
        ctx.save_for_backward(*tensors)
        return operation.forward(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        wanted = [*map(_is_wanted, tensors)]
        if torch.is_grad_enabled():
            return None, *_Backward.apply(ctx.operation, wanted, gradient, *tensors)
        return None, *ctx.operation.backward(Request(wanted, gradient), *tensors)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, operation: Operation, wanted: list[bool], gradient: Tensor, *tensors: Any
    ) -> tuple[Tensor | None, ...]:
        ctx.operation = operation
        ctx.save_for_backward(gradient, *tensors)
        ctx.set_materialize_grads(False)
        return tuple(operation.backward(Request(wanted, gradient, is_final=False), *tensors))

    @staticmethod
    def backward(ctx: Any, *pulls: Tensor | None) -> tuple[Tensor | None, ...]:
        gradient, *tensors = saved = ctx.saved_tensors
        if all(pull is None for pull in pulls):
            return (None,) * (2 + len(saved))
        if torch.is_grad_enabled() or any(pull is not None for pull in pulls[1:]):
            return None, None, *_through_twin(ctx.operation, saved, pulls)
        tangents = gradient.new_zeros(gradient.shape) if _is_wanted(gradient) else None
        request = Request([*map(_is_wanted, tensors)], gradient, pulls[0], tangents)
        return None, None, tangents, *ctx.operation.backward(request, *tensors)


def _has_graph(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def _is_wanted(tensor: Any) -> bool:
    """`autograd.grad(distance, points)` has no use for a table's gradient, which is costly.

    `needs_input_grad` does not know that. The engine does, for all but leaves.
    """
    if not _has_graph(tensor):
        return False
    return tensor.grad_fn is None or torch._C._will_engine_execute_node(tensor.grad_fn)


def _through_twin(operation: Operation, saved: Tensors, pulls: Tensors) -> Tensors:
    """The backward pass of `_Backward`, in a form that can itself be differentiated."""

    def gradients(results: Tensors, of_results: Tensors, sources: Tensors, again: bool) -> Tensors:
        used = [i for i, x in enumerate(results) if _has_graph(x) and of_results[i] is not None]
        found = torch.autograd.grad(
            [results[i] for i in used],
            [*filter(_has_graph, sources)],
            [of_results[i] for i in used],
            create_graph=again,
            allow_unused=True,
        )
        in_turn = iter(found)
        return [next(in_turn) if _has_graph(x) else None for x in sources]

    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # One may be computed from another. Views of them give the partial derivatives.
        gradient, *tensors = views = [None if x is None else x.view_as(x) for x in saved]
        first = gradients([operation.twin(*tensors)], [gradient], tensors, True)
        return gradients(first, pulls, views, again)
