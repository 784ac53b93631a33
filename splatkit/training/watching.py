"""Looking on while a run trains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splatkit.scenes import Scene, View
from splatkit.training.loop import Progress
from splatkit.training.run_folder import REPLACEMENT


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
