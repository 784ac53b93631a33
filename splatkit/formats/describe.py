"""What `splatkit info` says of a model's file. Only a calibrated or a neural one needs torch."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.columns import StoredModel
from splatkit.core.elastic import with_ranks
from splatkit.core.survey import Similarity, Survey
from splatkit.core.terminal import Progress
from splatkit.formats.dispatch import levels_of, read_field, restored, stored_parts
from splatkit.formats.packing import as_stored
from splatkit.formats.survey_file import read_survey, with_survey


def describe_model(path: Path) -> dict[str, Any]:
    if (field := read_field(path)) is not None:
        from splatkit.formats.field_file import describe_field

        return {"path": str(path)} | describe_field(field)
    levels, parts = levels_of(path), stored_parts(path)
    first, beside = with_ranks(next(parts)), read_survey(path)
    model, progress = _as_measured(first, beside), Progress("Reading Gaussians", sum(levels[:1]))
    count, broken, corners = 0, 0, []
    for part in itertools.chain([model], (_as_measured(part, beside) for part in parts)):
        axes = part.means.T.compress(part.finite_rows(), 1)
        count, broken = count + len(part), broken + len(part) - axes.shape[1]
        if axes.size:
            shift = np.subtract(part.offset, model.offset).astype(np.float32)
            corners += [axes.min(1) + shift, axes.max(1) + shift]
        progress.advance(len(part))
    return {
        "path": str(path),
        "method": model.method,
        "gaussians": count,
        **({"levels": levels} if levels else {}),
        "sh_degree": model.sh_degree,
        "antialiased": model.antialiased,
        "background": list(model.background),
        "offset": list(model.offset),
        "crs": model.crs or None,
        "up": model.up and list(model.up),
        "bounds": [end(corners, 0).tolist() for end in (np.min, np.max)] if corners else None,
        **with_survey(first, beside).survey.describe(),
        "extra_columns": list(model.extras),
        "warnings": [f"{broken:,} Gaussians hold NaN or infinity."] if broken else [],
    }


@np.errstate(all="ignore")
def _as_measured(stored: StoredModel, beside: Survey | None) -> StoredModel:
    """With its centres and its up in the coordinates that a user measures in."""
    if stored.baked or with_survey(stored, beside).survey.calibration:
        from splatkit.core.transforms import calibrated

        return as_stored(calibrated(restored(stored, beside)))
    if not stored.turn:
        return stored
    turn = Similarity(rotation=stored.turn).axes.round(14)
    up = stored.up and tuple(
        ((stored.up @ turn / np.linalg.norm(stored.up)).round(12) + 0).tolist()
    )
    return replace(stored, means=(stored.means @ turn).astype(np.float32), up=up)
