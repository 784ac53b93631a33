"""Making sure that every rank's copy of the inputs is the same."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

from splatkit.core.errors import InputError
from splatkit.placements.paged.store import INDEX, stores_in
from splatkit.placements.sharded.ranks import Ranks
from splatkit.scenes import Scene
from splatkit.scenes.finder import fingerprint
from splatkit.scenes.identity import content_digest
from splatkit.training.run_folder import RunFolder

T = TypeVar("T")
_THREADS = 8
_REMEDY = "Copy it to every host again"


def check_same_scene(ranks: Ranks, scene: Scene) -> None:
    """Photos, masks, depth maps, cameras and seed points, by their content."""
    named = [(view.name, view) for view in scene.views]
    if not _compare(ranks, scene.path, named, lambda view: content_digest([view])):
        return
    own = torch.cat([scene.points / scene.extent, scene.colors], 1)
    first = ranks.lead(lambda: own)
    # Hosts that triangulate their own may round differently.
    is_same = first.shape == own.shape and torch.allclose(first, own, atol=1e-5, equal_nan=True)
    if not all(verdicts := ranks.gather(is_same)):
        cause = f"has other seed points on rank {verdicts.index(False)} than on rank 0"
        raise InputError(scene.path, cause, _REMEDY)
    if all(ranks.gather(scene.cloud is not None)) and scene.cloud:
        check_same_files(ranks, scene.cloud, [scene.cloud])


def check_same_model(ranks: Ranks, model: Path) -> None:
    """A store's index has the checksum of every block, and so stands for them."""
    folder = RunFolder(model)
    files = [model] if model.is_file() else [folder.model] if folder.model.is_file() else []
    others = [folder.checkpoint, *(store / INDEX for store in stores_in(model))]
    check_same_files(ranks, model, files or others)


def check_same_files(ranks: Ranks, path: Path, files: Sequence[Path]) -> None:
    """`files` are `path` itself, or within it."""
    named = [(file.relative_to(path).as_posix(), file) for file in files]
    _compare(ranks, path, named, fingerprint)


def _compare(
    ranks: Ranks, path: Path, named: Sequence[tuple[str, T]], digest: Callable[[T], object]
) -> bool:
    """Whether there is more than one copy. Ranks that read the same one share the work."""
    place = socket.gethostname(), os.fspath(path.resolve()), path.exists() and path.stat().st_ino
    places = ranks.gather(place)
    if len(set(places)) == 1:
        return False
    share = named[places[: ranks.rank].count(place) :: places.count(place)]
    with ThreadPoolExecutor(_THREADS) as pool:
        own = dict(pool.map(lambda pair: (pair[0], digest(pair[1])), share))
    copies: dict[int, dict[str, object]] = {}
    for theirs, digests in zip(places, ranks.gather(own), strict=True):
        copies.setdefault(places.index(theirs), {}).update(digests)
    for rank, copy in copies.items():
        if names := sorted({name for name, _ in copy.items() ^ copies[0].items()}):
            which = "" if names == ["."] else f", in {names[0]}"
            more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
            cause = f"differs between rank 0 and rank {rank}{which}{more}"
            raise InputError(path, cause, _REMEDY)
    return True
