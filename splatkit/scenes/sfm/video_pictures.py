"""A decoded frame as a player shows it: by its colour matrix, its range and its display matrix."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from splatkit.core.errors import InputError, log

if TYPE_CHECKING:
    from av import VideoFrame

# Transfer curves and colour matrices as ITU-T H.273 numbers them.
_PQ, _HLG = 16, 18
_RESERVED, _YCGCO = 3, 8
_UNREAD_MATRICES = {
    10: "BT.2020 with constant luminance",
    11: "SMPTE ST 2085",
    12: "chromaticity-derived",
    13: "chromaticity-derived",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
_FULL_RANGE = 2  # FFmpeg's code
# FFmpeg refuses YCgCo. Between two equal matrices, it only resizes the planes.
_NO_MATRIX: dict[str, Any] = {"src_colorspace": "ITU601", "dst_colorspace": "ITU601"}
_YCGCO_TO_RGB = np.array([[1, 1, 1], [-1, 1, -1], [1, 0, -1]], np.float32)


def check_colours(video: Path, frame: VideoFrame) -> None:
    remedy = "Export it as SDR (Rec. 709)"
    if frame.color_trc == _PQ:
        raise InputError(video, "is HDR video with the PQ curve", remedy)
    if name := _UNREAD_MATRICES.get(frame.colorspace):
        raise InputError(video, f"has a colour matrix that is not supported ({name})", remedy)
    if frame.color_trc == _HLG:
        log.warning("%s is HLG video. It is read as an SDR display would show it: paler.", video)


def as_stored(frame: VideoFrame) -> Image.Image:
    """In RGB, and not turned."""
    from av.video.reformatter import Interpolation

    # FFmpeg's fast conversion comes out up to two levels too dark.
    exact = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    if frame.colorspace != _YCGCO:
        matrix = "ITU601" if frame.colorspace == _RESERVED else None
        pixels = frame.to_ndarray(format="rgb24", src_colorspace=matrix, interpolation=exact)
        return Image.fromarray(pixels)
    planes = frame.to_ndarray(format="yuv444p16le", interpolation=exact, **_NO_MATRIX)
    rgb = (planes / np.float32(256) - np.array([0, 128, 128], np.float32)) @ _YCGCO_TO_RGB
    if frame.color_range != _FULL_RANGE:
        rgb = (rgb - 16) * (255 / 219)
    return Image.fromarray(rgb.round().clip(0, 255).astype(np.uint8))


def as_shown(frame: VideoFrame, stretch: float) -> Image.Image:
    """`stretch` is the width of a pixel over its height."""
    image = as_stored(frame).resize((round(frame.width * stretch), frame.height))
    is_transposed, x_sign, y_sign = _orientation(frame)
    if is_transposed:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    return Image.fromarray(np.asarray(image)[::y_sign, ::x_sign])


def shown_size(frame: VideoFrame, stretch: float) -> tuple[int, int]:
    width, height = round(frame.width * stretch), frame.height
    return (height, width) if _orientation(frame)[0] else (width, height)


def is_mirrored_or_ycgco(frame: VideoFrame) -> bool:
    is_transposed, x_sign, y_sign = _orientation(frame)
    return (x_sign != y_sign) != is_transposed or frame.colorspace == _YCGCO


def small_grey(frame: VideoFrame, width: int, height: int) -> np.ndarray:
    """Its luma, whatever the colour matrix."""
    return frame.to_ndarray(
        width=width, height=height, format="gray", interpolation="AREA", **_NO_MATRIX
    )


def _orientation(frame: VideoFrame) -> tuple[bool, int, int]:
    """The display matrix to the nearest quarter turn: whether to transpose, then each axis's sign.

    `frame.rotation` will not do: it takes a mirror for a half turn, or for none.
    """
    stored = frame.side_data.get("DISPLAYMATRIX")
    # The pixel (p, q) is shown at (a p + c q, b p + d q).
    a, b, _, c, d = np.frombuffer(stored, np.int32)[:5].tolist() if stored else (1, 0, 0, 0, 1)
    is_transposed = abs(b) > abs(a)
    x, y = (c, b) if is_transposed else (a, d)
    return is_transposed, -1 if x < 0 else 1, -1 if y < 0 else 1
