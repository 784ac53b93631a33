"""From pictures to a COLMAP reconstruction: quickly at first, and thoroughly where that fails."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from splatkit.core.errors import InputError, log
from splatkit.core.files import narrow_path
from splatkit.core.terminal import Progress
from splatkit.scenes.sfm.backend import colmap, database_errors, thread_count
from splatkit.scenes.sfm.georeference import Placement
from splatkit.scenes.sfm.matching import MIN_MATCHES, THOROUGH, MatchGraph, Pictures
from splatkit.scenes.sfm.photos import MIN_PHOTOS, PhotoFacts
from splatkit.scenes.sfm.rigidity import rigid_photos

ENOUGH_REGISTERED = 0.8
_FOLDED = 0.1  # Of the cameras' spread.
_FIRM_POINTS = 30  # As many as the incremental mapper asks of a photo.
_INCREMENTAL_PHOTOS = 150  # The incremental mapper is the more robust, but slow on many photos.
INCREMENTAL_OPTIONS = {
    "random_seed": 0,
    "ba_global_frames_ratio": 1.4,
    "ba_global_points_ratio": 1.4,
    "ba_global_max_refinements": 2,
    "ba_global_function_tolerance": 1e-6,
    "ba_local_function_tolerance": 1e-4,
}


@dataclass(frozen=True, eq=False)
class Model:
    """The placed photos, each with its world-to-camera rotation and its centre, and the points.

    Attributes:
        write: writes it, placed, as a binary COLMAP model, and gives its reprojection error.
    """

    names: list[str]
    rotations: np.ndarray
    centres: np.ndarray
    points: np.ndarray
    write: Callable[[Path, Placement], float]


@dataclass(frozen=True, eq=False)
class Mapping:
    """The largest model, if any, and by name what became of each photo."""

    model: Model | None
    facts: dict[str, PhotoFacts]
    unreadable: dict[str, InputError]

    @property
    def placed(self) -> int:
        return len(self.model.names) if self.model else 0


@dataclass(frozen=True, eq=False)
class _Attempt:
    """A `pycolmap.Reconstruction`, and those of its photos that are firmly placed."""

    model: Any | None = None
    firm: frozenset[int] = frozenset()

    @property
    def size(self) -> tuple[int, int]:
        return len(self.firm), self.model.num_reg_images() if self.model else 0


@database_errors()
def map_photos(pictures: Pictures, scratch: Path) -> Mapping:
    graph, model = MatchGraph(pictures, scratch), None
    if len(graph.names) >= MIN_PHOTOS:
        model = _Mapper(graph, narrow_path(scratch) / "database.db").solve()
    facts = {name: photo for name, photo in graph.facts.items() if name not in graph.unreadable}
    return Mapping(model_of(model) if model else None, facts, graph.unreadable)


def model_of(reconstruction: Any) -> Model:
    def write(folder: Path, placement: Placement) -> float:
        library = colmap()
        turn = library.Rotation3d(placement.rotation)
        reconstruction.transform(library.Sim3d(placement.scale, turn, placement.shift))
        try:
            reconstruction.write_binary(folder)
            library.Reconstruction(folder)  # Writing does not notice a full disk.
        except (ValueError, IndexError, RuntimeError) as error:
            raise OSError(f"COLMAP says: {error}") from error
        return reconstruction.compute_mean_reprojection_error()

    images = [reconstruction.images[number] for number in sorted(reconstruction.reg_image_ids())]
    return Model(
        [image.name for image in images],
        np.array([image.cam_from_world().rotation.matrix() for image in images]),
        np.array([image.projection_center() for image in images]),
        np.array([point.xyz for point in reconstruction.points3D.values()]),
        write,
    )


class _Mapper:
    def __init__(self, graph: MatchGraph, database: Path) -> None:
        self._graph, self._database, self._everyone = graph, database, range(len(graph.names))

    def solve(self) -> Any | None:
        graph = self._graph
        effort = graph.fitting_effort()
        graph.find_features(self._everyone, effort)
        graph.match(graph.pairs(effort))
        best = self._attempt(_global)
        if self._weak(best) and self._look_closer(best):
            best = self._by_either_mapper(best)
        if best.model and graph.try_fisheyes(best.model):
            log.info("The lens bends straight lines, so it may be a fisheye")
            wide = self._by_either_mapper(_Attempt())
            if wide.size >= best.size and _fits_better(wide.model, best.model):
                best = wide
        return best.model

    def _weak(self, attempt: _Attempt) -> set[int]:
        names, unreadable = self._graph.names, self._graph.unreadable
        return {photo for photo in self._everyone if names[photo] not in unreadable} - attempt.firm

    def _is_broken(self, attempt: _Attempt) -> bool:
        return len(attempt.firm) < ENOUGH_REGISTERED * len(self._everyone)

    def _look_closer(self, attempt: _Attempt) -> bool:
        """At the photos that are not firmly placed. Returns whether any of them has a match."""
        graph, weak = self._graph, self._weak(attempt)
        log.info("Looking more closely at %d of %d pictures", len(weak), len(self._everyone))
        photos, pairs = set(self._everyone), graph.pairs(THOROUGH)
        if not self._is_broken(attempt):
            photos = {partner for photo in weak for partner in graph.partners(photo)}
            pairs = [pair for pair in pairs if weak & set(pair)]
        graph.match(graph.find_features(photos, THOROUGH) + pairs)
        return any(weak & set(pair) for pair in graph.geometries)

    def _by_either_mapper(self, earlier: _Attempt) -> _Attempt:
        first = max(earlier, self._attempt(_global), key=lambda attempt: attempt.size)
        is_worth_it = self._is_broken(first) or len(self._everyone) <= _INCREMENTAL_PHOTOS
        if not (self._weak(first) and is_worth_it):
            return first
        second = self._attempt(_incremental)
        # Across weak links the global mapper places more photos, but may fold the scene.
        if first.model and not self._is_broken(second) and _disagree(first, second):
            return second
        return max(second, first, key=lambda attempt: attempt.size)

    def _attempt(self, mapper: Callable[[Path, int], list[Any]]) -> _Attempt:
        count = len(self._everyone)
        log.info("Placing %d cameras (%s mapper)", count, mapper.__name__.lstrip("_"))
        self._graph.write(self._database)
        attempts = [
            _without_loose_parts(model)
            for model in mapper(self._database, count)
            if model.num_points3D() and model.num_reg_images() >= MIN_PHOTOS
        ]
        best = max(attempts, key=lambda attempt: attempt.size, default=_Attempt())
        # COLMAP would decode every photo again, and knows neither HEIC nor turned photos.
        for point in best.model.points3D.values() if best.model else ():
            seen = point.track.elements[0]
            point.color = self._graph.colours[seen.image_id - 1][seen.point2D_idx]
        return best


def _disagree(*attempts: _Attempt) -> bool:
    """Whether no similarity brings most of two models' common cameras together."""
    common = sorted(attempts[0].firm & attempts[1].firm)
    models: list[Any] = [attempt.model for attempt in attempts]
    first, second = (
        np.array([model.images[photo + 1].projection_center() for photo in common])
        for model in models
    )
    if len(common) < MIN_PHOTOS or not (similarity := colmap().estimate_sim3d(first, second)):
        return False
    misses = np.linalg.norm(similarity * first - second, axis=1)
    return bool(np.median(misses) > _FOLDED * np.linalg.norm(second.std(0)))


def _fits_better(model: Any, other: Any) -> bool:
    """By sightings for each pixel of error, since a mapper drops those that miss."""
    first, second = (
        each.compute_num_observations() / each.compute_mean_reprojection_error()
        for each in (model, other)
    )
    return bool(first > second)


def _without_loose_parts(model: Any) -> _Attempt:
    """A photo at a wrong place does more harm than a missing one."""
    seen = {
        (element.image_id - 1, number)
        for number, point in enumerate(model.points3D.values())
        for element in point.track.elements
    }
    sightings = scipy.sparse.coo_array((np.ones(len(seen)), np.transpose(list(seen)))).tocsr()
    rigid = np.flatnonzero(rigid_photos(sightings))
    if len(rigid) < MIN_PHOTOS:
        return _Attempt()
    for image_id in set(model.reg_image_ids()) - set((rigid + 1).tolist()):
        model.deregister_frame(model.images[image_id].frame_id)
    return _Attempt(model, frozenset(rigid[sightings.sum(1)[rigid] >= _FIRM_POINTS].tolist()))


def _incremental(database: Path, count: int) -> list[Any]:
    library = colmap()
    options = library.IncrementalPipelineOptions(
        num_threads=thread_count(),
        extract_colors=False,
        min_model_size=min(count // 2, 10),
        **INCREMENTAL_OPTIONS,
    )
    progress, folder = Progress("Placing cameras", count), database.parent
    found = library.incremental_mapping(
        database, folder, folder, options, next_image_callback=progress.advance
    )
    return list(found.values())


def _global(database: Path, count: int) -> list[Any]:
    library = colmap()
    library.calibrate_view_graph(database, {"random_seed": 0, "reestimate_relative_pose": False})
    # A sample of the tracks finds the cameras. All are triangulated and adjusted at the end.
    solver = {"function_tolerance": 1e-4, "max_num_iterations": 30}
    ceres = {"auto_select_solver_type": True, "max_num_images_direct_dense_cpu_solver": 150}
    mapper = {
        "track_required_tracks_per_view": max(150, 12_000 // count),
        "ba_num_iterations": 2,
        "bundle_adjustment": {"ceres": ceres | {"solver_options": solver}},
    }
    options = library.GlobalPipelineOptions(
        num_threads=thread_count(), random_seed=0, mapper=mapper
    )
    models = library.global_mapping(database, database.parent, database.parent, options).values()
    for model in models:
        # It gives a pose to every photo that has a match, though no point may bear that out.
        for image in [model.images[image_id] for image_id in model.reg_image_ids()]:
            if image.num_points3D < MIN_MATCHES:
                model.deregister_frame(image.frame_id)
    return list(models)
