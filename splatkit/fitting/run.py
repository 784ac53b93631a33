"""A fit from start to finish."""

from __future__ import annotations

import dataclasses
import json
import math
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torch

from splatkit.core import memory
from splatkit.core.errors import InputError, log
from splatkit.core.files import write_text
from splatkit.core.images import write_png
from splatkit.core.reading import reading
from splatkit.fields.field import FittedField, Kind
from splatkit.fitting.image import ImageTarget, write_image
from splatkit.fitting.sdf import SdfTarget, write_surface
from splatkit.fitting.settings import FitSettings
from splatkit.fitting.target import FitMethod, NoPhotos, Target
from splatkit.fitting.volume import VolumeTarget, write_volume
from splatkit.formats import write_model
from splatkit.kernels.backend import choose_device, describe_device
from splatkit.kernels.cpu import repeatable_threads
from splatkit.kernels.errors import REPORT
from splatkit.placements.placement import Placement
from splatkit.training import reporting
from splatkit.training.field_run import require_room
from splatkit.training.field_step import FieldStep
from splatkit.training.loop import NotFinite, Trainer
from splatkit.training.run_folder import RunFolder
from splatkit.training.schedule import Schedule
from splatkit.training.signals import Interrupted, stop_requests

METRICS_VERSION = 1
TARGETS: dict[str, Any] = {"image": ImageTarget, "sdf": SdfTarget, "volume": VolumeTarget}
DECODERS: dict[str, Callable[[FittedField, Path], None]] = {
    "image": write_image,
    "sdf": write_surface,
    "volume": write_volume,
}
_FEWEST_STEPS = 1000


def fit(
    kind: Kind, source: Path, out: Path, settings: FitSettings, overwrite: bool = False
) -> dict[str, Any]:
    """Writes the model, its decoding, a picture and the metrics, which it also returns."""
    launched, device = time.perf_counter(), choose_device(settings.device)
    _check_paths(source, RunFolder(out), out / TARGETS[kind].decoded_name, overwrite)
    folder = RunFolder(out).for_run(resume=False, overwrite=overwrite)
    decoded = folder.path / TARGETS[kind].decoded_name
    with folder.locked(), closing(TARGETS[kind](source, device, out)) as target:
        # Another fit may have ended meanwhile.
        folder.check_free(resume=False, overwrite=overwrite)
        settings = _sized(settings, target, device)
        method = FitMethod(kind, target, settings, device)
        require_room([method.spec], device, "--grid")
        log.info(f"Fitting {source} with {describe_device(device)}, into {out}")
        model, schedule = _train(method, settings, device)
        seconds = schedule.now
        folder.clear()
        write_model(model, folder.model)
        if not schedule.is_over:
            raise Interrupted(f"Stopped at step {schedule.done:,}, and saved {folder.model}")
        errors, picture = target.assess(model, decoded)
        write_png(folder.preview, picture)
        metrics = errors | {
            "model_bytes": folder.model.stat().st_size,
            "steps": schedule.done,
            "train_seconds": seconds,
            "total_seconds": time.perf_counter() - launched,
            "peak_memory_bytes": memory.peak_bytes(device),
            "device": device.type,
            "hardware": describe_device(device),
        }
        record = {"version": METRICS_VERSION, **metrics, "settings": dataclasses.asdict(settings)}
        write_text(folder.metrics, json.dumps(record, indent=2) + "\n")
        folder.publish()
    return metrics


def _check_paths(source: Path, folder: RunFolder, decoded: Path, overwrite: bool) -> None:
    with reading(source), source.open("rb"):
        existing = folder.existing_files() + [decoded] * decoded.exists()
    if any(source.samefile(file) for file in existing):
        raise InputError(source, "would be replaced by the fit's own results", "Pass another --out")
    if existing and not overwrite:
        remedy = "Pass --overwrite to replace it, or another --out"
        raise InputError(folder.path, f"already holds {existing[0].name}", remedy)


def _sized(settings: FitSettings, target: Target, device: torch.device) -> FitSettings:
    on_gpu = device.type == "cuda"
    advice = target.advice(on_gpu)
    batch = settings.batch or min(max(advice.samples // _FEWEST_STEPS, 1024), 2**18)
    steps = 0 if settings.time_limit else math.ceil(advice.samples / batch)
    grid = settings.grid.sized(len(target.domain.origin), advice.resolution, advice.log2_rows)
    return dataclasses.replace(
        settings,
        steps=settings.steps or steps,
        batch=batch,
        rate=settings.rate or advice.rate,
        grid=grid,
    )


def _train(
    method: FitMethod, settings: FitSettings, device: torch.device
) -> tuple[FittedField, Schedule]:
    table = method.initial_table()
    schedule = Schedule(settings.steps, settings.time_limit, device=device)
    trainer = Trainer(FieldStep(method, Placement(table)), NoPhotos(), schedule)
    threads = repeatable_threads() if device.type == "cpu" else nullcontext()
    with threads, stop_requests() as should_stop, reporting.console_reporter() as report:
        try:
            for progress in trainer.run(should_stop):
                report(progress)
        except NotFinite as error:
            remedy = f"Nothing is saved. Pass a lower --rate. Otherwise: {REPORT}"
            raise NotFinite(f"{error}. {remedy}.") from None
    # The model is a copy, for which the moments make room.
    table.shared_state.clear()
    return method.model(table), schedule
