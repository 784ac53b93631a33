"""What `splatkit view` was given: models, and the meshes and ONNX graphs to show with them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from splatkit.core.clip import is_clip
from splatkit.core.elastic import is_elastic
from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.formats import read_model
from splatkit.formats.gltf_file import GltfFile
from splatkit.formats.reading import damaged, parsing, reading, relative_name

_PAGE_SUFFIXES = (".ply", ".splat", ".spz", ".sog", ".skz")


@dataclass(frozen=True, eq=False)
class Exhibit:
    """One thing to show.

    Attributes:
        path: as the user gave it.
        model: None for a mesh or an ONNX graph, which only the browser's page shows.
        file: what the page can read of it, if anything.
        companions: the files that `file` names, by their paths from it.
    """

    path: Path
    model: Gaussians | None
    file: Path | None
    companions: dict[str, Path] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.name or self.path.resolve().name

    @property
    def download_bytes(self) -> int:
        if self.file is None and self.model is not None:
            return sum(column.nbytes for column in self.model.columns().values())
        return sum(file.stat().st_size for file in (self.file, *self.companions.values()) if file)


def open_exhibit(path: Path) -> Exhibit:
    """Models are read in full, so that a damaged one is refused before anything is served."""
    suffix = path.suffix.lower()
    if path.is_dir():
        model, ply = read_model(path), path / "scene.ply"
        fits = page_suffix(model) == ".ply" and _is_current(ply, path / "model.safetensors")
        return Exhibit(path, model, ply if fits else None)
    with reading(path):
        if suffix == ".onnx":
            with path.open("rb") as file:
                if not file.read(1):
                    raise damaged(path, "it is empty")
            return Exhibit(path, None, path)
        if suffix in (".glb", ".gltf") and (mesh := _mesh(path)):
            return mesh
    return Exhibit(path, read_model(path), path if suffix in _PAGE_SUFFIXES else None)


def page_suffix(model: Gaussians | None) -> str:
    """The format in which the page gets all that it can show of a model."""
    return ".skz" if model is not None and (is_elastic(model) or is_clip(model)) else ".ply"


def models_of(exhibits: Sequence[Exhibit]) -> list[Gaussians]:
    return [exhibit.model for exhibit in exhibits if exhibit.model is not None]


def _is_current(ply: Path, model: Path) -> bool:
    """A run writes the two together. Where it was cut short between them, the PLY is older."""
    return ply.is_file() and model.is_file() and ply.stat().st_mtime >= model.stat().st_mtime


def _mesh(path: Path) -> Exhibit | None:
    """None for a glTF file of Gaussians."""
    with parsing(path, "glTF description"):
        document = GltfFile(path).document
        if any("gaussian_splatting" in name for name in document.get("extensionsUsed", [])):
            return None
        uris = [
            each.get("uri") for kind in ("buffers", "images") for each in document.get(kind, [])
        ]
        names = [relative_name(path, unquote(u)) for u in uris if u and not u.startswith("data:")]
    for name in names:
        if not (path.parent / name).is_file():
            raise InputError(path, f"needs the file {name}", "Put that file beside it")
    return Exhibit(path, None, path, {str(name): path.parent / name for name in names})
