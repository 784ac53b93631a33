"""What does an open, idle viewer cost a training run? Needs playwright, and chromium on PATH.

    python benchmarks/live_viewer.py SCENE [--steps N] [--downscale F] [--tabs 0 1 5] [--apart]

The same seeded run is trained without the viewer and with it, in turns. Time is taken on the wall,
from the moment that every tab shows a picture, since `train_seconds` leaves out the viewer's share.
`--apart` keeps one core for the browser and the rest for training (Linux), as when the browser has
a GPU or runs on another machine. Exits with 1 if one tab costs more than the limit.
"""

import argparse
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Browser, sync_playwright

from splatkit.api.launch import start_run
from splatkit.training.loop import Progress
from splatkit.training.reporting import LiveRun
from splatkit.viewer.access import LOOPBACK, address_of, listen
from splatkit.viewer.live import LiveViewer

LIMIT = 0.10
SETTLE_SECONDS = 3


def timed_run(
    settings: dict[str, object], browser: Browser, tabs: int | None
) -> tuple[float, float]:
    """The loop's seconds, and how many of them went to the viewer. None is no viewer at all."""
    marks: list[float] = []
    in_viewer = 0.0

    @contextmanager
    def watcher(run: LiveRun) -> Iterator[Callable[[Progress], None]]:
        with ExitStack() as stack:
            report: Callable[[Progress], None] = lambda _: None  # noqa: E731
            if tabs is not None:
                listener = stack.enter_context(listen(LOOPBACK, 0))
                viewer = stack.enter_context(LiveViewer(listener, LOOPBACK))
                report = stack.enter_context(viewer.watch(run))
                context = stack.enter_context(browser.new_context())
                for _ in range(tabs):
                    page = context.new_page()
                    page.goto(address_of(listener))
                    page.get_by_text("Field of view").wait_for(timeout=120_000)

            def between_steps(progress: Progress) -> None:
                nonlocal in_viewer
                started = time.perf_counter()
                report(progress)
                if marks:
                    in_viewer += time.perf_counter() - started
                while tabs and not marks and time.perf_counter() < started + SETTLE_SECONDS:
                    time.sleep(0.02)
                    report(progress)
                marks.append(time.perf_counter())

            yield between_steps

    with TemporaryDirectory() as out:
        start_run(settings, out=Path(out), watchers=[watcher])
    return marks[-1] - marks[0], in_viewer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scene")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--downscale", type=float, default=1)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tabs", type=int, nargs="+", default=[1])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--apart", action="store_true")
    flags = parser.parse_args()
    settings = {name: getattr(flags, name) for name in ("scene", "steps", "downscale", "device")}
    results: dict[int | None, list[tuple[float, float]]] = {n: [] for n in (None, *flags.tabs)}

    if flags.apart:
        *training_cores, browser_core = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [browser_core])
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        if flags.apart:
            os.sched_setaffinity(0, training_cores)
        timed_run(settings | {"steps": 50}, browser, 0)  # Warms up.
        for _ in range(flags.rounds):
            for tabs, runs in results.items():
                runs.append(timed_run(settings, browser, tabs))

    medians = {tabs: statistics.median(run[0] for run in runs) for tabs, runs in results.items()}
    costs = {tabs: 1 - medians[None] / seconds for tabs, seconds in medians.items()}
    for tabs, runs in results.items():
        name = "no viewer" if tabs is None else f"{tabs} idle tab{'s' * (tabs != 1)}"
        each = ", ".join(f"{seconds:.1f}" for seconds, _ in runs)
        share = sum(run[1] for run in runs) / sum(run[0] for run in runs)
        print(f"{name:12} {each} s; speed lost {costs[tabs]:.1%}; in the viewer's code {share:.1%}")
    return int(costs.get(1, 0) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
