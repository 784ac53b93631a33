"""How one photo's files become a Photo: turn, premultiply, undistort, resize."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from splatkit.core.lazy import torch
from splatkit.core.photo import Photo
from splatkit.scenes import images
from splatkit.scenes.finder import fingerprint
from splatkit.scenes.images import Turn
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.options import Meaning
from splatkit.scenes.still import Still
from splatkit.scenes.undistortion import Face, Warp, valid_share, warp_for

Size = tuple[int, int]
_SMOOTH = Image.Resampling.BILINEAR


@dataclass(frozen=True)
class ImageFile:
    """A file, and the turn that brings its pixels into the camera's orientation."""

    path: Path
    turn: Turn | None = None

    def decode(self, *, with_alpha: bool, least_side: int = 0) -> np.ndarray:
        """As `images.decode`, and turned."""
        return self.turned(images.decode(self.path, with_alpha=with_alpha, least_side=least_side))

    def digest(self) -> bytes:
        return fingerprint(self.path)

    def turned(self, pixels: np.ndarray) -> np.ndarray:
        if self.turn is None:
            return pixels
        return np.array(Image.fromarray(pixels).transpose(self.turn))


@dataclass(frozen=True)
class ImageArray(ImageFile):
    """A photo that is in memory, as uint8 [H, W, 3] or [H, W, 4]. `path` only names it."""

    pixels: np.ndarray = field(kw_only=True, compare=False, repr=False)

    def decode(self, *, with_alpha: bool, least_side: int = 0) -> np.ndarray:
        return np.array(Image.fromarray(self.pixels).convert("RGBA" if with_alpha else "RGB"))

    def digest(self) -> bytes:
        return hashlib.sha256(self.pixels.tobytes()).digest()


@dataclass(frozen=True)
class PhotoSource:
    """A photo with its mask and depth map.

    Attributes:
        lens: At the photo's own size.
        alpha_meaning: `off` for a photo without transparency, as is `mask_meaning` without a mask.
        border: Pixels along each edge that hold no picture.
        face: The part of a panorama or a fisheye photo that is read.
        still: What stands still in it, and is left out.
    """

    photo: ImageFile
    lens: Intrinsics
    alpha_meaning: Meaning = "off"
    mask: ImageFile | None = None
    mask_meaning: Meaning = "off"
    invert_mask: bool = False
    depth: ImageFile | None = None
    depth_confidence: Path | None = None
    depth_scale: float = 0.0
    border: int = 0
    face: Face | None = None
    still: Still | None = None

    @property
    def pinhole(self) -> Intrinsics:
        """The size, focal length and centre of what is read."""
        return self.face.pinhole if self.face else self.lens

    @property
    def has_alpha(self) -> bool:
        has_backdrop = self.still is not None and self.still.backdrop is not None
        return has_backdrop or "empty" in (self.alpha_meaning, self.mask_meaning)

    @property
    def has_mask(self) -> bool:
        is_masked = "ignore" in (self.alpha_meaning, self.mask_meaning) or self.still is not None
        return is_masked or self._has_gaps

    @property
    def bytes_per_pixel(self) -> int:
        return 3 + self.has_alpha + self.has_mask + (4 if self.depth else 0)

    @property
    def _has_gaps(self) -> bool:
        if self.face:
            return self.border > 0 or self.face.has_gaps
        return self.border > 0 or not (self.lens.is_pinhole or valid_share(self.lens) == 1)

    def read(self, size: Size, is_draft: bool = False) -> Photo:
        """A draft may be decoded at a fraction of the size, which is quicker and a little off."""
        is_large = is_draft and not self.face and self.lens.height >= 6 * max(size)
        # Pillow resizes four channels where they lie, but copies three first.
        padded = size != (self.lens.width, self.lens.height) and not self.has_alpha
        pixels = self.photo.decode(
            with_alpha=padded or self.alpha_meaning != "off", least_side=2 * max(size) * is_large
        )
        own_size = pixels.shape[1], pixels.shape[0]
        weights: list[tuple[Meaning, np.ndarray]] = [(self.alpha_meaning, pixels[..., -1])]
        if (drawn := self.read_mask(own_size)) is not None:
            weights.append((self.mask_meaning, drawn))
        if self.still:
            solid, counts = self.still.planes(pixels)
            # Only whole pixels count, and the outline of what is left out is smooth.
            weights.append(("ignore", (_resized(counts, own_size, _SMOOTH) > 250) * np.uint8(255)))
            weights += [] if solid is None else [("empty", _resized(solid, own_size, _SMOOTH))]
        alpha, mask = (
            _product([plane for meaning, plane in weights if meaning == wanted])
            for wanted in ("empty", "ignore")
        )
        rgb = pixels if alpha is None else _product([pixels[..., :3], alpha[..., None]])

        warp = self._warp(size)
        rgb, alpha, mask = (_resampled(plane, warp, size) for plane in (rgb, alpha, mask))
        depth = self.read_depth(size)
        if self._has_gaps:
            covered = self._covered(warp, size)
            mask = (np.uint8(255) if mask is None else mask) * covered
            depth = None if depth is None else depth * covered
        optional = (None if plane is None else _tensor(plane) for plane in (alpha, mask, depth))
        return Photo(_tensor(rgb), *optional)

    def read_mask(self, size: Size) -> np.ndarray | None:
        """The mask's file over the whole photo, 255 on what it keeps."""
        if not self.mask:
            return None
        drawn = _resized(self.mask.turned(images.read_mask(self.mask.path)), size)
        return 255 - drawn if self.invert_mask else drawn

    def _warp(self, size: Size) -> Warp | None:
        if self.lens.is_pinhole:
            return None
        # At twice the final size the interpolation's blur no longer shows, and it costs far less.
        lens, face, twice = self.lens, self.face, (2 * size[0], 2 * size[1])
        x, y = twice[0] / self.pinhole.width, twice[1] / self.pinhole.height
        if max(x, y) < 1:
            lens = lens.resized(round(x * lens.width), round(y * lens.height))
            face = face and face.resized(*twice)
        return warp_for(lens, face)

    def _covered(self, warp: Warp | None, size: Size) -> np.ndarray:
        """Whether each final pixel is made of picture alone."""
        width, height, border = self.lens.width, self.lens.height, self.border
        covered = np.zeros((height, width), np.uint8)
        covered[border : height - border, border : width - border] = 255
        if warp:
            inside = warp.valid * np.uint8(255)
            covered = inside & warp.apply(_resized(covered, warp.size)) if border else inside
        return _resized(covered, size) == 255

    def read_depth(self, size: Size) -> np.ndarray | None:
        if not self.depth:
            return None
        depth, warp = images.read_depth(self.depth.path, self.depth_scale), self._warp(size)
        if self.depth_confidence:
            confidence = images.read_mask(self.depth_confidence)
            depth *= _resized(confidence, depth.shape[::-1], Image.Resampling.NEAREST) > 0
        depth = self.depth.turned(depth)
        # Averaging across an edge would invent a surface between the two.
        if self.face and warp:
            depth = _resized(depth, warp.size, Image.Resampling.NEAREST)
        depth = warp.apply(depth, nearest=True) if warp else depth
        depth = _resized(depth, size, Image.Resampling.NEAREST)
        if not self.face:
            return depth
        # A panorama's map holds distances, and a fisheye's holds z along the lens's axis.
        x, y, z = self.face.resized(*size).directions(*(np.arange(side) + 0.5 for side in size))
        unit = np.sqrt(x * x + y * y + z * z) if self.lens.is_panorama else z
        return np.divide(depth, unit, out=np.zeros_like(depth), where=unit > 0)


def _tensor(plane: np.ndarray | None) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(plane))


def _product(factors: list[np.ndarray]) -> np.ndarray | None:
    """Of planes whose 255 stands for 1."""
    if len(factors) < 2:
        return factors[0] if factors else None
    first, second, *rest = factors
    return _product([((first.astype(np.uint16) * second + 127) // 255).astype(np.uint8), *rest])


def _resampled(plane: np.ndarray | None, warp: Warp | None, size: Size) -> np.ndarray | None:
    if plane is None:
        return None
    if warp:
        plane = warp.apply(_resized(plane, warp.size))
    return _resized(plane, size)


def _resized(
    plane: np.ndarray, size: Size, how: Image.Resampling = Image.Resampling.BOX
) -> np.ndarray:
    """A fourth channel is padding, and is dropped."""
    own_size, is_padded = (plane.shape[1], plane.shape[0]), plane.shape[2:] == (4,)
    if own_size == size:
        return plane[..., :3] if is_padded else plane
    plane = np.ascontiguousarray(plane)
    if is_padded:
        image = Image.frombuffer("RGBX", own_size, plane, "raw", "RGBX", 0, 1)
        return np.array(image.resize(size, how).convert("RGB"))
    return np.array(Image.fromarray(plane).resize(size, how))
