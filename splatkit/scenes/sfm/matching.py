"""A capture's features, lenses and verified matches, which can be deepened photo by photo."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.errors import InputError
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.sfm.backend import colmap, in_parallel
from splatkit.scenes.sfm.features import Descriptors, Pair, Pairing, detect, sample, signatures
from splatkit.scenes.sfm.georeference import to_utm
from splatkit.scenes.sfm.photos import PhotoFacts, read_facts, read_pixels
from splatkit.scenes.sfm.recognition import (
    WIDEST_RAY,
    Looks,
    bends_like_a_fisheye,
    fisheye_camera,
    look_at,
)
from splatkit.scenes.source import PhotoSource

MIN_MATCHES = 15
_PLENTY = 350
_TESTED_PAIRS, _TESTED_MATCHES = 8, 300


@dataclass(frozen=True)
class Effort:
    """The size at which a photo is searched, how many features are kept, and what is matched."""

    megapixels: float
    features: int
    photos: Pairing
    video: Pairing


QUICK = Effort(0.8, 2048, Pairing(12, (1, 2), 3, 2), Pairing(12, (1, 2, 4, 8), 2, 0))
DEEP = Effort(1.6, 4096, Pairing(12, (1, 2, 3), 2, 1), Pairing(12, (1, 2, 3, 6), 2, 0))
THOROUGH = Effort(3, 4096, Pairing(30, (1, 2, 3), 10, 10), Pairing(30, (1, 2, 3, 4, 6, 9), 6, 0))


@dataclass(frozen=True, eq=False)
class Pictures:
    """What to solve. `masks` holds, by name, the photos that have one."""

    root: Path
    names: Sequence[str]
    is_video: bool = False
    options: SceneOptions = SceneOptions()  # noqa: RUF009  It is frozen.
    masks: Mapping[str, PhotoSource] | None = None

    def facts(self) -> tuple[dict[str, PhotoFacts], dict[str, InputError]]:
        """Of those that can be opened, and what is wrong with the others."""
        facts, unreadable = {}, {}
        for name in self.names:
            try:
                name.encode()
                facts[name] = read_facts(self.root / name)
            except UnicodeEncodeError:
                cause = "has a name that is not Unicode"
                unreadable[name] = InputError(ascii(name), cause, "Rename it")
            except InputError as error:
                unreadable[name] = error
        return facts, unreadable

    def read(
        self, name: str, facts: PhotoFacts, looks: Looks
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """A photo as it is solved, and the planes whose black it leaves out."""
        stored = read_pixels(self.root / name)
        pixels, masks = facts.as_solved(stored), []
        source = (self.masks or {}).get(name)
        if source and (drawn := source.read_mask(stored.shape[1::-1])) is not None:
            masks.append(facts.as_solved(drawn))
        if looks.still:
            masks += [plane for plane in looks.still.planes(pixels) if plane is not None]
        return pixels, masks


class MatchGraph:
    """Photo n is `names[n]`, and has the id n + 1 in COLMAP's database."""

    def __init__(self, pictures: Pictures, scratch: Path) -> None:
        self.facts, self.unreadable = pictures.facts()
        self.names = list(self.facts)
        self.geometries: dict[Pair, Any] = {}
        self.keypoints: dict[int, np.ndarray] = {}
        self.colours: dict[int, np.ndarray] = {}
        self._pictures, self._descriptors = pictures, Descriptors(scratch)
        self._looks = look_at(pictures.root, self.facts, pictures.options)
        self._cameras: dict[Hashable, Any] = {}
        self._matches: dict[Pair, np.ndarray] = {}
        self._signatures: np.ndarray | None = None
        self._searches: dict[int, tuple[float, int]] = {}

    def fitting_effort(self) -> Effort:
        """QUICK where that finds plenty of matches between photos taken in a row."""
        starts = np.linspace(0, len(self.names) - 2, 5).astype(int)[1:-1].tolist()
        pairs = [(start, start + 1) for start in starts]
        self.find_features(
            {photo for pair in pairs for photo in pair}, QUICK, "Trying a few photos"
        )
        matches = np.median([len(self._descriptors.match(pair)) for pair in pairs])
        return QUICK if matches >= _PLENTY else DEEP

    def partners(self, photo: int) -> set[int]:
        """The few photos that it has the most matches with, and those taken next to it."""
        pairs = sorted(
            (p for p in self._matches if photo in p), key=lambda p: -len(self._matches[p])
        )
        in_a_row = range(max(photo - 1, 0), min(photo + 2, len(self.names)))
        return {*in_a_row, *(other for pair in pairs[:3] for other in pair)}

    def find_features(
        self, photos: Collection[int], effort: Effort, task: str = "Finding features"
    ) -> list[Pair]:
        """In place of any that they had. Returns the pairs whose matches are lost with those."""

        def find(photo: int) -> None:
            if photo not in stale:  # It is counted all the same, or photos would seem to be lost.
                return
            name = self.names[photo]
            try:
                pixels, masks = self._pictures.read(name, self.facts[name], self._looks[name])
            except InputError as error:
                self.unreadable[name] = error
                pixels, masks = np.zeros((16, 16, 3), np.uint8), []
            search = self._searches[photo]
            keypoints, self._descriptors[photo] = detect(pixels, *search, masks)
            self.keypoints[photo], self.colours[photo] = keypoints, sample(pixels, keypoints)

        searches = {photo: self._search(self.names[photo], effort) for photo in photos}
        stale = {photo for photo in photos if self._searches.get(photo) != searches[photo]}
        self._searches |= searches
        list(in_parallel(task, find, sorted(photos)))
        lost = [pair for pair in self._matches if pair[0] in stale or pair[1] in stale]
        for pair in lost:
            del self._matches[pair]
            self.geometries.pop(pair, None)
        return lost

    def pairs(self, effort: Effort) -> list[Pair]:
        if self._signatures is None:
            self._signatures = signatures(self._descriptors, len(self.names))
        places, _ = to_utm(np.array([photo.fix for photo in self.facts.values()]))
        pairing = effort.video if self._pictures.is_video else effort.photos
        return pairing.pairs(self._signatures, places[:, :2])

    def match(self, pairs: Iterable[Pair]) -> None:
        new = sorted(set(pairs) - self._matches.keys())
        found = in_parallel("Matching pairs of photos", self._descriptors.match, new)
        self._matches.update(zip(new, found, strict=True))
        for name, facts in self.facts.items():
            if facts.lens not in self._cameras:
                self._cameras[facts.lens] = camera = self._new_camera(name)
                camera.camera_id = len(self._cameras)
        self._verify(new)

    def try_fisheyes(self, model: Any) -> bool:
        """Whether any pinhole of a model bends like a fisheye. Those become fisheyes here."""
        changed = False
        for name, facts in self.facts.items() if self._pictures.options.lens == "auto" else ():
            own = self._cameras[facts.lens]
            is_placed = model.exists_camera(own.camera_id) and own.model_name == "SIMPLE_RADIAL"
            if is_placed and bends_like_a_fisheye(model.cameras[own.camera_id]):
                matches, circle = self._telling_matches(facts.lens), self._looks[name].circle
                self._cameras[facts.lens] = fisheye = fisheye_camera(facts.size, circle, matches)
                fisheye.camera_id, changed = own.camera_id, True
        if changed:
            self.geometries.clear()
            self._verify(self._matches)
        return changed

    def write(self, path: Path) -> None:
        library = colmap()
        path.unlink(missing_ok=True)
        with library.Database.open(path) as database, library.DatabaseTransaction(database):
            for camera in self._cameras.values():
                rig = library.Rig(rig_id=camera.camera_id)
                rig.add_ref_sensor(camera.sensor_id)
                database.write_camera(camera, use_camera_id=True)
                database.write_rig(rig, use_rig_id=True)
            for photo, name in enumerate(self.names):
                camera_id = self._camera(photo).camera_id
                image = library.Image(name=name, camera_id=camera_id, image_id=photo + 1)
                frame = library.Frame(rig_id=camera_id)
                frame.add_data_id(image.data_id)
                database.write_image(image, use_image_id=True)
                database.write_frame(frame)
                database.write_keypoints(photo + 1, self.keypoints[photo])
            for (first, second), geometry in sorted(self.geometries.items()):
                database.write_matches(first + 1, second + 1, self._matches[first, second])
                database.write_two_view_geometry(first + 1, second + 1, geometry)

    def _search(self, name: str, effort: Effort) -> tuple[float, int]:
        """Megapixels and features. A small photo gives no more for more effort."""
        looks, (width, height) = self._looks[name], self.facts[name].size
        # A wide lens spreads its pixels over several ordinary views.
        views = 4 if looks.is_panorama else 2 if looks.circle else 1
        megapixels = min(views * effort.megapixels, 4e-6 * width * height)
        return megapixels, min(views * effort.features, 6144)

    def _camera(self, photo: int) -> Any:
        return self._cameras[self.facts[self.names[photo]].lens]

    def _new_camera(self, name: str) -> Any:
        library, facts, looks = colmap(), self.facts[name], self._looks[name]
        (width, height), focal, asked = facts.size, facts.focal, self._pictures.options.lens
        if looks.is_panorama:
            model, params = "EQUIRECTANGULAR", facts.size
            camera = library.Camera(model=model, width=width, height=height, params=params)
            camera.has_prior_focal_length = True
            return camera
        if asked == "fisheye" or looks.circle:
            return fisheye_camera(facts.size, looks.circle, self._telling_matches(facts.lens))
        if focal is None:
            with suppress(ValueError, RuntimeError):  # COLMAP knows many sensors' sizes.
                guess = library.infer_camera_from_image(self._pictures.root / name)
                focal = guess.focal_length if guess.has_prior_focal_length else None
        camera = library.Camera.create_from_model_name(
            1, "SIMPLE_RADIAL", focal or max(facts.size), *facts.size
        )
        camera.has_prior_focal_length = focal is not None
        return camera

    def _telling_matches(self, lens: Hashable) -> list[tuple[np.ndarray, np.ndarray]]:
        """Matched pixels of a few pairs through one lens, which lie far enough apart to show it."""
        own = {photo for photo, facts in enumerate(self.facts.values()) if facts.lens == lens}
        found = []
        for (a, b), matches in self._matches.items():
            if a in own and b in own and len(matches) >= 4 * MIN_MATCHES:
                rows = matches[:: 1 + len(matches) // _TESTED_MATCHES]
                found.append((self.keypoints[a][rows[:, 0]], self.keypoints[b][rows[:, 1]]))
        found.sort(key=lambda ends: -len(ends[0]) * np.median(np.hypot(*(ends[0] - ends[1]).T)))
        return found[:_TESTED_PAIRS]

    def _verify(self, pairs: Iterable[Pair]) -> None:
        pairs = [pair for pair in pairs if len(self._matches[pair]) >= MIN_MATCHES]
        found = in_parallel("Checking pairs", self._verified, pairs)
        for pair, geometry in zip(pairs, found, strict=True):
            if len(geometry.inlier_matches) >= MIN_MATCHES:
                self.geometries[pair] = geometry

    def _verified(self, pair: Pair) -> Any:
        library, matches, sides = colmap(), self._matches[pair], []
        for side, photo in enumerate(pair):
            camera, keypoints = self._camera(photo), self.keypoints[photo]
            if "FISHEYE" in camera.model_name:
                radii = np.hypot(*(keypoints[matches[:, side]] - camera.params[1:3]).T)
                matches = matches[radii < WIDEST_RAY * camera.focal_length]
            sides += [camera, keypoints]
        # What keeps its place while the rest moves is a logo, or dirt on the lens.
        shifts = np.hypot(*(sides[1][matches[:, 0]] - sides[3][matches[:, 1]]).T)
        matches = matches[shifts >= min(1.5, 0.2 * np.median(shifts))] if len(shifts) else matches
        # COLMAP's 4 px suit photos of up to 3200 px. Between frames, a passer-by moves less.
        side = max(self.facts[self.names[pair[0]]].size)
        tolerance = max(1, side / 800) if self._pictures.is_video else max(4, side / 800)
        ransac = {
            "random_seed": 0,
            "max_error": tolerance,
            "min_num_trials": 20,
            "max_num_trials": 1000,
        }
        options = library.TwoViewGeometryOptions(ransac=ransac)
        return library.estimate_two_view_geometry(*sides, matches, options)
