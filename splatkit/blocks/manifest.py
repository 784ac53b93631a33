"""blocks.json, which says what a blocked model is made of. Replacing it is the one atomic step."""

from __future__ import annotations

import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.blocks.partition import Cells, Ground
from splatkit.core.errors import InputError
from splatkit.core.files import write_text
from splatkit.core.gaussians import Vector
from splatkit.scenes.text import read_record, reading
from splatkit.training.run_folder import RunFolder

VERSION = 1
_FOLDER = re.compile(r"\d+(-update-\d+)?")


@dataclass(frozen=True)
class Update:
    """Photos that were added later.

    Attributes:
        capture: a posed capture in the model's coordinates, absolute or relative to the model.
        options: how to read it, as `SceneOptions`.
    """

    capture: str
    options: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Manifest:
    """`cells` are in local coordinates, which are the input's less `offset`.

    Attributes:
        folders: of each block's own run, inside the run folder's `blocks`.
        alignments: by folder, the similarity [4, 4] that aligns a block whose poses were refined.
        is_trimmed: whether the blocks have lost what lies beyond their cells' margins.
    """

    cells: Cells
    offset: Vector
    folders: tuple[str, ...]
    updates: tuple[Update, ...] = ()
    alignments: dict[str, np.ndarray] = field(default_factory=dict)
    is_trimmed: bool = False

    @classmethod
    def read(cls, model: Path) -> Manifest:
        path = RunFolder(model).manifest
        stored = read_record(path)
        with reading(path):
            if stored["version"] != VERSION:
                raise InputError(path, f"has version {stored['version']!r:.20}", "Update splatkit")
            blocks = stored["blocks"]
            centres = np.array([block["centre"] for block in blocks], np.float64).reshape(-1, 2)
            folders = tuple(block["folder"] for block in blocks)
            if not (folders and all(map(_FOLDER.fullmatch, folders))):
                raise ValueError("its blocks are not folders of this model")
            x, y, z = map(float, stored["offset"])
            ground = Ground.from_json(stored["ground"])
            alignments = {
                str(name): np.array(matrix, np.float64).reshape(4, 4)
                for name, matrix in dict(stored.get("alignments", {})).items()
            }
            numbers = [np.array([x, y, z, ground.distance]), centres, ground.axes]
            if not all(np.isfinite(each).all() for each in [*numbers, *alignments.values()]):
                raise ValueError("it has a number that is not finite")
            updates = tuple(
                Update(str(u["capture"]), dict(u["options"])) for u in stored["updates"]
            )
            is_trimmed = bool(stored.get("trimmed"))
            return cls(Cells(ground, centres), (x, y, z), folders, updates, alignments, is_trimmed)

    def write_file(self, path: Path) -> None:
        pairs = zip(self.folders, self.cells.centres.tolist(), strict=True)
        stored = {
            "version": VERSION,
            "offset": list(self.offset),
            "ground": self.cells.ground.to_json(),
            "blocks": [{"folder": folder, "centre": centre} for folder, centre in pairs],
            "updates": [vars(update) for update in self.updates],
            "alignments": {name: matrix.tolist() for name, matrix in self.alignments.items()},
            "trimmed": self.is_trimmed,
        }
        write_text(path, json.dumps(stored, indent=1) + "\n")

    def folder_of(self, model: Path, block: int) -> Path:
        return RunFolder(model).blocks / self.folders[block]

    def remove_unlisted(self, model: RunFolder) -> None:
        for path in model.blocks.iterdir():
            if _FOLDER.fullmatch(path.name) and path.name not in self.folders:
                shutil.rmtree(path, ignore_errors=True)


def folder_name(block: int, update: int = 0) -> str:
    return f"{block:03}" + f"-update-{update}" * bool(update)
