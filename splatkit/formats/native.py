"""model.safetensors: splatkit's own model file, which keeps everything exactly."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from splatkit.core.columns import STANDARD_COLUMNS, Columns, StoredModel
from splatkit.core.elastic import without_ranks
from splatkit.core.reading import damaged
from splatkit.core.seen import Seen
from splatkit.core.vignette import Vignette
from splatkit.formats.comments import from_comments, place_comments
from splatkit.formats.tensor_file import TensorFile, as_tensor, write_tensor_parts

if TYPE_CHECKING:
    from torch import Tensor

    from splatkit.core.gaussians import Gaussians


_KIND, _VERSION = "model", 1
_GROUPS = ("extras", "shared")


def write_native(model: Gaussians, path: Path) -> None:
    write_native_parts([without_ranks(model)], len(model), path)


def write_native_parts(parts: Iterable[Gaussians], rows: int, path: Path) -> None:
    """A model of `rows` rows, in one or more parts. All but the rows is taken from the first."""
    parts = iter(parts)
    model = next(parts)
    metadata = {
        "antialiased": bool(model.antialiased),
        "offset": [float(value) for value in model.offset],
        "background": [float(value) for value in model.background],
        "method": model.method,
    }
    if model.seen:
        metadata["seen"] = model.seen.to_lines()
    if model.vignettes:
        metadata["vignettes"] = [list(vignette) for vignette in model.vignettes]
    if place := place_comments(model):
        metadata["comments"] = place
    tensors = map(_tensors, itertools.chain([model], parts))
    write_tensor_parts(path, _KIND, _VERSION, rows, tensors, metadata)


def _tensors(model: Gaussians) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    columns = {name: getattr(model, name) for name in STANDARD_COLUMNS}
    columns |= {f"extras/{name}": tensor for name, tensor in model.extras.items()}
    return columns, {f"shared/{name}": tensor for name, tensor in model.shared.items()}


def read_native(path: Path) -> StoredModel:
    with closing(TensorFile(path, _KIND, _VERSION)) as file:
        return _model(path, {name: file.read_array(name) for name in file.shapes}, file.metadata)


def count_native_rows(path: Path) -> int:
    with closing(TensorFile(path, _KIND, _VERSION)) as file:
        return len(_model(path, file.shapes, file.metadata))


def read_native_parts(path: Path, rows: int) -> Iterator[StoredModel]:
    """The model in one or more parts of at most `rows` rows."""
    with closing(TensorFile(path, _KIND, _VERSION)) as file:
        shared = {name: file.read_array(name) for name in file.shapes if name.startswith("shared/")}
        for start in range(0, max(1, len(_model(path, file.shapes, file.metadata))), rows):
            part = slice(start, start + rows)
            columns = {
                name: file.read_array(name, part) for name in file.shapes if name not in shared
            }
            yield _model(path, columns | shared, file.metadata)


def _model(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, Any]) -> StoredModel:
    extras, shared = (
        {
            name.removeprefix(f"{group}/"): tensor
            for name, tensor in tensors.items()
            if name.startswith(f"{group}/")
        }
        for group in _GROUPS
    )
    try:
        attributes: dict[str, Any] = from_comments(path, metadata.get("comments", ())) | {
            "antialiased": metadata["antialiased"],
            "offset": tuple(metadata["offset"]),
            "background": tuple(metadata["background"]),
            "method": metadata["method"],
            "seen": Seen.from_lines(metadata.get("seen", ())),
            "vignettes": tuple(Vignette(*map(float, v)) for v in metadata.get("vignettes", ())),
        }
        columns = (_as_float32(tensors[name]) for name in STANDARD_COLUMNS)
        return Columns(*columns, extras=extras, shared=shared, **attributes)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"the model in it is incomplete ({error})") from error


def _as_float32(column: np.ndarray) -> np.ndarray:
    return column if column.dtype == np.float32 else as_tensor(column.copy()).float().numpy()
