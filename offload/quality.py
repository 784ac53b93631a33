"""What paging, and the order of the views, cost in quality on a real capture.

    python offload/quality.py SCENE WORK

It trains in memory in both orders, and then paged along the trajectory, with a working set and a
cache that are each a tenth of the trained model. On that model it compares one step's gradients.
"""

import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.core.table import Table
from splatkit.placements.paged.trajectory import Trajectory
from splatkit.raster.checks import relative_error
from splatkit.training.loop import Trainer
from splatkit.training.paged.placer import PagedPlacer
from splatkit.training.placer import Placer, Start
from splatkit.training.request import resolve
from splatkit.training.run import Run
from splatkit.training.schedule import Feed

_BYTES_PER_ROW = 716  # At SH degree 3, with moments and statistics.


@dataclass(frozen=True)
class Flags:
    scene: tyro.conf.Positional[Path]
    work: tyro.conf.Positional[Path]
    downscale: float = 4
    steps: int = 1000
    max_gaussians: int = 60_000
    block_rows: int = 512
    seeds: tuple[int, ...] = (0,)
    """The runs in memory are repeated for each; the paged one uses the first."""
    paged: bool = True
    """Off: only the orders are compared."""
    device: str = "auto"


class InMemoryPlacer(Placer):
    def __init__(self, order: str) -> None:
        self._order = order

    def feed(self, start: Start, done: int) -> Feed:
        if self._order == "shuffled":
            return super().feed(start, done)
        scene = start.setup.scene
        order = Trajectory([v.camera for v in scene.views], scene.points.numpy(), start.config.seed)
        return Feed(scene.views, self.photo_cache(start), order, done)

    def trainer(self, start: Start) -> Trainer:
        self.built = super().trainer(start)
        return self.built


class KeepingPlacer(PagedPlacer):
    """Reads the rows back, with their state, before the store closes."""

    def trainer(self, start: Start) -> Trainer:
        built = super().trainer(start)

        def read_back() -> None:
            pager, blocks = self._placement.pager, self._placement.directory.blocks
            self.table = Table.joined(list(pager.tables(pager.in_parts(blocks), with_state=True)))

        start.stack.callback(read_back)
        return built


def train(flags: Flags, name: str, order: str, paged_rows: int = 0, **changes: Any) -> Any:
    """Returns the placer and the metrics."""
    settings = {n: getattr(flags, n) for n in ("scene", "downscale", "steps", "max_gaussians")}
    settings |= {"eval": True, "device": flags.device, "splats": {"penalize_unseen": False}}
    if paged_rows:
        tenth = f"{paged_rows * _BYTES_PER_ROW // 10}B"
        paging = {"working_set": tenth, "cache": tenth, "block_rows": flags.block_rows}
        settings |= {"offload": flags.work / "store", "paging": paging | {"order": order}}
    shutil.rmtree(flags.work / "store", ignore_errors=True)
    request = resolve(
        settings | changes, None, flags.work / name, resume=False, overwrite=True, method=None
    )
    placer = KeepingPlacer(request) if paged_rows else InMemoryPlacer(order)
    started = time.process_time()
    metrics = Run(request, placer).execute().metrics
    return placer, metrics | {"cpu_seconds": time.process_time() - started}


def gradient_errors(flags: Flags, model: Path, rows: int) -> dict[str, float]:
    """After one step with rates of zero, the first moments are a tenth of the gradients."""
    splats = {"penalize_unseen": False, "rates": dict.fromkeys(STANDARD_COLUMNS, 0.0)}
    step = {"init": model, "steps": 1, "splats": splats, "eval": False}
    tables = [
        train(flags, "step", "shuffled", **step)[0].built.placement.table,
        train(flags, "step", "shuffled", rows, **step)[0].table,
    ]
    for table in tables:
        table.take_rows(
            torch.from_numpy(np.lexsort(table["means"].cpu().numpy().T)).to(table.device)
        )
    return {
        name: relative_error(*(table.state_of(name, "first") for table in tables[::-1]))
        for name in STANDARD_COLUMNS
    }


def main(flags: Flags) -> None:
    def report(name: str, metrics: dict[str, Any]) -> None:
        shown = "psnr", "ssim", "gaussians", "cpu_seconds", "offload"
        print(name, json.dumps({key: metrics[key] for key in shown if key in metrics}), flush=True)

    scores = []
    for seed in flags.seeds[::-1]:
        for order in ("shuffled", "trajectory"):
            metrics = train(flags, order, order, seed=seed)[1]
            report(f"in memory, {order}, seed {seed}", metrics)
            scores.append(metrics["psnr"])
    costs = np.subtract(scores[::2], scores[1::2])
    spread = f"from {costs.min():.2f} to {costs.max():.2f}"
    print(f"The trajectory costs {costs.mean():.2f} dB, {spread}.", flush=True)
    if not flags.paged:
        return
    rows = metrics["gaussians"]
    print("gradient errors", gradient_errors(flags, flags.work / "trajectory", rows), flush=True)
    report("paged, trajectory", train(flags, "paged", "trajectory", rows, seed=seed)[1])
    shutil.rmtree(flags.work / "store")


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))
