"""Which store a run may write to. It never harms that of another run folder, or of the run that
it is to replace.

Committed files never change, so one store is made of another by linking them.
"""

from __future__ import annotations

import itertools
import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatkit.core.errors import InputError, log
from splatkit.core.files import move, sync_folder
from splatkit.placements.paged.direct_io import aligned_bytes
from splatkit.placements.paged.directory import Directory
from splatkit.placements.paged.pointer import Pointer
from splatkit.placements.paged.saved import open_stores
from splatkit.placements.paged.store import (
    INDEX,
    REPLACEMENT,
    Store,
    facts_of,
    first_store,
    holding,
    locked,
    run_of,
    store_folder,
    stores_in,
)
from splatkit.training.request import Request

_DEALING = "dealing.partial"


@dataclass(frozen=True)
class Claim:
    """
    Attributes:
        root: where the run's stores end up.
        run: the name of the run to go on with, or of the one whose stores may be written over.
        commit: its last, where it goes on.
        source: stores that are not this folder's, from which its own are made first.
        is_replacement: whether it trains in a folder within `root`, until it is complete.
        ranks: how many wrote its last commit, where it goes on.
    """

    root: Path
    run: str | None = None
    commit: str | None = None
    source: Path | None = None
    is_replacement: bool = False
    ranks: int | None = None

    @property
    def folder(self) -> Path:
        return self.root / REPLACEMENT if self.is_replacement else self.root


def claim_to_resume(request: Request, ranks: int) -> Claim:
    folder, asked = request.folder, Path(request.config.offload)
    home = folder.home
    pointer = Pointer.latest(folder.checkpoint, home) or Pointer.read(folder.checkpoint)
    root, is_own = pointer.store_for(home, asked)
    found = holding(root, pointer.run)
    facts = facts_of(found)
    if not first_store(found) or facts.get("run") not in (None, pointer.run):
        cause = "holds the blocks of another run" if facts else "holds no checkpoint"
        raise InputError(root, cause, "Pass this run's own store as --offload")
    pointer.check_current(home, root)
    trained = _ranks_of(found) if facts else None
    if not is_own:
        return Claim(_beside(root, home), pointer.run, facts.get("commit"), found, ranks=trained)
    is_replacement = found != root and folder.replaced is not None
    if trained not in (None, ranks) and (
        is_replacement or (found == root and stores_in(root / REPLACEMENT))
    ):
        cause = f"is being replaced by --overwrite, so it cannot move to {ranks} ranks yet"
        raise InputError(root, cause, f"Resume with --ranks {trained} until that run is complete")
    return Claim(root, pointer.run, facts.get("commit"), None, is_replacement, trained)


def claim_to_start(request: Request) -> Claim:
    folder, asked = request.folder, Path(request.config.offload)
    shared = None
    # The run that is replaced, and an earlier attempt at that.
    for earlier in (folder.replaced, folder) if folder.replaced else ():
        if (pointer := Pointer.latest(earlier.checkpoint, folder.home)) is None:
            continue
        root, is_own = pointer.store_for(folder.home, asked)
        found = holding(root, pointer.run)
        # A damaged store goes by its place.
        named = run_of(found) or (pointer.run if _same(root, pointer.store) else None)
        if not first_store(found) or named != pointer.run:
            continue
        if not is_own:
            shared = root
        elif request.config.init and _same(Path(request.config.init), root):
            cause = "is the model to start from, and --overwrite would delete it"
            raise InputError(root, cause, "Pass another --offload")
        else:
            return Claim(root, pointer.run, is_replacement=earlier is not folder)
    if shared:
        return Claim(_beside(shared, folder.home))
    if first_store(asked):
        raise taken(asked)
    return Claim(asked)


def taken(store: Path) -> InputError:
    remedy = "Pass another --offload, or delete that folder"
    return InputError(store, "already holds the blocks of a run", remedy)


def link_store(source: Path, target: Path) -> None:
    with locked(source, writable=False), Store(target, writable=True, fresh=True) as store:
        store.take_files(source)


def finish_replacing(root: Path, run: str) -> None:
    """Put the stores of `run`, where they are still a replacement, in the old ones' place.

    The replacement stays whole until the end, so after a kill this can be done again.
    """
    within = root / REPLACEMENT
    if not (sources := [folder for folder in stores_in(within) if run_of(folder) == run]):
        return
    targets = [root / source.relative_to(within) for source in sources]
    replaced = [
        folder
        for folder in stores_in(root)
        if run_of(folder) == run_of(root) != run
        or (run_of(folder) == run and _ranks_of(folder) != _ranks_of(sources[0]))
    ]
    with ExitStack() as stack:
        stores = {
            folder: stack.enter_context(Store(folder, writable=True, fresh=True))
            for folder in dict.fromkeys([*sources, *targets, *replaced])
        }
        for folder in reversed(replaced):
            stores[folder].clear()
        for source, target in zip(sources, targets, strict=True):
            stores[target].take_files(source)
        for source in sources:
            (source / INDEX).unlink()
    shutil.rmtree(within, ignore_errors=True)


def deal_again(claim: Claim, ranks: int) -> None:
    """Deal a run's blocks in turn to the stores of another number of ranks, all on this disk.

    The old stores stay until the new ones are whole, and so a kill at any time loses nothing.
    """
    assert claim.run is not None
    dealt = claim.root / _DEALING
    shutil.rmtree(dealt, ignore_errors=True)
    with ExitStack() as stack:
        old = open_stores(claim.source or claim.root, torch.device("cpu"), claim.run, stack)
        first, every = old[0][1], np.concatenate([saved.directory.blocks for _, saved in old])
        logs = [store.log for store, saved in old for _ in saved.directory.blocks]
        shares = [every[rank::ranks] for rank in range(ranks)]
        counts = [int(blocks["rows"].sum()) for blocks in shares]
        record = replace(first.record, shards=counts if ranks > 1 else ())
        buffer = aligned_bytes(first.description.layout.largest_record)
        for rank, blocks in enumerate(shares):
            with Store(store_folder(dealt, rank, ranks), writable=True, fresh=True) as store:
                for key, (source, was) in enumerate(
                    zip(logs[rank::ranks], blocks["key"].tolist(), strict=True)
                ):
                    source.read(was, buffer)
                    store.log.write(key, buffer[: source.size_of(was)])
                (blocks := blocks.copy())["key"] = range(len(blocks))
                own: dict[str, Any] = {"directory": Directory(blocks), "next_key": len(blocks)}
                store.commit(replace(first, record=record, working_set={}, **own).snapshot())
    shutil.rmtree(claim.root / REPLACEMENT, ignore_errors=True)
    move(dealt, claim.root / REPLACEMENT)
    sync_folder(claim.root)
    finish_replacing(claim.root, claim.run)


def _ranks_of(root: Path) -> int:
    return len(facts_of(root)["record"].get("shards", ())) or 1


def _beside(root: Path, home: Path) -> Path:
    """A new folder on the same disk."""
    stem = root / "copy" if os.path.ismount(root) else root
    names = (stem.with_name(f"{stem.name}-{number}") for number in itertools.count(2))
    own = next(name for name in names if not name.exists())
    log.info(
        f"{root} may belong to another copy of {home}, so it stays as it is, and this one keeps "
        f"its Gaussians in {own}. If no other run needs the first, delete it."
    )
    return own


def _same(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve()
