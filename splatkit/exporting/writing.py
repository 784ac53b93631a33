"""Writing any model format within a budget."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from splatkit.compress.pruning import prune, ranking, say_pruned
from splatkit.compress.rate import largest_within
from splatkit.compress.sog import write_sog_for_cameras
from splatkit.core import clip, elastic
from splatkit.core.errors import log
from splatkit.core.files import atomic_path, partial_path
from splatkit.core.gaussians import Gaussians
from splatkit.core.sizes import format_size, too_small
from splatkit.core.transforms import turned
from splatkit.exporting.edits import EditedModel
from splatkit.exporting.options import Budget
from splatkit.exporting.skz import compress_skz
from splatkit.formats import write_model, write_spz
from splatkit.formats.dispatch import OWN_SUFFIXES
from splatkit.methods.drawing import as_plain_splats, for_format

_WINDOW = 0.05


def write_within(edited: EditedModel, path: Path, budget: Budget, spz_version: int | None) -> None:
    model, size = for_format(edited.model, path), budget.most_bytes()
    if not (model.extras or model.shared):
        model = as_plain_splats(model, path)  # It is measured and tuned as such.
    count, is_skz = budget.count(len(model)), path.suffix.lower() == ".skz"
    if count is not None:
        say_pruned(count, len(model))
    if is_skz and budget.size is not None:
        # Tuning and rounding reach a size at less cost than leaving rows out does.
        model = elastic.ordinary(model)
    # Renders of the standard columns say nothing of a method's own, so such a model is not tuned.
    is_standard = not (model.extras or model.shared)
    is_final = elastic.is_elastic(model) or clip.is_clip(model)
    is_final |= edited.is_subset and size is None
    if is_skz and not is_final and (is_standard or size or count):
        steps = budget.steps if is_standard else 0
        is_cut = size or count or model.sh_degree < edited.original.sh_degree
        if steps is None and edited.needs_made_up_cameras and not is_cut:
            steps = 0  # Too little is lost for guessed views to win anything back.
        views, made_up = edited.fitted_views(tuned=steps != 0), edited.needs_made_up_cameras
        compress_skz(model, path, views, size=size, count=count, steps=steps, made_up=made_up)
    else:
        if count is not None:
            model = prune(model, edited.cameras, count, made_up=edited.needs_made_up_cameras)
        write = functools.partial(_write, edited, spz_version=spz_version)
        if size is None:
            write(model, path)
        else:
            _write_pruned_to_size(edited, write, model, path, size, budget.size_flag)
    if size is not None and path.stat().st_size < (1 - _WINDOW) * size:
        log.info(f"The model needs no more than {format_size(path.stat().st_size)}.")


def _write(edited: EditedModel, model: Gaussians, path: Path, spz_version: int | None) -> None:
    if path.suffix.lower() == ".sog" and edited.scene is not None:
        write_sog_for_cameras(model, path, edited.cameras, edited.turn)
    elif spz_version:
        write_spz(turned(model, edited.turn), path, spz_version)
    elif path.suffix.lower() in OWN_SUFFIXES:
        write_model(model, path)
    else:
        write_model(turned(model, edited.turn), path)


def _write_pruned_to_size(
    edited: EditedModel,
    write: Callable[[Gaussians, Path], None],
    model: Gaussians,
    path: Path,
    size: int,
    flag: str,
) -> None:
    """The other formats have fixed steps, so only the number of rows can give."""
    with atomic_path(path) as partial, partial_path(path.parent) as folder:
        remarks: dict[int, list[logging.LogRecord]] = {}

        def trial_path(count: int) -> Path:
            return folder / str(count) / path.name

        @functools.cache
        def trial(count: int) -> int:
            if elastic.is_elastic(model):
                rows = elastic.subset(model, count)
            else:
                rows = model if count == len(model) else model[order[:count].sort().values]
            with _held_back() as remarks[count]:
                write(rows, trial_path(count))
            return trial_path(count).stat().st_size

        count = len(model)
        if trial(count) > size:
            guess = max(1, round(count * size / trial(count)))
            if not elastic.is_elastic(model):
                order = ranking(model, edited.cameras, guess, made_up=edited.needs_made_up_cameras)
            found = largest_within(
                lambda rows: trial(round(rows)),
                size,
                start=0.98 * guess,
                bounds=(1, count),
                power=1,
                tolerance=_WINDOW,
            )
            if trial(count := round(found)) > size:
                raise too_small(flag, size, trial(count))
            if not elastic.is_elastic(model):
                say_pruned(count, len(model))
        trial_path(count).replace(partial)
        for remark in remarks[count]:
            log.log(remark.levelno, remark.getMessage().replace(str(trial_path(count)), str(path)))


@contextmanager
def _held_back() -> Iterator[list[logging.LogRecord]]:
    """Collects the log, since only the remarks on the trial that is kept are of interest."""
    records: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        records.append(record)
        return False

    log.addFilter(hold)
    try:
        yield records
    finally:
        log.removeFilter(hold)
