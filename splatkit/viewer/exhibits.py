"""What `splatkit view` was given, and who draws it: the browser, or this machine."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from splatkit.core.clip import is_clip
from splatkit.core.elastic import is_elastic
from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import Gaussians
from splatkit.core.reading import damaged, parsing, reading, relative_name
from splatkit.core.sizes import format_size
from splatkit.formats import read_model
from splatkit.formats.gltf import GltfFile
from splatkit.formats.sog.bundle import LOD_META
from splatkit.viewer.streams import files_of_stream

_PAGE_SUFFIXES = (".ply", ".splat", ".ksplat", ".spz", ".sog", ".skz")
_SITE = re.compile(r"(https?://[a-z0-9.-]+(:[0-9]+)?)/.", re.IGNORECASE | re.ASCII)
Mode = Literal["browser", "server"]
_BROWSER_METHODS = ("splats", "elastic", "dynamic")
MOST_IN_BROWSER = 12_000_000  # About 2 GB of the browser's GPU memory.
_LARGEST_REMOTE_DOWNLOAD = 500e6


@dataclass(frozen=True, eq=False)
class Exhibit:
    """One thing to show.

    Attributes:
        path: as the user gave it.
        model: None for what only the browser's page shows: a mesh, an ONNX graph, or a streamed
            scene that is not loaded.
        file: what the page can read of it, if anything.
        companions: the files that `file` names, by their paths from it.
        url: where the page gets it, if not from this machine.
    """

    path: Path
    model: Gaussians | None
    file: Path | None
    companions: dict[str, Path] = field(default_factory=dict)
    url: str | None = None

    @property
    def name(self) -> str:
        path = self.path.parent if self.path.name == LOD_META else self.path
        return path.name or path.resolve().name

    @property
    def is_streamed(self) -> bool:
        return (self.file or self.path).name == LOD_META

    @property
    def site(self) -> str | None:
        found = _SITE.match(self.url or "")
        return found[1] if found else None

    def streamed_from(self, index: Path) -> Exhibit:
        return replace(self, file=index, companions=files_of_stream(index))

    @property
    def download_bytes(self) -> int:
        if self.file is None and self.model is not None:
            return sum(column.nbytes for column in self.model.columns().values())
        return sum(file.stat().st_size for file in (self.file, *self.companions.values()) if file)


def open_exhibit(path: Path) -> Exhibit:
    """Models are read in full, so that a damaged one is refused before anything is served."""
    suffix = path.suffix.lower()
    if index := index_of_stream(path):
        return Exhibit(path, None, None).streamed_from(index)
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


def index_of_stream(path: Path) -> Path | None:
    """A run that was exported into its own folder is still a run."""
    if path.name == LOD_META:
        return path
    is_stream = (path / LOD_META).is_file() and not (path / "model.safetensors").exists()
    return path / LOD_META if is_stream else None


def linked_exhibit(url: str) -> Exhibit:
    """Only the browser contacts that host."""
    if not _SITE.match(url):
        raise InputError(url, "is not the address of a file", "Write it as https://HOST/PATH")
    return Exhibit(Path(unquote(urlsplit(url).path)), None, None, url=url)


def can_be_streamed(model: Gaussians) -> bool:
    return model.method in _BROWSER_METHODS and not is_clip(model)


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
        cause = "needs a splat model that is not streamed"
        raise InputError("--mode server", cause, "Pass one, or leave out --mode")
    obstacle = _obstacle(exhibits, is_remote) if models else None
    if asked:
        choice = Choice(asked, "as --mode asks")
        if obstacle and asked == "browser":
            log.warning(f"Leaving out --mode would suit better, since {obstacle}.")
    elif obstacle:
        choice = Choice("server", f"since {obstacle}; --mode browser overrides this")
    elif any(exhibit.is_streamed for exhibit in exhibits):
        choice = Choice("browser", "which streams the detail that is in view")
    elif models:
        count = sum(map(len, models))
        choice = Choice(
            "browser", f"since it can hold {count:,} Gaussians; --mode server overrides this"
        )
    else:
        choice = Choice("browser", "since there is no splat model for the server to draw")
    if choice.mode == "server" and browser_only:
        names = ", ".join(exhibit.name for exhibit in browser_only)
        log.warning(f"Leaving out {names}: only the browser shows meshes, graphs and streams.")
    return choice


def _obstacle(exhibits: Sequence[Exhibit], is_remote: bool) -> str | None:
    models = models_of(exhibits)
    for model in models:
        if model.method not in _BROWSER_METHODS:
            return f"the browser cannot draw all of what the method {model.method} learns"
    return _excess([exhibit for exhibit in exhibits if not exhibit.is_streamed], is_remote)


def too_large_to_send(exhibits: Sequence[Exhibit], is_remote: bool) -> list[Exhibit]:
    """The largest models, which are to be streamed so that the browser can have the rest whole."""
    whole = [exhibit for exhibit in exhibits if not exhibit.is_streamed]
    models = [each for each in whole if each.model is not None and can_be_streamed(each.model)]
    chosen = []
    for exhibit in sorted(models, key=lambda each: -each.download_bytes):
        if _excess(whole, is_remote):
            whole.remove(exhibit)
            chosen.append(exhibit)
    return [] if _obstacle(whole, is_remote) else chosen


def _excess(exhibits: Sequence[Exhibit], is_remote: bool) -> str | None:
    if (count := sum(map(len, models_of(exhibits)))) > MOST_IN_BROWSER:
        return f"{count:,} Gaussians are too many for most browsers"
    size = sum(exhibit.download_bytes for exhibit in exhibits)
    if is_remote and size > _LARGEST_REMOTE_DOWNLOAD:
        return f"a browser on another machine would first download {format_size(size)}"
    return None
