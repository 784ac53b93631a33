"""Remembering each model's tree from one call to the next."""

from __future__ import annotations

import weakref

from torch import Tensor

from splatkit.core.gaussians import Gaussians
from splatkit.tracing.tree import build_order

# Gaussians that are being optimised drift, and their tree slowly gets worse.
_USES_PER_BUILD = 100

# By the identity of the means: their order and its count of uses.
_orders: dict[int, tuple[Tensor, int]] = {}


def order_of(model: Gaussians) -> Tensor:
    key = id(model.means)
    if key not in _orders:
        weakref.finalize(model.means, _orders.pop, key, None)
    order, uses = _orders.get(key, (None, 0))
    fits = order is not None and (len(order), order.device) == (len(model), model.device)
    if order is None or not fits or uses >= _USES_PER_BUILD:
        order, uses = build_order(model.means, model.log_scales), 0
    _orders[key] = order, uses + 1
    return order
