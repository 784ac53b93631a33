"""What `splatkit view` was given, and who draws it: the browser, or this machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from splatkit.core.clip import is_clip
from splatkit.core.elastic import is_elastic
from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import Gaussians
from splatkit.core.reading import damaged, parsing, reading, relative_name
from splatkit.core.sizes import format_size
from splatkit.formats import read_model
from splatkit.formats.gltf import GltfFile

_PAGE_SUFFIXES = (".ply", ".splat", ".spz", ".sog", ".skz")
Mode = Literal["browser", "server"]
_BROWSER_METHODS = ("splats", "elastic", "dynamic")
_MOST_IN_BROWSER = 12_000_000  # About 2 GB of the browser's GPU memory.
_LARGEST_REMOTE_DOWNLOAD = 500e6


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


@dataclass(frozen=True)
class Choice:
    mode: Mode
    reason: str

    def __str__(self) -> str:
        where = "in the browser" if self.mode == "browser" else "on the server"
        return f"Drawing {where}, {self.reason}."


def choose_mode(exhibits: Sequence[Exhibit], asked: Mode | None, is_remote: bool) -> Choice:
    """`is_remote` says that the browser is probably on another machine."""
    browser_only = [exhibit for exhibit in exhibits if exhibit.model is None]
    models = models_of(exhibits)
    if asked == "server" and not models:
        raise InputError("--mode server", "needs a splat model", "Pass one, or leave out --mode")
    obstacle = _obstacle(exhibits, is_remote) if models else None
    if asked:
        choice = Choice(asked, "as --mode asks")
        if obstacle and asked == "browser":
            log.warning(f"The server would suit better, since {obstacle}.")
    elif obstacle:
        choice = Choice("server", f"since {obstacle}; --mode browser overrides this")
    elif models:
        count = sum(map(len, models))
        choice = Choice(
            "browser", f"since it can hold {count:,} Gaussians; --mode server overrides this"
        )
    else:
        choice = Choice("browser", "since there is no splat model for the server to draw")
    if choice.mode == "server" and browser_only:
        names = ", ".join(exhibit.name for exhibit in browser_only)
        log.warning(f"Leaving out {names}: only the browser shows meshes and ONNX graphs.")
    return choice


def _obstacle(exhibits: Sequence[Exhibit], is_remote: bool) -> str | None:
    models = models_of(exhibits)
    for model in models:
        if model.method not in _BROWSER_METHODS:
            return f"the browser cannot draw all of what the method {model.method} learns"
    if (count := sum(map(len, models))) > _MOST_IN_BROWSER:
        return f"{count:,} Gaussians are too many for most browsers"
    size = sum(exhibit.download_bytes for exhibit in exhibits)
    if is_remote and size > _LARGEST_REMOTE_DOWNLOAD:
        return f"a browser on another machine would first download {format_size(size)}"
    return None
