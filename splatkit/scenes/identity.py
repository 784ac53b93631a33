"""Telling photos by their content, whatever they are called and however they were reduced."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import numpy as np
from PIL import Image

from splatkit.core.errors import InputError, log
from splatkit.core.seen import DIGEST_BYTES, MARK_BYTES, Seen
from splatkit.scenes.finder import fingerprint
from splatkit.scenes.scene import View
from splatkit.scenes.source import ImageArray, ImageFile

_THREADS = 8
_QUIET_PHOTOS = 5000
_DECODED_SIDE, _THUMBNAIL_SIDE = 256, 32
_HASH_BITS = 8 * (MARK_BYTES - DIGEST_BYTES)
# In bits of the perceptual hash: how far a copy may be from its photo, and from the best match.
_COPY_DISTANCE, _AS_NEAR = 8, 2


def content_digest(views: Sequence[View]) -> str:
    """Equal only for the same cameras and the same files, byte for byte, read in the same way."""

    def digest(view: View) -> bytes:
        source, camera = view.source, view.camera
        planes = source.photo, source.mask, source.depth
        files = [plane and (plane.digest(), plane.turn) for plane in planes]
        confidence = source.depth_confidence and fingerprint(source.depth_confidence)
        meanings = source.alpha_meaning, source.mask_meaning, source.invert_mask, source.border
        # In single precision, since two hosts may round a pose's last bits differently.
        pose = (camera.world_to_camera.double().numpy().round(9) + 0.0).astype(np.float32).tolist()
        reading = astuple(source.lens), meanings, source.depth_scale
        return repr((files, confidence, reading, pose, camera.K.tolist(), camera)).encode()

    with ThreadPoolExecutor(_THREADS) as pool:
        return hashlib.sha256(b"\n".join(pool.map(digest, views))).hexdigest()


def seen_in(views: Sequence[View]) -> Seen:
    """What a model has seen once it has trained on these views' photos."""
    if len(views) > _QUIET_PHOTOS:
        log.info(f"Reading {len(views):,} photos once, to know them again.")
    return Seen(frozenset(filter(None, _marks(views))))


def recognised(views: Sequence[View], seen: Seen, others: Sequence[View] = ()) -> list[View]:
    """Those of `views` whose photo is in `seen`, or is a copy of one that is.

    `others` are the scene's other views. Neighbouring frames of a video look alike too, so a mark
    counts only for the photos of a capture that fit it best.
    """
    if not seen:
        return []
    known, everyone = _rows(seen.marks), [*views, *others]
    captures: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def is_copy(view: View, mark: bytes) -> bool:
        row = _rows([mark])
        if view.capture not in captures:
            if _distances(known, row).min() > _COPY_DISTANCE:
                return False  # Mostly so, and then the other photos need not be read.
            present = seen_in([other for other in everyone if other.capture == view.capture]).marks
            captures[view.capture] = _rows(seen.marks - present), _rows(present)
        unclaimed, rivals = captures[view.capture]
        distances = _distances(unclaimed, row)
        return any(
            distances[near] <= _distances(rivals, unclaimed[near]).min() + _AS_NEAR
            for near in np.flatnonzero(distances <= _COPY_DISTANCE)
        )

    pairs = zip(views, _marks(views), strict=True)
    found = [view for view, mark in pairs if mark and (mark in seen.marks or is_copy(view, mark))]
    # A sample that holds one of them would miss most of the others.
    return list(views) if found and seen.is_sample else found


def _rows(marks: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(marks), np.uint8).reshape(-1, MARK_BYTES)


def _distances(rows: np.ndarray, row: np.ndarray) -> np.ndarray:
    return np.unpackbits((rows ^ row)[:, DIGEST_BYTES:], axis=1).sum(1, int)


def _marks(views: Sequence[View]) -> list[bytes | None]:
    """None for a photo that cannot be read: whatever reads it next names it."""

    def mark(view: View) -> bytes | None:
        if isinstance(photo := view.source.photo, ImageArray):
            return _mark(photo)
        try:
            status = view.path.stat()
            return _file_mark(photo, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        except (OSError, InputError):
            return None

    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(mark, views))


@functools.lru_cache(maxsize=1 << 19)
def _file_mark(photo: ImageFile, *_version: int) -> bytes:
    return _mark(photo)


def _mark(photo: ImageFile) -> bytes:
    """The hash says which of the thumbnail's lowest cosine frequencies are above their median."""
    pixels = photo.decode(with_alpha=True, least_side=_DECODED_SIDE)
    grey = Image.fromarray(pixels).convert("LA").convert("La").getchannel(0).convert("F")
    thumbnail = np.asarray(grey.resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.LANCZOS))
    steps = np.arange(_THUMBNAIL_SIDE)
    cosines = np.cos(np.pi * np.outer(steps, steps + 0.5) / _THUMBNAIL_SIDE)
    lowest = np.add.outer(steps**2, steps**2).argsort(axis=None, kind="stable")[1 : _HASH_BITS + 1]
    strengths = (cosines @ thumbnail @ cosines.T).flat[lowest].round(3)
    bits = np.packbits(strengths > np.median(strengths))
    return photo.digest()[:DIGEST_BYTES] + bits.tobytes()
