"""An image of any size, as rows of raw pixels in a scratch file."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.errors import InputError
from splatkit.core.files import WriteError
from splatkit.formats.reading import reading

_BAND_ROWS = 256
_TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION_TAG = 274
_PHOTOMETRIC_TAG, _WHITE_IS_ZERO = 262, 0


class PixelRows:
    """`shape` is height, width and 1, 3 or 4 channels, and `dtype` uint8 or uint16."""

    def __init__(self, path: Path, scratch: Path) -> None:
        try:
            self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
            height = 0
            try:
                for band in _bands(path):
                    self._file.write(np.ascontiguousarray(band).data)
                    height += len(band)
                self._file.flush()
            except BaseException:
                self._file.close()
                raise
        except OSError as error:
            raise WriteError(scratch, error) from error
        self.shape, self.dtype = (height, *band.shape[1:]), band.dtype
        self.row_bytes = band[0].nbytes

    def read(self, first: int, count: int) -> np.ndarray:
        rows = np.empty((min(count, self.shape[0] - first), *self.shape[1:]), self.dtype)
        self._file.seek(first * self.row_bytes)
        self._file.readinto(rows.data.cast("B"))
        return rows

    def close(self) -> None:
        self._file.close()


def _bands(path: Path) -> Iterator[np.ndarray]:
    """From top to bottom. A TIFF is decoded as it goes; other formats have to be decoded whole."""
    with reading(path), path.open("rb") as file:
        is_tiff = file.read(4) in _TIFF_MAGICS
    try:
        yield from _tiff_bands(path) if is_tiff else _whole_bands(path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each decoder has errors of its own for a damaged file.
        remedy = "Pass a whole TIFF, PNG, JPEG or WebP image"
        raise InputError(path, f"cannot be decoded ({error})", remedy) from error


def _tiff_bands(path: Path) -> Iterator[np.ndarray]:
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if page.dtype is not None and (page.dtype.kind not in "bu" or page.dtype.itemsize > 2):
            remedy = "Convert it to unsigned numbers of 8 or 16 bits"
            kind = "floating-point" if page.dtype.kind == "f" else page.dtype
            raise InputError(path, f"holds {kind} numbers", remedy)
        if page.samplesperpixel > 4:
            cause = f"has {page.samplesperpixel} bands"
            raise InputError(path, cause, "Keep one, three or four of them")
        if not _streams(page):
            yield from _whole_bands(path)
            return
        height, width, channels = page.imagelength, page.imagewidth, page.samplesperpixel
        if page.is_contiguous:
            # It may be one strip, as tall as the image.
            stored = np.dtype(f"{file.byteorder}u{page.bitspersample // 8}")
            file.filehandle.seek(page.dataoffsets[0])
            for top in range(0, height, _BAND_ROWS):
                count = min(_BAND_ROWS, height - top) * width * channels
                yield file.filehandle.read_array(stored, count).reshape(-1, width, channels)
            return
        for data, (*_, top, left, _), shape in page.segments(maxworkers=1, buffersize=1 << 24):
            if left == 0:
                band = np.zeros((min(shape[1], height - top), width, channels), page.dtype)
            if data is not None:
                band[:, left : left + shape[2]] = data[0, : len(band), : width - left]
            if left + shape[2] >= width:
                yield band


def _streams(page: Any) -> bool:
    """Whether its numbers are plain grey or RGB, upright, and in a compression that we can undo."""
    import tifffile

    grey, rgb = tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB
    # GDAL calls bands grey unless they have 8 bits.
    plain = ((grey, 1), (grey, 3), (grey, 4), (rgb, 3), (rgb, 4))
    return (
        (page.photometric, page.samplesperpixel) in plain
        and page.bitspersample in (8, 16)
        and page.dtype.kind == "u"
        and (page.planarconfig == tifffile.PLANARCONFIG.CONTIG or page.samplesperpixel == 1)
        and page.imagedepth == 1
        and page.tags.valueof(_ORIENTATION_TAG, 1) == 1
        and page.compression in tifffile.TIFF.DECOMPRESSORS
    )


def _whole_bands(path: Path) -> Iterator[np.ndarray]:
    from PIL import Image, ImageOps

    # Pillow takes a very large image for an attack, but here it is the point.
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with Image.open(path) as image:
            is_negative = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode in ("F", "I") and image.format != "PNG":
                cause = "holds floating-point or 32-bit numbers"
                raise InputError(path, cause, "Convert it to 8 or 16 bits a channel")
            mode = "L" if image.mode in ("1", "L") else "RGB"
            mode = "RGBA" if image.has_transparency_data else mode
            for top in range(0, image.height, _BAND_ROWS):
                band = image.crop((0, top, image.width, min(top + _BAND_ROWS, image.height)))
                if band.mode.startswith("I"):
                    deep = np.asarray(band, np.uint16)[..., None]
                    yield ~deep if is_negative else deep  # Pillow turns only those of 8 bits.
                else:
                    yield np.atleast_3d(np.asarray(band.convert(mode)))
    finally:
        Image.MAX_IMAGE_PIXELS = limit
