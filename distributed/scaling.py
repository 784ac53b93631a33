"""How fast and in how much memory a model trains on, by the number of ranks.

    OMP_NUM_THREADS=1 python distributed/scaling.py MODEL SCENE --ranks 1 2 4

Each count is a whole run of `splatkit.train` in a new process, with growth held back. Timing starts
after --warm-up views, by default once every photo has been decoded. Under torchrun or srun it
measures the launcher's ranks instead.
"""

import contextlib
import multiprocessing
import os
import tempfile
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import subject
import torch

from splatkit.api.launch import start_run
from splatkit.placements.sharded.cluster import find_job
from splatkit.scenes import load_scene
from splatkit.training.loop import Progress


def measure(flags: Namespace, ranks: int) -> dict[str, float] | None:
    """None on all but rank 0. On the CPU, each rank gets the threads that one alone would."""
    if not find_job(os.environ):
        torch.set_num_threads(ranks * torch.get_num_threads())
    seen: list[Progress] = []

    def watcher(_: object) -> contextlib.AbstractContextManager[Callable[[Progress], None]]:
        return contextlib.nullcontext(seen.append)

    warm_up = flags.warm_up or len(load_scene(flags.scene).views)
    steps = warm_up + flags.steps
    settings = {"scene": flags.scene, "init": flags.model, "downscale": flags.downscale}
    settings |= {"steps": steps, "batch": flags.batch, "ranks": ranks, "device": flags.device}
    settings["splats"] = {"growth": {"warm_up": steps, "end": 1.0}}
    with tempfile.TemporaryDirectory() as folder:
        result = start_run(settings, out=Path(folder), overwrite=True, watchers=[watcher])
    if result.rank:
        return None
    first, last = next(now for now in seen if now.step >= warm_up), seen[-1]
    metrics = result.metrics
    each = metrics.get("ranks") or [{"gaussians": metrics["gaussians"], "sent_bytes": 0}]
    return {
        "ms": 1000 * (last.seconds - first.seconds) / max(1, last.step - first.step),
        "share": max(rank["gaussians"] for rank in each) / metrics["gaussians"],
        "peak": metrics["peak_memory_bytes"] / 1e6,
        "sent": sum(rank["sent_bytes"] for rank in each) / steps / 1e6,
    }


def main() -> None:
    parser = subject.parser(__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--steps", type=int, default=100, help="views to time")
    parser.add_argument("--warm-up", type=int, default=0)
    flags, seat = parser.parse_args(), find_job(os.environ)
    baseline = 0.0
    for ranks in [seat.size] if seat else flags.ranks:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            row = fresh.submit(measure, flags, ranks).result()
        if row is None:
            continue
        if not baseline:
            baseline = row["ms"]
            print(
                "| Ranks | ms a view | Speed-up | Largest shard | Peak MB a rank | MB sent a view |"
            )
            print("|---" * 6 + "|")
        print(
            f"| {ranks} | {row['ms']:.1f} | {baseline / row['ms']:.2f} | {row['share']:.1%} "
            f"| {row['peak']:.0f} | {row['sent']:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
