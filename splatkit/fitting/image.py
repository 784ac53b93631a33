"""An image as a field. Neither the image nor its decoding has to fit in memory."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.core.files import WriteError, atomic_path
from splatkit.core.images import psnr
from splatkit.core.reading import reading
from splatkit.fields.field import Domain, FittedField
from splatkit.fitting.target import Advice, Sweep, integers

_BAND_ROWS = 256
_TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION_TAG = 274
_PHOTOMETRIC_TAG, _WHITE_IS_ZERO = 262, 0
_RESIDENT_BYTES = 320 * 2**20
# Pixels that are read from the scratch file for each one that is trained on.
_TURNOVER = 8
_TILE, _PREVIEW_SIDE = 256, 2048
_PIXELS_PER_ROW = 24
_LARGEST_PLAIN_TIFF = 2**31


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


class ImageTarget:
    """Batches are drawn from some rows that are in memory. Where that is not all, they change."""

    decoded_name = "decoded.tif"

    def __init__(self, path: Path, device: torch.device, scratch: Path) -> None:
        self._pixels = pixels = PixelRows(path, scratch)
        height, width, self.channels = pixels.shape
        self._white = int(np.iinfo(pixels.dtype).max)
        self.domain = Domain((0, 0), max(height, width), (height, width), span=self._white)
        count = min(height, max(1, _RESIDENT_BYTES // pixels.row_bytes))
        self._numbers = torch.arange(count, device=device) * height // count
        self._sweep = Sweep(count * width)
        self._rows = self._read(0).new_empty(count, width, self.channels, device=device)
        for place, number in enumerate(self._numbers.tolist()):
            self._rows[place] = self._read(number)

    def advice(self, on_gpu: bool) -> Advice:
        pixels = math.prod(self.domain.shape)
        log2_rows = min(max(round(math.log2(pixels / _PIXELS_PER_ROW)), 12), 24)
        samples = max(2**29, 8 * pixels) if on_gpu else max(min(32 * pixels, 2**25), 3 * pixels)
        return Advice(
            max(int(self.domain.side) // 2, min(int(self.domain.side), 256)), log2_rows, samples
        )

    def draw(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        (height, width), held = self.domain.shape, len(self._rows)
        if held < height:
            fresh = min(held, math.ceil(_TURNOVER * count / width))
            targets, numbers = (integers(n, fresh, generator).tolist() for n in (held, height))
            for place, number in zip(targets, numbers, strict=True):
                self._rows[place], self._numbers[place] = self._read(number), number
        taken = self._sweep.take(count, generator)
        values = self._rows.flatten(0, 1).index_select(0, taken)
        points = torch.stack([taken % width, self._numbers.index_select(0, taken // width)], 1)
        return (points + 0.5) / self.domain.side, (values.int() & self._white) / self._white

    def loss(self, found: Tensor, wanted: Tensor) -> Tensor:
        return torch.nn.functional.mse_loss(found, wanted)

    def assess(self, model: FittedField, decoded: Path) -> tuple[dict[str, Any], Tensor]:
        from PIL import Image

        self._rows = self._rows[:0].clone()
        errors, shrunk = [], []
        shrink = min(_TILE, 2 ** max(0, math.ceil(math.log2(self.domain.side / _PREVIEW_SIDE))))

        def look(top: int, band: np.ndarray) -> None:
            for found, wanted in zip(band, self._pixels.read(top, len(band)), strict=True):
                errors.append(np.square((found.astype(np.float32) - wanted) / self._white).mean())
            shown = (band >> 8 if band.itemsize > 1 else band).astype(np.uint8)
            shown = shown.repeat(3, 2) if self.channels == 1 else shown
            shrunk.append(np.asarray(Image.fromarray(shown).reduce(shrink)))

        write_image(model, decoded, look)
        facts = {"psnr": psnr(float(np.mean(errors, dtype=np.float64)))}
        raw_bytes = self._pixels.row_bytes * len(errors)
        return facts | {"raw_bytes": raw_bytes}, torch.from_numpy(np.concatenate(shrunk))

    def close(self) -> None:
        self._pixels.close()

    def _read(self, number: int) -> Tensor:
        """Torch can do little with unsigned 16-bit numbers, so they travel as signed ones."""
        row = self._pixels.read(number, 1)[0]
        return torch.from_numpy(row.view(np.int16) if row.itemsize > 1 else row)


def write_image(
    model: FittedField, path: Path, look: Callable[[int, np.ndarray], None] | None = None
) -> None:
    """A tiled TIFF, decoded as it is written. `look` sees each band of rows, and its top."""
    import tifffile

    if path.suffix.lower() not in (".tif", ".tiff"):
        raise InputError(
            path, "is not a format that a fitted image is decoded to", "End it in .tif"
        )
    (height, width), channels = model.domain.shape, model.field.network.spec.outputs
    dtype = np.dtype(np.uint8 if model.domain.span == 255 else np.uint16)

    def tiles() -> Iterator[np.ndarray]:
        for top in range(0, height, _TILE):
            row = [_tile(model, top, left).astype(dtype) for left in range(0, width, _TILE)]
            if look:
                look(top, np.concatenate(row, 1))
            yield from row

    with atomic_path(path) as partial:
        tifffile.imwrite(
            partial,
            tiles(),
            shape=(height, width, channels) if channels > 1 else (height, width),
            dtype=dtype,
            tile=(_TILE, _TILE),
            photometric="minisblack" if channels == 1 else "rgb",
            extrasamples=["unassalpha"] if channels == 4 else None,
            compression="zlib",
            compressionargs={"level": 1},
            predictor=True,
            maxworkers=1,
            bigtiff=height * width * channels * dtype.itemsize > _LARGEST_PLAIN_TIFF,
        )


@torch.no_grad()
def _tile(model: FittedField, top: int, left: int) -> np.ndarray:
    y, x = (
        (torch.arange(first, min(first + _TILE, size), device=model.device) + 0.5)
        / model.domain.side
        for first, size in zip((top, left), model.domain.shape, strict=True)
    )
    values = model.field(torch.stack(torch.meshgrid(x, y, indexing="xy"), 2).flatten(0, 1))
    return (
        values.clamp_(0, 1).mul_(model.domain.span).round_().view(len(y), len(x), -1).cpu().numpy()
    )
