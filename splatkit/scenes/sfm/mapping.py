"""From photos to a COLMAP reconstruction: features, matches, then cameras and points."""

from __future__ import annotations

import shutil
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from splatkit.core.errors import InputError, log
from splatkit.core.terminal import Progress
from splatkit.scenes.sfm.backend import colmap, database_errors, in_parallel, thread_count
from splatkit.scenes.sfm.features import Descriptors, detect, sample, unposed_pairs
from splatkit.scenes.sfm.georeference import to_utm
from splatkit.scenes.sfm.photos import MIN_PHOTOS, PhotoFacts, read_photo

ENOUGH_REGISTERED = 0.8
_MEGAPIXELS = 3
_FEATURES = 4096
_MIN_MATCHES = 15
_INCREMENTAL_PHOTOS = 150  # The incremental mapper is the more robust, but slow on many photos.


@dataclass(frozen=True, eq=False)
class Mapping:
    """The largest `pycolmap.Reconstruction`, if any, and by name what became of each photo."""

    model: Any | None
    facts: dict[str, PhotoFacts]
    unreadable: dict[str, InputError]


@database_errors()
def map_photos(root: Path, names: Sequence[str], is_video: bool, scratch: Path) -> Mapping:
    database_path = scratch / "database.db"
    with colmap().Database.open(database_path) as database:
        capture = _Capture(root, database, Descriptors(scratch))
        capture.add_photos(names)
        if len(capture.facts) < MIN_PHOTOS:
            return Mapping(None, capture.facts, capture.unreadable)
        capture.add_matches(is_video)

    count, best = len(capture.facts), None
    mappers = (_incremental, _global) if count <= _INCREMENTAL_PHOTOS else (_global, _incremental)
    for mapper in mappers:
        log.info("Placing %d cameras (%s mapper)", count, mapper.__name__.lstrip("_"))
        for model in mapper(database_path, root, count).values():
            placed = model.num_reg_images() if model.num_points3D() else 0
            if placed >= MIN_PHOTOS and (best is None or placed > best.num_reg_images()):
                best = model
        if best is not None and best.num_reg_images() >= ENOUGH_REGISTERED * count:
            break
    if best is not None:
        capture.colour(best)
    return Mapping(best, capture.facts, capture.unreadable)


class _Capture:
    """Fills COLMAP's database. Photo n of `facts` has the id n + 1."""

    def __init__(self, root: Path, database: Any, descriptors: Descriptors) -> None:
        self.facts: dict[str, PhotoFacts] = {}
        self.unreadable: dict[str, InputError] = {}
        self._root, self._database, self._descriptors = root, database, descriptors
        self._cameras: dict[Hashable, Any] = {}
        self._keypoints: list[np.ndarray] = []
        self._colours: list[np.ndarray] = []

    def add_photos(self, names: Sequence[str]) -> None:
        def find_features(name: str) -> tuple[Any, ...] | InputError:
            try:
                name.encode()
                pixels, facts = read_photo(self._root / name)
            except UnicodeEncodeError:
                return InputError(ascii(name), "has a name that is not Unicode", "Rename it")
            except InputError as error:
                return error
            keypoints, descriptors = detect(pixels, _MEGAPIXELS, _FEATURES)
            return facts, keypoints, descriptors, sample(pixels, keypoints)

        results = in_parallel("Finding features", find_features, names)
        for name, found in zip(names, results, strict=True):
            if isinstance(found, InputError):
                self.unreadable[name] = found
            else:
                self._add_photo(name, *found)

    def add_matches(self, is_video: bool) -> None:
        library, facts = colmap(), list(self.facts.values())

        def verified(pair: tuple[int, int]) -> tuple[np.ndarray, Any]:
            matches = self._descriptors.match(pair)
            if len(matches) < _MIN_MATCHES:
                return matches, None
            sides = [(self._cameras[facts[photo].lens], self._keypoints[photo]) for photo in pair]
            # The default of 4 px suits photos of up to 3200 px.
            tolerance = 4 * max(1, max(facts[pair[0]].size) / 3200)
            ransac = {"random_seed": 0, "max_error": tolerance, "max_num_trials": 2000}
            options = library.TwoViewGeometryOptions(ransac=ransac)
            return matches, library.estimate_two_view_geometry(
                *sides[0], *sides[1], matches, options
            )

        places, _ = to_utm(np.array([photo.fix for photo in facts]))
        pairs = unposed_pairs(self._descriptors, places[:, :2], is_video)
        results = in_parallel("Matching pairs of photos", verified, pairs)
        with library.DatabaseTransaction(self._database):
            for (first, second), (matches, geometry) in zip(pairs, results, strict=True):
                if geometry is not None:
                    self._database.write_matches(first + 1, second + 1, matches)
                    self._database.write_two_view_geometry(first + 1, second + 1, geometry)

    def colour(self, model: Any) -> None:
        """COLMAP would decode every photo again, and knows neither HEIC nor turned photos."""
        for point in model.points3D.values():
            seen = point.track.elements[0]
            point.color = self._colours[seen.image_id - 1][seen.point2D_idx]

    def _add_photo(
        self,
        name: str,
        facts: PhotoFacts,
        keypoints: np.ndarray,
        descriptors: np.ndarray,
        colours: np.ndarray,
    ) -> None:
        library, index = colmap(), len(self.facts)
        if facts.lens not in self._cameras:
            self._add_camera(name, facts)
        camera_id = self._cameras[facts.lens].camera_id
        image = library.Image(name=name, camera_id=camera_id, image_id=index + 1)
        frame = library.Frame(rig_id=camera_id)
        frame.add_data_id(image.data_id)
        self._database.write_image(image, use_image_id=True)
        self._database.write_frame(frame)
        self._database.write_keypoints(index + 1, keypoints)
        self.facts[name], self._descriptors[index] = facts, descriptors
        self._keypoints.append(keypoints.astype(np.float32))
        self._colours.append(colours)

    def _add_camera(self, name: str, facts: PhotoFacts) -> None:
        library, focal = colmap(), facts.focal
        if focal is None:
            with suppress(ValueError, RuntimeError):  # COLMAP knows many sensors' sizes.
                guess = library.infer_camera_from_image(self._root / name)
                focal = guess.focal_length if guess.has_prior_focal_length else None
        camera = library.Camera.create_from_model_name(
            len(self._cameras) + 1, "SIMPLE_RADIAL", focal or max(facts.size), *facts.size
        )
        camera.has_prior_focal_length = focal is not None
        rig = library.Rig(rig_id=camera.camera_id)
        rig.add_ref_sensor(camera.sensor_id)
        self._database.write_camera(camera, use_camera_id=True)
        self._database.write_rig(rig, use_rig_id=True)
        self._cameras[facts.lens] = camera


def _incremental(database: Path, root: Path, count: int) -> dict[int, Any]:
    library = colmap()
    options = library.IncrementalPipelineOptions(
        num_threads=thread_count(),
        random_seed=0,
        extract_colors=False,
        min_model_size=min(count // 2, 10),
        ba_global_frames_ratio=1.4,
        ba_global_points_ratio=1.4,
        ba_global_max_refinements=2,
        ba_global_function_tolerance=1e-6,
        ba_local_function_tolerance=1e-4,
    )
    progress = Progress("Placing cameras", count)
    output = database.with_name("incremental")
    output.mkdir()
    return dict(
        library.incremental_mapping(
            database, root, output, options, next_image_callback=progress.advance
        )
    )


def _global(database: Path, root: Path, count: int) -> dict[int, Any]:
    library = colmap()
    # Calibration rewrites the database, which the other mapper may still want as it is.
    calibrated = Path(shutil.copy(database, database.with_name("calibrated.db")))
    library.calibrate_view_graph(calibrated)
    options = library.GlobalPipelineOptions(num_threads=thread_count(), random_seed=0)
    output = database.with_name("global")
    output.mkdir()
    return dict(library.global_mapping(calibrated, root, output, options))
