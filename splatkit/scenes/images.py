"""Image files: their headers, their pixels as stored in eight bits, and masks and depth maps."""

from __future__ import annotations

import functools
import io
import struct
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from splatkit.core.errors import InputError
from splatkit.core.lazy import torch
from splatkit.core.limits import MAX_IMAGE_SIDE
from splatkit.scenes.finder import PHOTO_SUFFIXES

MAX_PIXELS = 2**28
Turn = Image.Transpose
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "AVIF", "HEIF", "PPM")
_UPRIGHT = {
    2: Turn.FLIP_LEFT_RIGHT,
    3: Turn.ROTATE_180,
    4: Turn.FLIP_TOP_BOTTOM,
    5: Turn.TRANSPOSE,
    6: Turn.ROTATE_270,
    7: Turn.TRANSVERSE,
    8: Turn.ROTATE_90,
}
CLOCKWISE_QUARTERS = {3: 2, 6: 1, 8: 3}  # That stand a photo upright, by its orientation tag.
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis", b"mif1", b"msf1")
_HDR_TRANSFER_CURVES = (16, 18)  # PQ and HLG, as ITU-T H.273 numbers them.
_JPEG_DAMAGE = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")
_REPLACE = "Replace or remove it"
_TONE_MAP = "Convert it to an 8- or 16-bit sRGB PNG or JPEG"

# Pillow's own limit is below a 200-megapixel phone photo. Ours is checked on every open.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
MASK_SUFFIXES = PHOTO_SUFFIXES | {".pt"}
DEPTH_SUFFIXES = frozenset({".png", ".tif", ".tiff", ".npy", ".exr", ".pfm"})
_DARK = 63
_LARGEST_HALF = 65504  # Marks unknown depth in half-precision files.


@dataclass(frozen=True)
class Header:
    """`turn` leads from the pixels as `decode` gives them to the orientation tag's other side."""

    size: tuple[int, int]
    has_alpha: bool
    turn: Turn | None


def undoing(turn: Turn | None) -> Turn | None:
    quarters = {Turn.ROTATE_90: Turn.ROTATE_270, Turn.ROTATE_270: Turn.ROTATE_90}
    return None if turn is None else quarters.get(turn, turn)


def swaps_sides(turn: Turn | None) -> bool:
    return turn in (Turn.ROTATE_90, Turn.ROTATE_270, Turn.TRANSPOSE, Turn.TRANSVERSE)


def check_size(path: Path, width: int, height: int) -> None:
    if not (min(width, height) >= 1 and max(width, height) <= MAX_IMAGE_SIDE):
        limit = f"{MAX_IMAGE_SIDE:,} pixels a side"
    elif width * height > MAX_PIXELS:
        limit = f"{MAX_PIXELS:,} pixels"
    else:
        return
    raise InputError(path, f"is {width}x{height}, and the limit is {limit}", "Reduce or tile it")


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Turn any failure of a third-party decoder into an InputError."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise InputError(path, "is missing", "Restore it") from error
    except Image.DecompressionBombError as error:
        cause = f"has more pixels than the limit of {MAX_PIXELS:,}"
        raise InputError(path, cause, "Reduce or tile it") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(path, "is damaged, or not an image", _REPLACE) from error
    except Exception as error:
        reason = str(getattr(error, "strerror", None) or error).partition("\n")[0]
        raise InputError(path, f"cannot be decoded ({reason:.120})", _REPLACE) from error


@contextmanager
def opened(path: Path) -> Iterator[tuple[Image.Image, BinaryIO]]:
    """An image of a permitted size, not decoded yet, and its file."""
    with decoding(path):
        if path.exists() and not path.is_file():
            raise InputError(path, "is not a file", _REPLACE)
        with path.open("rb") as file:
            start = file.read(32)
            if start.startswith((b"\x76\x2f\x31\x01", b"#?RADIANCE", b"#?RGBE")):
                raise InputError(path, "is a linear EXR or HDR image", _TONE_MAP)
            is_heif = start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS
            if is_heif and not _register_heif():
                remedy = "Install splatkit's `heic` extra (pip install pillow-heif)"
                raise InputError(path, "is a HEIC photo, and no decoder is installed", remedy)
            formats = [name for name in _FORMATS if name != "HEIF" or name in Image.OPEN]
            with Image.open(file, formats=formats) as image:
                check_size(path, *image.size)
                yield image, file


def read_header(path: Path) -> Header:
    """Size and orientation. Also notices a file that is cut short, mostly without decoding it."""
    with opened(path) as (image, file):
        _check_transfer_curve(path, image)
        header = Header(_stored_size(image), image.has_transparency_data, _turn(image))
        if not _ends_properly(image, file):
            image.load()
        return header


def decode(path: Path, *, with_alpha: bool = False, least_side: int = 0) -> np.ndarray:
    """[H, W, 3] uint8, or [H, W, 4] with straight alpha. Orientation tags are not applied.

    With `least_side`, a JPEG may come reduced towards that size, which is far quicker.
    """
    mode = "RGBA" if with_alpha else "RGB"
    with opened(path) as (image, file):
        _check_transfer_curve(path, image)
        if least_side:
            image.draft(None, (least_side, least_side))
        elif image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
            file.seek(0)
            try:
                import simplejpeg

                # The same pixels as Pillow's, three times as fast and without the GIL.
                return simplejpeg.decode_jpeg(file.read(), mode)
            except ImportError:
                pass  # scripts/gpu_check.py runs without it.
            except ValueError as error:
                # It also stops at oddities that cameras write and Pillow reads correctly.
                if any(damage in str(error).lower() for damage in _JPEG_DAMAGE):
                    raise
        bits = _tiff_tags(image).get(ExifTags.Base.BitsPerSample, (16,))[0]
        pixels = stored_pixels(image)
        if pixels.mode.startswith("I"):
            grey = np.asarray(pixels) * np.float32(255 / (2**bits - 1))
            pixels = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
        if pixels.mode == "P":
            pixels = pixels.convert("RGBA")
        return np.array(pixels if pixels.mode == mode else pixels.convert(mode))


def stored_pixels(image: Image.Image) -> Image.Image:
    """Decode an open image. Pillow turns a TIFF upright as it loads; poses need that undone."""
    back = undoing(_turn(image)) if image.format == "TIFF" else None
    image.load()
    return image if back is None else image.transpose(back)


@functools.cache
def _register_heif() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


def _tiff_tags(image: Image.Image) -> dict:
    return getattr(image, "tag_v2", {})


def _stored_size(image: Image.Image) -> tuple[int, int]:
    tags = _tiff_tags(image)
    if tags:
        return tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
    return image.size


def _turn(image: Image.Image) -> Turn | None:
    if image.format == "HEIF":  # Its decoder has turned the pixels upright already.
        return undoing(_UPRIGHT.get(image.info.get("original_orientation") or 1))
    if image.format == "PNG" and "exif" not in image.info:
        return None  # Looking further would decode it.
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):
        return None


def _check_transfer_curve(path: Path, image: Image.Image) -> None:
    if image.mode == "F":
        raise InputError(path, "holds linear floating-point values", _TONE_MAP)
    if image.info.get("nclx_profile", {}).get("transfer_characteristics") in _HDR_TRANSFER_CURVES:
        raise InputError(path, "is an HDR image with a PQ or HLG transfer curve", _TONE_MAP)


def _ends_properly(image: Image.Image, file: BinaryIO) -> bool:
    header_end, size = file.tell(), file.seek(0, 2)
    file.seek(max(size - 16, 0))
    tail = file.read()
    if image.format in ("JPEG", "MPO"):
        # Phones append video and notes after the end marker, which cannot occur within a scan.
        file.seek(header_end)
        return b"\xff\xd9" in tail or b"\xff\xd9" in file.read()
    if image.format == "PNG":
        return b"IEND" in tail
    if image.format == "TIFF":
        tags, names = _tiff_tags(image), ExifTags.Base
        starts = tags.get(names.StripOffsets) or tags.get(names.TileOffsets, ())
        lengths = tags.get(names.StripByteCounts) or tags.get(names.TileByteCounts, ())
        return all(start + length <= size for start, length in zip(starts, lengths, strict=False))
    if image.format in ("HEIF", "AVIF"):
        return _boxes_fit(file, size)
    return image.format == "WEBP"  # Whose container is checked on opening.


def _boxes_fit(file: BinaryIO, size: int) -> bool:
    at = 0
    while at + 16 <= size:
        file.seek(at)
        length, _, long_length = struct.unpack(">I4sQ", file.read(16))
        at += max(8, long_length if length == 1 else length or size - at)
    return at <= size


def load_tensors(path: Path, data: bytes | None = None) -> Any:
    """A file that torch saved. Anything in it but tensors and plain values is refused unrun."""
    try:
        with warnings.catch_warnings(action="ignore"):
            source = path if data is None else io.BytesIO(data)
            return torch.load(source, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        cause = "is damaged, or holds more than tensors and numbers"
        raise InputError(path, cause, "Download or unpack it again") from error


def load_array(path: Path) -> np.ndarray:
    """A .npy file of numbers, mapped, so that a size claimed by its header allocates nothing."""
    with decoding(path):
        array = np.lib.format.open_memmap(path, mode="r")
        if array.dtype.kind not in "fiu":
            raise ValueError(f"it holds {array.dtype} values")
        return array


def mask_size(path: Path) -> tuple[int, int] | None:
    """Width and height, or None where only decoding would tell."""
    return None if path.suffix.lower() == ".pt" else read_header(path).size


def read_mask(path: Path) -> np.ndarray:
    """[H, W] uint8, 255 where the mask is white, coloured or, in a cut-out, opaque."""
    if path.suffix.lower() == ".pt":
        return _read_zipped_mask(path)
    with opened(path) as (image, _):
        if image.mode in ("1", "L") and not image.has_transparency_data:
            return _full_range(np.array(stored_pixels(image).convert("L")))
        if image.mode.startswith("I"):
            values = np.asarray(stored_pixels(image))
            return _full_range((values >> 8 if values.max() > 255 else values).astype(np.uint8))
        has_palette = image.mode == "P"
    pixels = decode(path, with_alpha=True)
    red, green, blue, alpha = np.moveaxis(pixels, -1, 0)
    if alpha.min() < 128:  # A soft rim left by an editor does not make a cut-out.
        return alpha.copy()
    brightest = np.maximum(np.maximum(red, green), blue)
    colourfulness = brightest - np.minimum(np.minimum(red, green), blue)
    if colourfulness.max() > (0 if has_palette else _DARK):  # Colours are labels, not weights.
        return (brightest > (0 if has_palette else _DARK)) * np.uint8(255)
    return _full_range(brightest)


def _full_range(mask: np.ndarray) -> np.ndarray:
    """A mask that is dark all over holds the numbers of objects or classes."""
    return (mask > 0) * np.uint8(255) if mask.max() <= _DARK else mask


def _read_zipped_mask(path: Path) -> np.ndarray:
    """Mega-NeRF's form: a zip archive around one saved boolean tensor."""
    with decoding(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if sum(member.file_size for member in members) > 2 * MAX_PIXELS:
            raise ValueError(f"it unpacks to more than the limit of {MAX_PIXELS:,} pixels")
        mask = load_tensors(path, archive.read(members[0]) if len(members) == 1 else None)
        return _one_plane(path, mask.bool().numpy()).astype(np.uint8) * np.uint8(255)


def depth_size(path: Path) -> tuple[int, int]:
    if path.suffix.lower() == ".npy":
        height, width = _one_plane(path, load_array(path)).shape
    elif path.suffix.lower() == ".exr":
        with decoding(path):
            low, high = _open_exr(path, header_only=True).header()["dataWindow"]
        width, height = (int(high[axis]) - int(low[axis]) + 1 for axis in (0, 1))
    else:
        with opened(path) as (image, file):
            if image.mode != "F" and not image.mode.startswith("I"):
                cause = "is an 8-bit or colour picture, not measured depth"
                raise InputError(path, cause, "Save depth as 16-bit PNG, float TIFF, EXR or .npy")
            width, height = image.size
            if not _ends_properly(image, file):
                image.load()
    check_size(path, width, height)
    return width, height


def read_depth(path: Path, scale: float) -> np.ndarray:
    """[H, W] float32 in scene units, 0 where unknown. `scale` 0 takes integers as thousandths."""
    depth_size(path)
    if path.suffix.lower() == ".npy":
        stored = _one_plane(path, load_array(path))
    elif path.suffix.lower() == ".exr":
        with decoding(path):
            channels = _open_exr(path, separate_channels=True).channels()
            name = next((name for name in "ZYR" if name in channels), min(channels))
            stored = channels[name].pixels
    else:
        with opened(path) as (image, _):
            stored = np.asarray(stored_pixels(image))
    is_float = stored.dtype.kind == "f"
    with np.errstate(all="ignore"):
        depth = np.array(stored, np.float32) * np.float32(scale or (1 if is_float else 0.001))
        known = np.isfinite(depth) & (depth > 0)
        known &= stored != _LARGEST_HALF if is_float else stored != np.iinfo(stored.dtype).max
    return np.where(known, depth, np.float32(0))


def _one_plane(path: Path, array: np.ndarray) -> np.ndarray:
    plane = array if array.ndim == 2 else array.squeeze()
    if plane.ndim != 2:
        raise InputError(path, f"has shape {array.shape}", "Save one value per pixel")
    return plane


def _open_exr(path: Path, **how: bool) -> Any:
    try:
        import OpenEXR
    except ImportError:
        remedy = "Install splatkit's `exr` extra (pip install OpenEXR)"
        raise InputError(path, "is an EXR file, and no decoder is installed", remedy) from None
    return OpenEXR.File(str(path), **how)
