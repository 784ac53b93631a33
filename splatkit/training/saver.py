"""Saving a run as it stands, from a task that is led, and telling its user how to go on."""

from __future__ import annotations

import itertools
import json
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splatkit.core.errors import RunFailed, log
from splatkit.core.files import WriteError, write_text
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.memory import STEP_BYTES_PER_PIXEL, peak_bytes
from splatkit.core.terminal import command_line
from splatkit.formats import write_model
from splatkit.formats.native import write_native_parts
from splatkit.formats.ply import write_ply_parts
from splatkit.kernels.backend import choose_device
from splatkit.kernels.failures import is_of_the_gpu, is_out_of_memory
from splatkit.methods.drawing import for_format
from splatkit.methods.reflective.method import ReflectiveMethod
from splatkit.placements.checkpoint import Record
from splatkit.placements.placement import WORKING_BYTES_PER_ROW
from splatkit.scenes import Scene
from splatkit.training.baking import baked_for
from splatkit.training.config import Config
from splatkit.training.loop import Trainer
from splatkit.training.run_folder import RunFolder

_MOST_SAVING_SHARE = 0.05
# Of a run's steps, the most that its PLY may be fitted for.
_BAKING_SHARE = 0.25
_BYTES_TO_SAVE_WITH = 48 * 2**20


class Saver:
    def __init__(
        self, trainer: Trainer, folder: RunFolder, identity: dict[str, Any], up: Vector
    ) -> None:
        self._trainer, self._folder, self._identity, self._up = trainer, folder, identity, up
        self._last, self._cost = time.perf_counter(), 0.0
        self._lacked_memory = False
        # Never touched, so it takes only address space, which is what an allocation fails for.
        self._reserve: Tensor | None = torch.empty(_BYTES_TO_SAVE_WITH, dtype=torch.uint8)

    def with_up(self, model: Gaussians) -> Gaussians:
        return replace(model, up=self._up) if isinstance(model, Gaussians) else model

    def make_room(self) -> None:
        """After the last step."""
        self._reserve = None
        self._trainer.feed.close()

    def save_all(self) -> None:
        """The checkpoint goes first, since the model files can be made again from it."""
        trainer = self._trainer
        self._checkpoint()
        self._write_model()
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
        self._trainer.step.release()
        self._lacked_memory = True
        try:
            self.checkpoint_if_possible()
        except Exception as again:
            if not is_out_of_memory(again):
                raise
            log.warning("There is no memory left to save with. Any earlier checkpoint is intact.")

    def _write_model(self) -> None:
        trainer, folder, placement = self._trainer, self._folder, self._trainer.placement
        if not placement.table.columns:  # A field has no rows, and no PLY.
            write_model(trainer.model(), folder.model)
        elif isinstance(trainer.method, ReflectiveMethod):  # Baking needs the whole model.
            write_model(model := self.with_up(trainer.model()), folder.model)
            # A run that was stopped must not keep its user waiting.
            steps = int(_BAKING_SHARE * trainer.schedule.done) if trainer.schedule.is_over else 0
            write_model(baked_for(folder.ply, model, trainer.method.setup.scene, steps), folder.ply)
        elif placement.holds_all:
            write_model(model := self.with_up(trainer.model()), folder.model)
            write_model(for_format(model, folder.ply), folder.ply)
        else:
            for path, write in ((folder.ply, write_ply_parts), (folder.model, write_native_parts)):
                if placement.makes_way_for(path):
                    parts = map(trainer.finish, placement.parts())
                    first = for_format(self.with_up(next(parts)), path)  # It speaks for the file.
                    write(itertools.chain([first], parts), len(placement), path)

    def _checkpoint(self) -> None:
        trainer, started = self._trainer, time.perf_counter()
        schedule = trainer.schedule
        record = Record(
            trainer.step.state(),
            schedule.done,
            schedule.seconds,
            self._identity,
            recovered_at=schedule.recovered_at,
            lacked_memory=self._lacked_memory,
            began=schedule.began,
        )
        try:
            trainer.placement.write_checkpoint(self._folder.checkpoint, record)
        finally:
            self._last = time.perf_counter()
            self._cost = self._last - started


# A row of SH degree 3 with its moments.
_BYTES_PER_ROW = 3 * 4 * 59 + WORKING_BYTES_PER_ROW
_ROWS_KEPT, _FURTHER_DOWNSCALE, _CACHE_KEPT = 0.8, 1.5, 0.25
_MEGABYTE = 10**6


class OutOfMemory(RunFailed):
    """Its text says how to go on with less."""


def to_go_on(out: Path | None, config: Config, flags: Sequence[str], needs_python: bool) -> str:
    """`out` is None for a run that is a part of another, whose command the user knows."""
    if needs_python:  # No command can pass a user's functions.
        place = f"out={str(out)!r}, " if out else ""
        settings = f" and the settings {command_line(*flags)}" if flags else ""
        return f"To go on, repeat the call of splatkit.train with {place}resume=True{settings}"
    method = ["--method", config.method] if ":" in config.method and out else []
    words = command_line(*(["--out", out] if out else []), "--resume", *method, *flags)
    return f"To go on: splatkit train {words}" if out else f"To go on, add {words}"


def for_less_memory(
    config: Config, scene: Scene, trainer: Trainer, error: BaseException
) -> list[str]:
    """The flags that shrink what takes the most. `scene` has the size that was trained at."""
    if config.offload:
        name = "gpu_memory" if is_of_the_gpu(error) else "host_memory"
        peak = peak_bytes(choose_device(config.device if is_of_the_gpu(error) else "cpu"))
        limit = _ROWS_KEPT * min(peak, config.bytes_of(name) or peak)
        return [f"--{name.replace('_', '-')}", _size(limit)]
    rows, clock = len(trainer.placement), trainer.schedule.next_clock()
    pixels = max(view.camera.width * view.camera.height for view in scene.views)
    for_rows, for_pixels = rows * _BYTES_PER_ROW, pixels * STEP_BYTES_PER_PIXEL
    if config.method == "nerf":
        flags = ["--nerf.batch", str(max(1, config.nerf.batch // 2))]
    elif config.optimizer == "lm" and trainer.step.stride(clock).views > config.batch:
        flags = ["--optimizer", "adam"]
    elif for_rows > for_pixels:
        flags = ["--max-gaussians", str(max(1, int(_ROWS_KEPT * rows)))]
    else:
        flags = ["--downscale", f"{_FURTHER_DOWNSCALE * config.downscale:g}"]
    if (cached := trainer.feed.cache_bytes) > max(_MEGABYTE, 0.1 * (for_rows + for_pixels)):
        flags += ["--photo-cache", _size(_CACHE_KEPT * cached)]
    return flags


def _size(count: float) -> str:
    return f"{max(1, round(count / _MEGABYTE))}MB"
