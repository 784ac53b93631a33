"""Saving a run as it stands, from a task that is led."""

import json
import time
import traceback
from typing import Any

import torch
from torch import Tensor

from splatkit.core.errors import log
from splatkit.core.files import WriteError, write_text
from splatkit.training.checkpoint import Record
from splatkit.training.failures import is_out_of_memory
from splatkit.training.loop import Trainer
from splatkit.training.run_folder import RunFolder

_MOST_SAVING_SHARE = 0.05
_BYTES_TO_SAVE_WITH = 48 * 2**20


class Saver:
    def __init__(self, trainer: Trainer, folder: RunFolder, identity: dict[str, Any]) -> None:
        self._trainer, self._folder, self._identity = trainer, folder, identity
        self._last, self._cost = time.perf_counter(), 0.0
        self._lacked_memory = False
        # Never touched, so it takes only address space, which is what an allocation fails for.
        self._reserve: Tensor | None = torch.empty(_BYTES_TO_SAVE_WITH, dtype=torch.uint8)

    def make_room(self) -> None:
        """After the last step."""
        self._reserve = None
        self._trainer.feed.close()

    def save_all(self) -> None:
        """The checkpoint goes first, since the model files can be made again from it."""
        trainer = self._trainer
        self._checkpoint()
        trainer.placement.write_model(trainer.finish, self._folder)
        for name, content in trainer.method.attachments(next(trainer.placement.parts())).items():
            write_text(self._folder.path / name, json.dumps(content) + "\n")

    def save_all_if_fit(self) -> None:
        if self._trainer.is_fit_to_save():
            self.save_all()
        else:
            log.warning("Nothing is saved, since the last steps were not finite.")

    def is_due(self, interval: float) -> bool:
        is_due = time.perf_counter() - self._last >= max(interval, self._cost / _MOST_SAVING_SHARE)
        return is_due or self._trainer.placement.wants_checkpoint()

    def checkpoint_if_possible(self) -> None:
        """A full disk does not end the run: there may be room again by the next try."""
        try:
            if self._trainer.is_fit_to_save():
                self._checkpoint()
        except WriteError as error:
            log.warning(f"{error} Any earlier checkpoint is intact.")

    def checkpoint_without_memory(self, error: BaseException) -> None:
        """After `error` has said that memory ran out. What the step held makes the room."""
        self.make_room()
        traceback.clear_frames(error.__traceback__)
        self._trainer.optimizer.release()
        self._lacked_memory = True
        try:
            self.checkpoint_if_possible()
        except Exception as again:
            if not is_out_of_memory(again):
                raise
            log.warning("There is no memory left to save with. Any earlier checkpoint is intact.")

    def _checkpoint(self) -> None:
        trainer, started = self._trainer, time.perf_counter()
        schedule = trainer.schedule
        record = Record(
            trainer.optimizer.state(),
            schedule.done,
            schedule.seconds,
            self._identity,
            recovered_at=schedule.recovered_at,
            lacked_memory=self._lacked_memory,
        )
        try:
            trainer.placement.write_checkpoint(self._folder.checkpoint, record)
        finally:
            self._last = time.perf_counter()
            self._cost = self._last - started
