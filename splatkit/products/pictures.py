"""Files for rendered views: their names, and float depth maps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np
from torch import Tensor

from splatkit.core.files import WriteError, atomic_path, partial_path
from splatkit.scenes.finder import is_photo


@contextmanager
def replacing_together(folder: Path, names: Sequence[Path]) -> Iterator[Path]:
    """Yield where to write `names`. Earlier pictures in `folder` stay until all new ones exist."""
    if not any((folder / name).exists() for name in names):
        yield folder
        return
    try:
        with partial_path(folder) as staging:
            yield staging
            for file in [path for path in staging.rglob("*") if path.is_file()]:
                target = folder / file.relative_to(staging)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
    except OSError as error:
        raise WriteError(folder, error) from error


def write_depth(picture: Path, depth: Tensor) -> None:
    """Write NAME.depth.npy beside the picture NAME.png."""
    with atomic_path(picture.with_suffix(".depth.npy")) as partial:
        np.save(partial, depth.cpu().contiguous().numpy())


def picture_names(photo_names: Sequence[str], suffixes: Sequence[str] = ()) -> list[Path]:
    """Distinct names that stay inside the output folder, whatever the photos are called.

    They end in .png, or each in its own of `suffixes`. No two differ in the suffix alone.
    """
    names, seen = [], Counter[str]()
    for photo, suffix in zip(photo_names, suffixes or [".png"] * len(photo_names), strict=True):
        parts = [part.replace(":", "_") for part in PurePosixPath(photo).parts if part.strip("./")]
        path = PurePosixPath(*parts or ["photo"])
        stem = str(path.with_suffix("") if is_photo(path.name) else path)
        while count := seen[stem.lower()]:
            seen[stem.lower()] += 1
            stem = f"{stem}-{count + 1}"
        seen[stem.lower()] += 1
        names.append(Path(stem + suffix))
    return names
