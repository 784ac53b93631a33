"""Starting a run in the placement that its settings ask for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from splatkit.blocks.training import run_blocks
from splatkit.distributed.cluster import find_seat
from splatkit.distributed.spawn import run_spawned
from splatkit.distributed.start import run_launched
from splatkit.kernels.backend import choose_device
from splatkit.offload.placer import PagedPlacer
from splatkit.training.field_run import FieldRun
from splatkit.training.placer import Placer
from splatkit.training.registry import MethodFactory
from splatkit.training.request import Configs, resolve
from splatkit.training.run import Result, Run
from splatkit.training.team import Alone
from splatkit.training.watching import Watcher


def start_run(
    overrides: dict[str, object],
    *,
    config: Configs | None = None,
    out: Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    method: MethodFactory | None = None,
    watchers: Sequence[Watcher] = (),
) -> Result:
    """Settings are the defaults, then the resumed run's, then `config`'s, then `overrides`."""
    asked = partial(
        resolve, overrides, config, out, resume=resume, overwrite=overwrite, method=method
    )
    if (seat := find_seat(os.environ)) and seat.size > 1:
        return run_launched(seat, asked, overrides, method, watchers)
    request = asked()
    settings = request.config
    if settings.ranks > 1:
        return run_spawned(request, watchers)
    if settings.blocks:
        return run_blocks(request, Alone(), choose_device(settings.device), watchers)
    if settings.method == "nerf":
        return FieldRun(request).execute(watchers)
    return Run(request, PagedPlacer(request) if settings.offload else Placer()).execute(watchers)
