"""How much disk a run needs."""

from __future__ import annotations

import numpy as np

from splatkit.core.errors import InputError
from splatkit.core.sizes import format_size
from splatkit.offload.directory import Frustum
from splatkit.offload.layout import Layout
from splatkit.offload.store import Store
from splatkit.scenes import Scene
from splatkit.training.schedule import Order

# A trained block's record stands beside dead ones, and those that the last checkpoint holds.
_COPIES = 1.5
# A round of growth rewrites every trained block between two checkpoints.
_COPIES_WITH_GROWTH = 2.5
_JUDGED_POINTS = 4096


def share_seen(scene: Scene, order: Order, positions: range) -> float:
    """The share of the scene's points that the views at these positions of the order show."""
    points = scene.points[:: max(1, len(scene.points) // _JUDGED_POINTS)].numpy()
    unseen = points
    for position in positions[: len(scene.views)]:
        unseen = unseen[~Frustum(scene.views[order.at(position)].camera).holds(unseen)]
    return 1 - len(unseen) / max(1, len(points))


def needed_bytes(layout: Layout, rows: int, trained_rows: float, grows: bool) -> int:
    copies = _COPIES_WITH_GROWTH if grows else _COPIES
    return int(rows * layout.row_bytes(False) + copies * trained_rows * layout.row_bytes(True))


def require_room(store: Store, needed: int, layout: Layout) -> None:
    """What the store already takes counts towards `needed`."""
    have = store.free_bytes() + store.used_bytes()
    if needed > have:
        cause = f"has room for {format_size(have)}, and this run needs about {format_size(needed)}"
        remedy = "Use a larger disk, fewer Gaussians or a lower --splats.sh-degree"
        halved = "" if layout.half else ", or pass --paging.precision half"
        raise InputError(store.folder, cause, remedy + halved)


def room_for_rows(store: Store, layout: Layout, blocks: np.ndarray) -> int:
    """How many rows a round of growth may add."""
    trained = int(blocks["rows"][blocks["trained"]].sum(dtype=np.int64))
    row_bytes = layout.row_bytes(True)
    free = store.free_bytes() + store.log.waste(committed=True) - trained * row_bytes
    return max(0, int(free / (_COPIES_WITH_GROWTH * row_bytes)))
