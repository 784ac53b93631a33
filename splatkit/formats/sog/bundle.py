"""Where a SOG's files live: a ZIP archive, or a folder. Either holds JSON and WebP images."""

import io
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from splatkit.core.errors import InputError
from splatkit.core.files import WriteError, atomic_path
from splatkit.core.reading import damaged, parse_json, relative_name

ZIP_MAGIC = b"PK\x03\x04"
META, LOD_META = "meta.json", "lod-meta.json"
_JSON_LIMIT = 1 << 26
_SPARE_PIXELS = 1 << 20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError)


@dataclass(frozen=True)
class Bundle:
    """The JSON file `entry`, and the files that it names. `path` is what the user gave."""

    path: Path
    entry: PurePosixPath
    archive: zipfile.ZipFile | None

    def beside(self, name: str) -> "Bundle":
        return replace(self, entry=self.entry.parent / relative_name(self.path, name))

    def size(self) -> int:
        """The bytes that the entry takes on disk."""
        if self.archive is None:
            return (self.path.parent / self.entry).stat().st_size
        return min(self._member(self.archive).compress_size, self.path.stat().st_size)

    def json(self) -> dict[str, Any]:
        return parse_json(self._bytes(_JSON_LIMIT))

    def image(self, least_pixels: int, most_pixels: int | None = None) -> np.ndarray:
        """The entry as RGBA bytes [height, width, 4]. Its size is checked before it is decoded."""
        from PIL import Image

        most_pixels = most_pixels or 4 * least_pixels + _SPARE_PIXELS
        content = io.BytesIO(self._bytes(5 * most_pixels))
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(content, formats=["WEBP", "PNG"])
            if not least_pixels <= image.width * image.height <= most_pixels:
                cause = f"{self.entry} is {image.width}x{image.height} pixels"
                raise damaged(self.path, f"{cause}, where {least_pixels:,} are needed")
            return np.asarray(image.convert("RGBA"))
        except (OSError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
            raise damaged(self.path, f"{self.entry} is not a whole WebP image") from error

    def _bytes(self, limit: int) -> bytes:
        size = self._member(self.archive).file_size if self.archive else self.size()
        if size > limit:
            raise damaged(self.path, f"{self.entry} is implausibly large ({size:,} bytes)")
        if self.archive is None:
            return (self.path.parent / self.entry).read_bytes()
        with self.archive.open(self._member(self.archive)) as file:
            return file.read(size + 1)  # Without a length, zipfile inflates all there is.

    def _member(self, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
        try:
            member = archive.getinfo(str(self.entry))
        except KeyError:
            raise damaged(self.path, f"it lacks {self.entry}") from None
        is_plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if member.flag_bits & 1 or not is_plain:
            cause = "is encrypted or uses an unusual compression method"
            raise InputError(self.path, cause, "Unpack it and pass the folder")
        return member


@contextmanager
def open_bundle(path: Path) -> Iterator[Bundle]:
    """Open a ZIP archive, or the JSON file of a loose SOG."""
    with path.open("rb") as file, ExitStack() as stack:
        if file.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
            yield Bundle(path, PurePosixPath(path.name), None)
            return
        try:
            archive = stack.enter_context(zipfile.ZipFile(file))
            entry = find_description(archive)
            if entry is None:
                cause = f"is a ZIP archive with no {META}, so it is not a SOG"
                raise InputError(path, cause, "Unpack it and pass the model inside")
            yield Bundle(path, entry, archive)
        except _ZIP_ERRORS as error:
            raise damaged(path, f"it is not a whole ZIP archive ({error})") from error


def find_description(archive: zipfile.ZipFile) -> PurePosixPath | None:
    """The topmost description. People often zip the folder instead of its files."""
    names = [PurePosixPath(name) for name in archive.namelist()]
    found = [name for name in names if name.name in (META, LOD_META)]
    return min(found, key=lambda name: len(name.parts), default=None)


def encode_image(pixels: np.ndarray, smooth: bool = False) -> bytes:
    """Bytes [height, width, 3 or 4] as lossless WebP that keeps the colours under alpha 0.

    The search for the best predictors takes five times as long, and pays only in `smooth` images.
    """
    from PIL import Image

    content, effort = io.BytesIO(), {"quality": 75, "method": 4 if smooth else 1}
    Image.fromarray(pixels).save(content, "WEBP", lossless=True, exact=True, **effort)
    return content.getvalue()


def write_bundle(path: Path, files: Mapping[str, bytes]) -> None:
    """Write one ZIP archive, atomically, with no dates in it so that equal content is equal."""
    with atomic_path(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, content in files.items():
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = 3, 0o644 << 16
            archive.writestr(member, content)


def write_folder(folder: Path, files: Mapping[str, bytes]) -> int:
    """Write the files loose, and return their size."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return sum((folder / name).write_bytes(content) for name, content in files.items())
    except OSError as error:
        raise WriteError(folder, error) from error
