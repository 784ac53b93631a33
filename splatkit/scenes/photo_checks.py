"""Opening each frame's files, headers only, and fitting its lens to the photo that is there."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from splatkit.core.errors import InputError
from splatkit.scenes import images
from splatkit.scenes.capture import Capture, Frame
from splatkit.scenes.finder import Finder, is_photo
from splatkit.scenes.images import Turn
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.photo_folders import DYNAMIC_MASK, chosen_folder, is_photo_folder
from splatkit.scenes.source import ImageFile, PhotoSource, Size
from splatkit.scenes.text import reading
from splatkit.scenes.undistortion import valid_share

_MASK_FOLDERS = ("masks", "mask")
_DEPTH_FOLDERS = ("depths", "depth")
_SOLVE_AGAIN = "Solve the cameras again"


def check_photos(capture: Capture, options: SceneOptions) -> dict[Frame, PhotoSource]:
    """A source for each frame that has a usable photo. The rest go to `capture.left_out`."""
    checker = _Checker(capture, options)
    sources: dict[Frame, PhotoSource] = {}
    seen: set[Path] = set()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        for frame in capture.frames:
            with capture.leaving_out(frame.name):
                source = checker.source(frame)
                if source.photo.path in seen:
                    checker.remarks["photos are listed more than once; the first pose is used"] += 1
                else:
                    seen.add(source.photo.path)
                    sources[frame] = source
    capture.notes += [f"{count} {remark}." for remark, count in checker.remarks.items()]
    capture.warnings += [f"{len(e)} {what} The first: {e[0]}" for what, e in checker.faults.items()]
    if sources:
        _check_any_found(capture, options, list(sources.values()), checker)
    return sources


def find_masks(capture: Capture, options: SceneOptions) -> dict[Path, PhotoSource]:
    """The photos that have one, by their path. `check_photos` reports masks that do not fit."""
    checker, masks = _Checker(capture, replace(options, depths="off")), {}
    for frame in capture.frames if options.mask_meaning != "off" else ():
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            if checker.find_mask(frame, frame.photo):
                masks[frame.photo] = checker.source(frame)
    return masks


def _check_any_found(
    capture: Capture, options: SceneOptions, sources: list[PhotoSource], checker: _Checker
) -> None:
    remedy = "Name each file after its photo, as a.png or a.jpg.png for a.jpg"
    if options.mask_meaning != "off" and not any(source.mask for source in sources):
        if checker.masks:
            raise InputError(checker.masks, "holds no mask for any photo", remedy)
        if (capture.root / "masks").is_dir():
            capture.warnings.append(f"No file in {capture.root / 'masks'} fits a photo. {remedy}.")
    if options.depths not in ("", "off", "checked") and not any(source.depth for source in sources):
        for errors in checker.faults.values():
            raise errors[0]
        raise InputError(checker.depths or capture.root, "holds no depth maps", remedy)


def is_cut_into_faces(lens: Intrinsics, options: SceneOptions) -> bool:
    return lens.is_panorama or (lens.is_wide and options.lens != "pinhole")


def same_shape(size: Size, other: Size) -> bool:
    """Whether one is the other rescaled, with each side rounded by up to a pixel."""
    (width, height), (large_width, large_height) = sorted((size, other))
    return abs(width * large_height - height * large_width) <= large_width + large_height


class _Checker:
    def __init__(self, capture: Capture, options: SceneOptions) -> None:
        self.capture, self.options, self.finder = capture, options, Finder()
        self.remarks: Counter[str] = Counter()
        self.faults: dict[str, list[InputError]] = {}
        root = capture.root
        depths = "" if options.depths in ("checked", "auto", "off") else options.depths
        self.masks = chosen_folder(root, options.masks, "masks") if options.masks else None
        self.depths = chosen_folder(root, depths, "depths") if depths else None
        self._folder = functools.cache(lambda parent, name: self.finder.find(parent / name))

    def source(self, frame: Frame) -> PhotoSource:
        path = self.finder.photo(frame.photo)
        if path is None:
            remedy = "Put the photos there, or name their folder with --capture.images"
            raise InputError(frame.photo, "is missing", remedy)
        if not is_photo(frame.name) and not frame.name.endswith(path.name):
            frame.name += path.suffix
        header = images.read_header(path)
        lens, turn = self._fitted_lens(frame, path, header)
        size = lens.width, lens.height
        source = PhotoSource(
            ImageFile(path, turn),
            lens,
            alpha_meaning=self.options.alpha_meaning if header.has_alpha else "off",
            border=round(frame.border * max(size)),
        )
        # A mask or depth map whose sides are swapped was made in the tag's other orientation.
        other_way = images.undoing(header.turn) if turn is None else turn
        if self.options.mask_meaning != "off" and (mask := self.find_mask(frame, path)):
            is_dynamic = not frame.mask and mask.name.startswith(DYNAMIC_MASK)
            source = replace(
                source,
                mask=_aligned(mask, images.mask_size(mask) or size, size, other_way),
                mask_meaning=self.options.mask_meaning,
                invert_mask=self.options.invert_masks != is_dynamic,
            )
        if self.options.reads_depth and (depth := self._find_depth(frame, path)):
            try:
                if frame.depth_confidence:
                    images.read_header(frame.depth_confidence)
                source = replace(
                    source,
                    depth=_aligned(depth, images.depth_size(depth), size, other_way),
                    depth_confidence=frame.depth_confidence,
                    depth_scale=self.options.depth_scale or self.capture.depth_scale,
                )
            except InputError as error:
                self.faults.setdefault("depth maps are not used.", []).append(error)
        return source

    def _fitted_lens(
        self, frame: Frame, path: Path, header: images.Header
    ) -> tuple[Intrinsics, Turn | None]:
        size, turn, lens = header.size, None, frame.intrinsics
        if not isinstance(lens, Intrinsics):
            with reading(self.capture.source, frame.name):
                lens = lens(*size)
        check_lens(self.capture.source, frame.name, lens)
        calibrated = lens.width, lens.height
        if not same_shape(size, calibrated):
            if not (images.swaps_sides(header.turn) and same_shape(size[::-1], calibrated)):
                cause = f"is {size[0]}x{size[1]}, but its camera is {lens.width}x{lens.height}"
                remedy = "Use the photos that were solved, resized but not cropped or rotated"
                raise InputError(path, f"{cause}: another aspect ratio", remedy)
            size, turn = size[::-1], header.turn
            self.remarks["photos are turned, as their orientation tag and camera size say"] += 1
        if size != calibrated:
            self.remarks[
                "photos differ in size from their camera, whose intrinsics are scaled"
            ] += 1
            lens = lens.resized(*size)
        if lens.is_panorama and self.options.reader_version == 1:
            raise InputError(path, "is a panorama, which release 0.1 left out", "Train a new run")
        if lens.is_wide and not is_cut_into_faces(lens, self.options):
            angle = np.degrees(2 * np.arctan(max(lens.width / lens.fx, lens.height / lens.fy) / 2))
            remark = f"fisheye photos are cut to the middle {round(angle, -1):.0f}° of a pinhole"
            self.remarks[remark] += 1
        if not lens.is_pinhole and valid_share(lens) < 0.1:
            cause = f"the distortion of {frame.name} leaves almost nothing of the photo"
            raise InputError(self.capture.source, cause, _SOLVE_AGAIN)
        return lens, turn

    def find_mask(self, frame: Frame, photo: Path) -> Path | None:
        if frame.mask and not self.masks:
            if mask := self.finder.photo(frame.mask):
                return mask
            error = InputError(frame.mask, "is missing", "Restore it")
            self.faults.setdefault("photos train without their mask.", []).append(error)
            return None
        mask = self._companion(frame, photo, self.masks, _MASK_FOLDERS, images.MASK_SUFFIXES)
        # RealityCapture and ODM keep a mask beside its photo.
        stems = [f"{photo.name}.mask", f"{photo.stem}_mask"]
        stems += [DYNAMIC_MASK + photo.stem] if self.options.reader_version > 1 else []
        for stem in () if self.masks else stems:
            mask = mask or self.finder.with_stem(photo.parent, stem, images.MASK_SUFFIXES)
        return mask

    def _find_depth(self, frame: Frame, photo: Path) -> Path | None:
        if frame.depth and not self.depths:
            return self.finder.find(frame.depth) or frame.depth
        return self._companion(frame, photo, self.depths, _DEPTH_FOLDERS, images.DEPTH_SUFFIXES)

    def _companion(
        self,
        frame: Frame,
        photo: Path,
        chosen: Path | None,
        usual: tuple[str, ...],
        suffixes: frozenset[str],
    ) -> Path | None:
        """The file named after a photo, in the chosen folder or a usual one beside the photos."""
        *parents, name = PurePosixPath(frame.name).parts
        within = [part for part in parents if not is_photo_folder(part)]
        bases = [chosen] if chosen else self._usual_folders(photo, parents, usual)
        stem = PurePosixPath(name).stem
        for base in bases:
            folder = base.joinpath(*within)
            # MatrixCity names its folders of depth maps block_1_depth and so on.
            places = [folder, base.joinpath(*parents), Path(f"{folder}_depth")]
            if (below := _folders_between(base.parent, photo)) is not None:
                places.append(base.joinpath(*below))
            for place in dict.fromkeys(places):
                for spelling in (name, stem, f"{stem}_{usual[1]}"):
                    found = self.finder.with_stem(place, spelling, suffixes)
                    if found and found != photo:
                        return found
        return None

    def _usual_folders(self, photo: Path, parents: list[str], names: tuple[str, ...]) -> list[Path]:
        """Beside the folder of photos, so that undistorted photos never get the raw ones' masks."""
        places = list(photo.parents)[: len(parents) + 1]
        if is_photo_folder(places[-1].name):
            places.append(places[-1].parent)
        # Plain photos may have been solved from converted copies; Polycam's lie one folder down.
        root = self.capture.root
        if self.capture.layout in ("photos", "polycam") or _folders_between(root, photo) == parents:
            places.append(root)
        folders = (self._folder(place, name) for place in dict.fromkeys(places) for name in names)
        return [folder for folder in folders if folder]


def _folders_between(top: Path, photo: Path) -> list[str] | None:
    """The way from `top` down to a photo, without the likes of `images`. None if it is outside."""
    above, folders = top.parts, photo.parts[:-1]
    if folders[: len(above)] != above:
        return None
    return [name for name in folders[len(above) :] if not is_photo_folder(name)]


def _aligned(path: Path, size: Size, photo_size: Size, turn: Turn | None) -> ImageFile:
    if same_shape(size, photo_size):
        return ImageFile(path)
    if images.swaps_sides(turn) and same_shape(size[::-1], photo_size):
        return ImageFile(path, turn)
    cause = f"is {size[0]}x{size[1]}, but its photo is {photo_size[0]}x{photo_size[1]}"
    raise InputError(path, cause, "Give it the photo's aspect ratio")


def check_lens(source: Path, name: str, lens: Intrinsics) -> None:
    if not lens.is_usable:
        remedy = "Convert the photos to perspective views, or pass them without their cameras"
        raise InputError(source, f"{name} has the unsupported lens model {lens.model:.40}", remedy)
    side = max(lens.width, lens.height)
    if not 1 <= min(lens.width, lens.height) <= side <= 1_000_000:
        cause = f"an image size of {lens.width}x{lens.height}"
    elif not all(1e-2 * side < focal < 1e4 * side for focal in (lens.fx, lens.fy)):
        cause = f"focal lengths of {lens.fx:g} and {lens.fy:g} pixels"
    elif not all(abs(value) < 100 * side for value in (lens.cx, lens.cy)):
        cause = f"its principal point at {lens.cx:g}, {lens.cy:g}"
    elif not all(abs(value) < 1e9 for value in (*lens.coefficients, lens.skew)):
        cause = "distortion coefficients that are not finite"
    else:
        return
    raise InputError(source, f"the camera of {name} has {cause}", _SOLVE_AGAIN)
