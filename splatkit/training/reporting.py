"""Looking on while a run trains: a bar or plain lines, TensorBoard, and other watchers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from splatkit.core.errors import InputError, log
from splatkit.scenes import Scene, View
from splatkit.training.loop import Progress
from splatkit.training.run_folder import REPLACEMENT

Reporter = Callable[[Progress], None]
_LINE_SECONDS = 10.0


@contextmanager
def console_reporter() -> Iterator[Reporter]:
    describe = _Describer()
    if not (sys.stderr and sys.stderr.isatty()):
        yield _line_reporter(describe)
        return
    from rich import console, progress

    columns = progress.BarColumn(24), progress.TextColumn("{task.description}", markup=False)
    terminal = console.Console(stderr=True)
    with progress.Progress(
        *columns, console=terminal, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task("starting", total=1)
        yield lambda now: bar.update(task, completed=now.fraction, description=describe(now))


def tensorboard_writer_type() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        remedy = 'Run pip install ".[tensorboard]" in splatkit\'s folder'
        raise InputError("--tensorboard", "needs the package tensorboardX", remedy) from error
    return SummaryWriter


@contextmanager
def tensorboard_reporter(folder: Path, first_step: int) -> Iterator[Reporter]:
    # Steps that a killed run logged after its last checkpoint are about to be done again.
    writer = tensorboard_writer_type()(str(folder), purge_step=first_step)

    def report(now: Progress) -> None:
        for name in ("loss", "gaussians", "seconds"):
            writer.add_scalar(f"train/{name}", getattr(now, name), now.step)

    try:
        yield report
    finally:
        with suppress(OSError):
            writer.close()


def _line_reporter(describe: Callable[[Progress], str]) -> Reporter:
    next_line = 0.0

    def report(now: Progress) -> None:
        nonlocal next_line
        text = describe(now)
        if now.seconds >= next_line or now.fraction >= 1:
            next_line = now.seconds + _LINE_SECONDS
            log.info(text)

    return report


class _Describer:
    """Smooths the loss and the pace, since steps slow down as the model grows."""

    _KEPT = 0.9

    def __init__(self) -> None:
        self._last: Progress | None = None
        self._loss = self._weight = self._seconds = self._fraction = 0.0

    def __call__(self, now: Progress) -> str:
        self._loss, self._weight = self._KEPT * self._loss + now.loss, self._KEPT * self._weight + 1
        if self._last is not None:
            self._seconds = self._KEPT * self._seconds + now.seconds - self._last.seconds
            self._fraction = self._KEPT * self._fraction + now.fraction - self._last.fraction
        self._last = now
        text = f"{now.fraction:4.0%}  step {now.step:,}  loss {self._loss / self._weight:.4f}"
        text += f"  {now.gaussians:,} Gaussians" if now.gaussians else ""
        if self._fraction <= 0:
            return text
        left = min((1 - now.fraction) * self._seconds / self._fraction, 1e9)
        return f"{text}  {timedelta(seconds=round(left))} left"


@dataclass(frozen=True)
class StepReport(Progress):
    """What a user's callback is told. `model` gives the model as it stands, until that returns."""

    model: Callable[[], Any]


@dataclass(frozen=True, eq=False)
class LiveRun:
    """Its functions may be called only from a watcher's callback, between steps.

    Attributes:
        scene: with the training views only.
        preview: the model as it stands, with no copy. Deferred updates are not in it. Of a
            model that is sharded or paged, it is as many rows as may be held at once.
        model: Gaussians or a radiance field, as it would be saved.
            It too may share tensors with training.
        save: writes the checkpoint and the model files.
    """

    scene: Scene
    test_views: Sequence[View]
    folder: Path
    preview: Callable[[], Any]
    model: Callable[[], Any]
    save: Callable[[], None]
    should_stop: Callable[[], bool]

    @property
    def home(self) -> Path:
        """Where the finished run will be. Under --overwrite, `folder` lies within it until then."""
        return self.folder.parent if self.folder.name == REPLACEMENT else self.folder


# The callback runs on the training thread and may block. Its time is not charged to the run.
Watcher = Callable[[LiveRun], AbstractContextManager[Callable[[Progress], None]]]
