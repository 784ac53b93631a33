"""The smallest .skz: measure, prune, tune, round, and tune what is not yet rounded to make up."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from splatkit.compress.contribution import Sensitivity, measure_sensitivity, sampled
from splatkit.compress.parts import spatial_order
from splatkit.compress.pruning import most_important, next_count, rounds_between
from splatkit.compress.rate import (
    TUNED_ROW_BITS,
    UNTUNED_ROW_BITS,
    Encoder,
    column_steps,
    default_threshold,
    threshold_for,
    worth_keeping,
)
from splatkit.core.camera import Camera
from splatkit.core.errors import log
from splatkit.core.files import atomic_path
from splatkit.core.gaussians import Gaussians
from splatkit.exporting.tuning import tuning
from splatkit.exporting.views import RenderedView, evenly
from splatkit.formats.skz.values import with_sorted_axes
from splatkit.formats.skz.writer import storable
from splatkit.raster.blend import blend
from splatkit.raster.project import project
from splatkit.scenes import View
from splatkit.scenes.identity import seen_in

# Shares of the fine-tuning by which pruning is over, and at which rounding begins.
_PRUNED_BY, _ROUNDED_AT = 0.4, 0.85
_ROUNDED_LAST = ("opacity_logits", "sh0")
_CAMERAS_AGAIN = 48
_CAMERAS_FOR_FILL, _SPACING_FOR_FILL = 16, 8
_STEPS_PER_ROUND = {"cpu": 400, "cuda": 1000}
_VISITS_PER_RENDER = 2
# The views that nobody guessed lose more than those that the file was fitted to.
_MADE_UP_MARGIN = 1 / 8


def compress_skz(
    model: Gaussians,
    path: Path,
    views: Sequence[View],
    *,
    size: int | None = None,
    count: int | None = None,
    steps: int | None = None,
    made_up: bool = False,
) -> None:
    """Write a .skz that looks like `views`, whose cameras are in world coordinates.

    Args:
        size: the most bytes. Without it, the loss is about as much as is hard to see.
        count: exactly how many Gaussians to keep, if `size` allows it.
        steps: of fine-tuning, the only part that reads the views' photos. By default, the more
            is pruned, the more steps.
        made_up: whether the cameras only stand in for unknown ones.
    """
    model = storable(model, path).to(model.device)
    # The kernels skip runs of rows that are out of view.
    model = model[spatial_order(model.means)]
    photos = [view for view in views if not isinstance(view, RenderedView)]
    if photos and steps != 0:
        model = replace(model, seen=model.seen | seen_in(photos))
    cameras = [view.camera for view in views]
    log.info(f"Measuring {len(model):,} Gaussians from {len(cameras)} cameras.")
    sensitivity = measure_sensitivity(model, cameras)
    sensitivity = sensitivity.evened(model) if made_up else sensitivity
    # All of the error falls on the pixels where something is drawn.
    error_share = _filled_share(model, cameras) * (_MADE_UP_MARGIN if made_up else 1)
    row_bits = UNTUNED_ROW_BITS if steps == 0 else TUNED_ROW_BITS
    price = usual_price = default_threshold(sensitivity, error_share) / row_bits

    def wanted() -> int:
        nonlocal price
        if size is not None:
            encoder = _sorted(model, sensitivity)
            encoder = encoder if count is None else encoder.strongest(count)
            price = encoder.estimated_price(size, price, row_bits if count is None else 0)
        return count or worth_keeping(sensitivity, row_bits * price)

    with ExitStack() as stack:
        tuner, target = None, wanted()
        rounds = rounds_between(len(model), target)
        # The more is pruned, the farther the rest have to move, however finely they are stored.
        pace = max(price, usual_price, threshold_for(sensitivity, target) / row_bits)
        if steps is None:  # Or some part would be pruned, and no step would make up for it.
            visits = len(views) * (1 if photos else _VISITS_PER_RENDER)
            steps = rounds * max(_STEPS_PER_ROUND[model.device.type], visits)
        for done in range(1, rounds + 1):
            rows = most_important(
                sensitivity.importance, next_count(len(model), target, rounds - done + 1)
            )
            model, sensitivity = model[rows], sensitivity[rows]
            if tuner is not None:
                tuner.keep(rows)
            elif steps:
                log.info(f"Fine-tuning for {steps:,} steps, to make up for compression (--steps).")
                tuner = stack.enter_context(tuning(model, views, steps))
            if tuner is not None:
                share = _ROUNDED_AT if done == rounds else _PRUNED_BY * done / (rounds - 1)
                model = tuner.advance(share, column_steps(model, sensitivity, pace), _ROUNDED_AT)
            if made_up and done < rounds:  # A sample of them would prune unevenly.
                sensitivity = measure_sensitivity(model, cameras).evened(model)
            elif steps or rounds > 1:
                sensitivity = _measured_again(model, sensitivity, cameras, done)
            target = wanted() if done < rounds else target

        encoder = _sorted(model, sensitivity)
        # Tuning through the rounding may add a few bytes.
        encoding = encoder.encoded_within(size and int(0.998 * size), price)
        if tuner is not None:
            model, precision, _ = encoding
            tuner.hold(precision.rounded(model), free=_ROUNDED_LAST)
            tuned = tuner.advance(1.0, column_steps(model, encoder.sensitivity, pace))
            model = replace(model, opacity_logits=tuned.opacity_logits, sh0=tuned.sh0)
            encoding = encoder.encode_as(model, precision)
    content = encoder.fitted(encoding, size)
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def _filled_share(model: Gaussians, cameras: Sequence[Camera]) -> float:
    some = evenly(cameras, _CAMERAS_FOR_FILL)
    views = (sampled(project(model, camera, sh_degree=0), _SPACING_FOR_FILL) for camera in some)
    return statistics.fmean(blend(splats).alpha.mean().item() for splats in views)


def _measured_again(
    model: Gaussians, before: Sensitivity, cameras: Sequence[Camera], phase: int
) -> Sensitivity:
    """From some of the cameras. The earlier measurement speaks for what those do not see."""
    some = evenly(cameras, max(_CAMERAS_AGAIN, len(cameras) // 4), phase)
    share_before = 0.0 if len(some) == len(cameras) else 0.4
    return measure_sensitivity(model, some).mixed(before, share_before)


def _sorted(model: Gaussians, sensitivity: Sensitivity) -> Encoder:
    if model.extras or model.shared:
        return Encoder(model, sensitivity)
    order = model.log_scales.argsort(dim=1, descending=True, stable=True)
    by_size = sensitivity.log_scales.gather(1, order)
    return Encoder(with_sorted_axes(model), replace(sensitivity, log_scales=by_size))
