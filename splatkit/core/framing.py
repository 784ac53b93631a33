"""Where the subject is, and from where it looks good. All in world coordinates.

viewer/src/core/framing.js frames dropped files, and tests/core/test_up.py holds both to one result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from splatkit.core import routes
from splatkit.core.camera import Camera
from splatkit.core.coverage import is_one_take, is_sparse_rig
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.geometry import nearest_to_lines
from splatkit.core.sights import Sights
from splatkit.core.up import camera_axes, depths_ahead, unit, up_by_cameras, up_by_shape

_MOST_CAMERAS, _MOST_MEASURED, _TRIALS = 500, 128, 24
_FIELD_OF_VIEW, _WIDEST_VIEW = math.radians(45), math.radians(65)
_ELEVATION, _MOST_HEADROOM, _MARGIN = math.radians(25), math.radians(20), 1.1
_COLUMN, _LAYER = 0.8, 0.15  # In radii: about a subject's axis, and a slice of that.
_BLANK_SHARE = 0.45  # Of the best side's detail.
_Z = np.array([0.0, 0, 1])


@dataclass(frozen=True, eq=False)
class Framing:
    """A subject, a first view of it and an orbit. Vectors are float64 [3], and angles radians.

    Attributes:
        up: A unit vector.
        centre, radius: The subject: the sphere that `field_of_view` takes in from `distance`.
        front: The level unit vector from the centre towards the first view.
        field_of_view: Across the shorter side of a picture.
        tall_view: The least angle from top to bottom, for upright photos and tall subjects.
        route: That of the orbit (see `routes`). Without one, it is a circle at `elevation`.
        is_circled: Whether the cameras all look at the centre.
        is_survey: Then the first view is from that circle, which shows all of the ground.
        is_timed: Then the route is no loop, and its phase is a clip's time.
    """

    up: np.ndarray
    centre: np.ndarray
    radius: float
    front: np.ndarray
    elevation: float = _ELEVATION
    field_of_view: float = _FIELD_OF_VIEW
    tall_view: float = 0.0
    route: np.ndarray | None = None
    is_circled: bool = False
    is_survey: bool = False
    is_timed: bool = False

    @property
    def distance(self) -> float:
        return self.radius / math.sin(self.field_of_view / 2)

    @property
    def upright_view(self) -> float:
        """From top to bottom of a picture that is wider than tall."""
        return max(self.field_of_view, self.tall_view)

    @property
    def target(self) -> np.ndarray:
        """What the first view looks at."""
        return self._shot(None)[1]

    def camera(self, phase: float | None = None, width: int = 1280, height: int = 720) -> Camera:
        """The first view, or else the view at `phase` of the orbit, which closes at 1."""
        position, target = self._shot(phase)
        rotation = self._level_axes(target - position)
        focal = min(
            min(width, height) / 2 / math.tan(self.field_of_view / 2),
            height / 2 / math.tan(self.upright_view / 2),
        )
        K = np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
        pose, near = np.column_stack([rotation, -rotation @ position]), math.dist(position, target)
        return Camera(pose, K, width, height, near=0.02 * near)

    def _shot(self, phase: float | None) -> np.ndarray:
        if self.route is not None and not (phase is None and self.is_survey):
            return routes.at_phases(self.route, (phase or 0) * (1 - self.is_timed / routes.STEPS))
        (back,) = self._backs(np.array([2 * math.pi * (phase or 0)]))
        return np.stack([self.centre + self.distance * back, self.centre])

    def _backs(self, azimuths: np.ndarray) -> np.ndarray:
        level = routes.level_circle(self.up, self.front, azimuths)
        return math.cos(self.elevation) * level + math.sin(self.elevation) * self.up

    def _level_axes(self, sight: np.ndarray) -> np.ndarray:
        """Rows that point right, down and along `sight`."""
        forward = unit(sight)
        right = unit(np.cross(forward - 1e-9 * self.front, self.up))
        return np.stack([right, np.cross(forward, right), forward])

    def _details(self, sights: Sights, shots: np.ndarray) -> np.ndarray:
        views = ((position, self._level_axes(target - position)) for position, target in shots)
        return np.array([sights.detail(*view, self.upright_view) for view in views])


def frame_model(
    model: Gaussians, cameras: Sequence[Camera] = (), *, up: Sequence[float] | None = None
) -> Framing:
    """Frame a model as its `cameras` saw it, or else by its shape. `up` overrides the model's."""
    sights = Sights(model)
    points = sights.points
    up = model.up if up is None else up
    given = None if up is None else unit(np.asarray(up, float))
    if len(cameras):
        given = up_by_cameras(cameras, points) if given is None else given
        return _by_cameras(sights, cameras, given)
    if not len(points):
        given = _Z if given is None else given
        return Framing(given, np.array(model.offset, float), 1.0, _any_level(given))
    return _by_shape(sights, _around_subject(sights, given, model.usual_up))


def guess_up(model: Gaussians) -> np.ndarray:
    """The up of `frame_model(model)`, without its search for a good view."""
    if model.up is not None:
        return unit(np.asarray(model.up, float))
    return around_subject(model).up


def around_subject(model: Gaussians) -> Framing:
    """A plain circle round the model's subject, with no search for a good view."""
    sights, up = Sights(model), None if model.up is None else unit(np.asarray(model.up, float))
    return _around_subject(sights, up, model.usual_up) if len(sights.points) else frame_model(model)


def _around_subject(sights: Sights, up: np.ndarray | None, usual_up: Vector | None) -> Framing:
    centre, radius = _subject(sights.points, sights.sizes)
    radius = max(radius, 3 * float(np.median(sights.sizes)), 1e-20)
    if up is None:
        up = up_by_shape((sights.points - centre) / radius, usual_up)
    # Thin parts, such as a guitar's neck, have few Gaussians and still belong in the picture.
    middle, reach = _sphere_about(sights.points, 0.002)
    if radius < reach < 2 * radius:
        centre, radius = middle, reach
    return Framing(up, centre, radius, _any_level(up))


def _by_cameras(sights: Sights, cameras: Sequence[Camera], up: np.ndarray) -> Framing:
    """An object is circled and a survey is flown over. Elsewhere, the orbit walks as they did.

    A clip from few cameras is right only near them, so its orbit stays beside one.
    """
    from scipy.spatial.distance import cdist

    cameras = [cameras[index] for index in _some(len(cameras), _MOST_CAMERAS)]
    positions, rights, downs, forwards = camera_axes(cameras)
    halves = np.array([[c.width / c.K[0, 0].item(), c.height / c.K[1, 1].item()] for c in cameras])
    is_on_its_side = np.abs(rights @ up) > np.abs(downs @ up)
    sides = halves.min(1), np.where(is_on_its_side, *halves.T)
    field_of_view, tall_view = np.clip(2 * np.arctan(np.median(sides, 1) / 2), 0.1, 1.5).tolist()
    front = _any_level(up)

    def framed(centre: np.ndarray, distance: float) -> Framing:
        radius = float(distance or 1) * math.sin(field_of_view / 2)
        return Framing(up, centre, radius, front, _ELEVATION, field_of_view, tall_view)

    if is_one_take(cameras) or is_sparse_rig(cameras):
        few = _some(len(cameras), _MOST_MEASURED)
        depth = np.median(depths_ahead(sights.points, positions[few], forwards[few]))
        shots = np.stack([positions, positions + depth * forwards], 1)
        return _beside_cameras(framed(shots[:, 1].mean(0), depth), sights, cameras, shots)
    if (centre := _meeting_point(positions, forwards)) is not None:
        framing = framed(centre, np.median(np.linalg.norm(positions - centre, axis=1)))
        framing = replace(framing, is_circled=True)
        if (route := routes.round_subject(sights, positions, centre, up, front)) is not None:
            framing = _fitted_to_height(replace(framing, route=route), sights.points, cameras)
            return _from_the_best_view(framing, sights)
    else:
        few = _some(len(cameras), _MOST_MEASURED)
        depths = depths_ahead(sights.points, positions[few], forwards[few])
        targets = positions[few] + forwards[few] * depths[:, None]
        framing = framed(targets.mean(0), np.median(depths))
        if np.median(forwards @ up) < -0.6:
            reach = np.quantile(np.linalg.norm(targets - framing.centre, axis=1), 0.9)
            return replace(
                framing,
                radius=max(float(reach), framing.radius),
                elevation=math.radians(45),
                tall_view=0.0,
                route=routes.over_survey(positions[few], targets, up, front),
                is_survey=True,
            )

    # Of a panorama's faces, those of the floor and the sky make no walk.
    steepness = np.abs(forwards @ up)
    level = steepness <= max(0.85, np.median(steepness))
    positions, forwards = positions[level], forwards[level]
    trials = _some(len(positions), _TRIALS)
    depths = np.array([sights.depth(positions[index], forwards[index]) for index in trials])
    if np.isfinite(depths).any() and not framing.is_circled:
        framing = framed(framing.centre, np.nanmedian(depths))
    shots = np.stack([positions, positions + forwards], 1)[trials]
    # A photo that is like no other has no walk to start.
    places = np.hstack([(positions - framing.centre) / framing.distance, forwards])
    alike = (cdist(places[trials], places) < 1).sum(1)
    best = trials[(framing._details(sights, shots) * np.sqrt(alike)).argmax()]
    route = routes.along_cameras(sights, positions, forwards, framing.distance, best)
    return _from_the_best_view(replace(framing, route=routes.swaying(route, up)), sights)


def _beside_cameras(
    framing: Framing, sights: Sights, cameras: Sequence[Camera], shots: np.ndarray
) -> Framing:
    """With a clip's one camera as it moves, or at the best of its few that stand."""
    if is_timed := is_one_take(cameras):
        route = routes.in_time(shots, np.array([camera.time for camera in cameras]))
    else:
        stands = np.unique(shots, axis=0)[:_TRIALS]
        route = routes.beside(stands[framing._details(sights, stands).argmax()], framing.up)
    right = framing._level_axes(route[0, 1] - route[0, 0])[0]
    return replace(framing, route=route, front=np.cross(right, framing.up), is_timed=is_timed)


def _by_shape(sights: Sights, framing: Framing) -> Framing:
    """Round the subject, nearer and with a wider lens between walls, and never to a blank side."""
    centre, radius, backs = framing.centre, framing.radius, framing._backs(routes.TURN)
    room = 0.8 * sights.room(centre, 1.2 * radius, backs[::4]).repeat(4)
    nearest = radius / math.sin(_WIDEST_VIEW / 2)
    distances = routes.within(room.clip(0.8 * nearest, framing.distance))
    is_roomy = room >= min(0.8 * nearest, np.median(room))
    lens = min(2 * math.asin(radius / distances[is_roomy].min()), _WIDEST_VIEW)
    framing = replace(framing, field_of_view=lens)
    distances = np.minimum(distances, framing.distance)
    ring = centre + distances[:, None] * backs
    trials = np.stack(np.broadcast_arrays(ring[:: routes.STEPS // _TRIALS], centre), 1)
    details = routes.at_phases(framing._details(sights, trials), routes.TURN / (2 * math.pi))
    is_good = is_roomy & (details >= _BLANK_SHARE * details[is_roomy].max())
    return _from_the_best_view(
        replace(framing, route=routes.round_model(ring, centre, is_good)), sights
    )


def _from_the_best_view(framing: Framing, sights: Sights) -> Framing:
    """The same orbit, begun where it shows the most."""
    assert framing.route is not None
    stride = routes.STEPS // _TRIALS
    shots = framing.route[::stride]
    # Moving, and best forwards: where a route turns back, it is at the edge of the capture.
    moves = np.roll(shots, -1, 0) - np.roll(shots, 1, 0)
    speeds = np.linalg.norm(moves, axis=2).sum(1)
    ahead = (unit(moves[:, 0]) * unit(shots[:, 1] - shots[:, 0])).sum(1)
    favour = 2 + speeds / max(speeds.max(), 1e-300) + 0.2 * ahead
    route = np.roll(framing.route, -stride * (framing._details(sights, shots) * favour).argmax(), 0)
    right = framing._level_axes(route[0, 1] - route[0, 0])[0]
    return replace(framing, route=route, front=np.cross(right, framing.up))


def _fitted_to_height(framing: Framing, points: np.ndarray, cameras: Sequence[Camera]) -> Framing:
    """With the subject's top and foot in the picture, though many photos may cut them off."""
    assert framing.route is not None
    if not len(subject := _standing_free(framing, points, cameras)):
        return framing
    up, positions = framing.up, framing.route[:, 0]
    aims = np.arcsin(unit(framing.centre - positions) @ up)
    pitches = np.arcsin(unit(subject - positions[::10, None]) @ up) - aims[::10, None]
    feet, tops = np.quantile(pitches, [0.005, 0.995], axis=1)
    # A wide video of upright photos shows more at its sides than they did, so it is cropped a bit.
    least, most = (framing.field_of_view + framing.tall_view) / 4, framing.tall_view / 2
    above = np.clip(_MARGIN * tops.max(), least, most + _MOST_HEADROOM)
    below = np.clip(-_MARGIN * feet.min(), least, most)
    tilt = (above - below) / 2
    rises = (
        np.linalg.norm(framing.centre - positions, axis=1) * math.sin(tilt) / np.cos(aims + tilt)
    )
    route = np.stack([positions, framing.centre + np.outer(rises, up)], 1)
    return replace(framing, route=route, tall_view=float(above + below))


def _standing_free(framing: Framing, points: np.ndarray, cameras: Sequence[Camera]) -> np.ndarray:
    """The photographed points over and under the centre, less walls, floors and ceilings."""
    from scipy.ndimage import binary_dilation

    offsets = (points - framing.centre) / framing.radius
    heights = offsets @ framing.up
    asides = np.linalg.norm(offsets - np.outer(heights, framing.up), axis=1) / _COLUMN
    near = np.flatnonzero((asides < 2) & (np.abs(heights) < 4))
    views = [_shows(cameras[index], points[near]) for index in _some(len(cameras), 2 * _TRIALS)]
    near = near[np.mean(views, 0) > 0.05]
    layers, is_inside = ((heights[near] + 4) / _LAYER).astype(int), asides[near] < 1
    inside, around = (np.bincount(layers, each, 1) for each in (is_inside, ~is_inside))
    # A wall has as many points around the column as in it. Thin parts, such as ears or a spire,
    # hardly stand out from it, so the stack of layers that do is taken with some more.
    is_free = (inside > 2 * around) & (inside >= 3)
    stacks = (~is_free).cumsum()
    is_subject = is_free & (stacks == np.bincount(stacks, inside * is_free).argmax())
    return points[near[is_inside & binary_dilation(is_subject, iterations=2)[layers]]]


def _shows(camera: Camera, points: np.ndarray) -> np.ndarray:
    pose, K = (each.detach().cpu().double().numpy() for each in (camera.world_to_camera, camera.K))
    x, y, z = K @ (pose[:3, :3] @ points.T + pose[:3, 3:])
    return (x > 0) & (x < z * camera.width) & (y > 0) & (y < z * camera.height)


def _some(count: int, most: int) -> np.ndarray:
    """Indices from all over. A fixed stride could meet only one camera of a rig."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def _meeting_point(positions: np.ndarray, forwards: np.ndarray) -> np.ndarray | None:
    """The point that the cameras look at, if there is one."""
    if (point := nearest_to_lines(positions, forwards, 0.02)) is None:
        return None
    cosines = (unit(point - positions) * forwards).sum(1)
    return point if np.quantile(cosines, 0.25) > math.cos(math.radians(20)) else None


def _subject(points: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, float]:
    """The densest clump that stands clear of its surroundings, which may be the whole model.

    Surroundings are coarser. Where much else is as fine as the clump, all of that is the subject.
    """
    fewest = len(points) // 30
    trials = points[:: len(points) // 200 + 1]
    crowding = [np.partition(np.square(points - p).sum(1), fewest)[fewest] for p in trials]
    centre, radius = trials[np.argmin(crowding)], 0.0
    for _ in range(3):
        distances = np.linalg.norm(points - centre, axis=1)
        ordered = np.sort(distances)
        # On a surface, twice the radius holds four times the points. Past a clump it gains few.
        within_twice = np.searchsorted(ordered, 2 * ordered, "right")
        stalls = within_twice <= 1.25 * np.arange(1, len(ordered) + 1)
        in_clump = distances <= 1.5 * ordered[fewest + stalls[fewest:].argmax()]
        centre, radius = _sphere_about(points[in_clump])
    is_fine = sizes <= 1.01 * np.median(sizes[in_clump])
    is_one_of_many = is_fine[~in_clump].sum() > 0.5 * is_fine[in_clump].sum()
    return _sphere_about(points[is_fine]) if is_one_of_many else (centre, radius)


def _sphere_about(points: np.ndarray, strays: float = 0.02) -> tuple[np.ndarray, float]:
    """It holds all but that share of strays at each end."""
    centre = np.quantile(points, [strays, 1 - strays], axis=0).mean(0)
    return centre, float(np.quantile(np.linalg.norm(points - centre, axis=1), 1 - 2.5 * strays))


def _any_level(up: np.ndarray) -> np.ndarray:
    """From the south where z is up; otherwise from behind COLMAP's first camera."""
    front = np.array([0.0, -1, 0] if abs(up[2]) > 0.9 else [0.0, 0, -1])
    return unit(front - (front @ up) * up)
