"""Starting a run in the placement that its settings ask for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from splatkit.blocks.training import check_supported, run_blocks
from splatkit.kernels.backend import backend_for, choose_device
from splatkit.placements.placement import Team
from splatkit.placements.sharded.cluster import find_job
from splatkit.placements.sharded.ranks import Ranks
from splatkit.scenes import Scene
from splatkit.training.additions import Additions
from splatkit.training.field_run import FieldRun
from splatkit.training.paged.placer import PagedPlacer, PooledPlacer
from splatkit.training.placer import Placer
from splatkit.training.reporting import Watcher
from splatkit.training.request import Configs, MethodFactory, Request, resolve
from splatkit.training.run import Result, Run
from splatkit.training.sharded.copies import check_same_files, check_same_scene
from splatkit.training.sharded.placer import ShardPlacer, device_of
from splatkit.training.sharded.start import run_launched, run_spawned
from splatkit.training.sharded.tiles import TilePlacer
from splatkit.training.signals import stop_requests


def start_run(
    overrides: dict[str, object],
    *,
    config: Configs | None = None,
    out: Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    method: MethodFactory | None = None,
    scene: Scene | None = None,
    additions: Additions | None = None,
    watchers: Sequence[Watcher] = (),
) -> Result:
    """Settings are the defaults, then the resumed run's, then `config`'s, then `overrides`."""
    own: dict[str, Any] = {"method": method, "scene": scene, "additions": additions or Additions()}
    asked = partial(
        resolve,
        overrides,
        config,
        out,
        resume=resume,
        overwrite=overwrite,
        method=method,
        scene=scene,
    )
    if (job := find_job(os.environ)) and job.size > 1:
        return run_launched(run_here, job, asked, overrides, own, watchers)
    request = replace(asked(), **own)
    if request.config.ranks > 1:
        return run_spawned(run_here, request, watchers)
    return run_here(request, watchers)


def run_here(
    request: Request, watchers: Sequence[Watcher], ranks: Ranks | None = None, local_rank: int = 0
) -> Result:
    """This process's part of a run."""
    config = request.config
    if (device := choose_device(config.device)).type == "cpu":
        backend_for(device)  # If its kernels are missing, that is said before a long solve.
    if config.blocks:
        request.additions.refuse(["callback"], "--blocks", "which is several runs")
        if ranks:
            return _run_blocks_on(ranks, local_rank, request, watchers)
        return run_blocks(request, Team(), device, watchers)
    if config.method == "nerf":
        return FieldRun(request, TilePlacer(ranks, local_rank) if ranks else None).execute(watchers)
    if not ranks:
        placer = PagedPlacer(request) if config.offload else Placer()
    elif config.offload:
        placer = PooledPlacer(ranks, local_rank, request)
    else:
        placer = ShardPlacer(ranks, local_rank)
    return Run(request, placer).execute(watchers)


def _run_blocks_on(
    ranks: Ranks, local_rank: int, request: Request, watchers: Sequence[Watcher]
) -> Result:
    config, path = request.config, Path(request.config.scene)
    check_supported(config)
    if not config.update:
        check_same_scene(ranks, request.load_scene())
    elif path.exists():
        check_same_files(ranks, path, sorted(filter(Path.is_file, [path, *path.rglob("*")])))
    # Blocks train apart, so no step tells the ranks that one of them was asked to stop.
    with stop_requests() as wants_stop:
        ranks.watchdog.wants_stop = wants_stop
        try:
            return run_blocks(request, ranks, device_of(local_rank, config), watchers)
        finally:
            ranks.watchdog.wants_stop = None
