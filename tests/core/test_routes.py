"""The first view and the default orbit, on a generated capture of each kind."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from splatkit.core.framing import frame_model
from splatkit.core.transforms import merge, transform
from splatkit.methods.drawing import renderer_for
from tests.core.test_framing import similarity
from tests.exporting.worlds import ball, dots, floor, looking, moved, pixel_of, ring

PHASES = np.arange(120) / 120
WIDE = {"focal": 70.0}


def speckled(points, size):
    return dots(points, size, np.random.default_rng(0).random((len(points), 1)))


def wall(start, end, height=3.0, gap=0.15):
    along = np.linspace(start, end, round(np.linalg.norm(np.subtract(end, start)) / gap))
    return speckled([(x, y, z) for x, y in along for z in np.arange(0, height, gap)], gap)


def ground(low, high, gap):
    places = np.mgrid[low[0] : high[0] : gap, low[1] : high[1] : gap, :1].reshape(3, -1).T
    return speckled(places, gap)


def pillar(height=3.0, radius=0.4):
    turns, heights = np.mgrid[0 : 2 * np.pi : 0.15, 0:height:0.06].reshape(2, -1)
    return speckled(np.c_[radius * np.cos(turns), radius * np.sin(turns), heights], 0.05)


def walk(corners, step, ahead=3):
    """Photos at eye level that look along the way."""
    lengths = np.append(0, np.linalg.norm(np.diff(corners, axis=0), axis=1).cumsum())
    at = np.arange(0, lengths[-1], step)
    places = np.c_[tuple(np.interp(at, lengths, each) for each in np.transpose(corners))]
    places = np.c_[places, [1.5] * len(at)]
    return [looking(*pair, **WIDE) for pair in zip(places, places[ahead:], strict=False)]


@dataclass
class Capture:
    """The orbit is to stay within `reach` of a camera, and to be at least `travel` across."""

    parts: list
    cameras: list
    reach: float
    travel: float
    walls: tuple = ()

    @property
    def model(self):
        return merge([*self.parts, *(wall(*ends) for ends in self.walls)])


def outline(*corners):
    return list(pairwise(corners))


def object_by_a_wall():
    """The photographer squeezed past on the wall's side."""
    places = [camera.position.numpy() for camera in ring(36, height=2)]
    cameras = [looking((max(x, -2.2), y, z), (0, 0, 1)) for x, y, z in places]
    return Capture([ball(), floor()], cameras, 0.7, 6, [((-3, -6), (-3, 6))])


def object_in_a_corner():
    walls = outline((6, -1.5), (-1.5, -1.5), (-1.5, 6))
    return Capture([ball(), floor()], ring(12, 2, degrees=(-5, 105)), 0.5, 3, walls)


def object_behind_a_screen():
    """The gap between the photos is small, and a wall stands in it."""
    return Capture([ball(), floor()], ring(20, 2, (20, 358)), 0.8, 6, [((2.5, 0), (6, 0))])


def room():
    turns = np.linspace(0, 2 * np.pi, 30, endpoint=False)
    outwards = np.c_[np.cos(turns), np.sin(turns), 0 * turns]
    cameras = [looking(0.5 * out + (0, 0, 1.5), 3 * out + (0, 0, 1.2), **WIDE) for out in outwards]
    walls = outline((-3, -2), (3, -2), (3, 2), (-3, 2), (-3, -2))
    return Capture([ground((-3, -2), (3, 2), 0.15)], cameras, 0.15, 0.8, walls)


def two_rooms():
    """Photos on both sides of a partition face the same way, and are nearer than its door."""
    ways = [(x, y) for x in (-0.4, 0.4) for y in np.arange(-3, 3, 1.0)]
    cameras = [looking((x, y, 1.5), (x, 9, 1.5), **WIDE) for x, y in [*ways, (0, 2.6)]]
    walls = [*outline((-3, -4), (3, -4), (3, 6), (-3, 6), (-3, -4)), ((0, -4), (0, 1.6))]
    return Capture([ground((-3, -4), (3, 6), 0.2)], cameras, 0.6, 3, walls)


def street():
    walls = outline((-2, -5), (-2, 22), (25, 22), (25, 18), (2, 18), (2, -5))
    cameras = walk([(0, 0), (0, 20), (20, 20)], 1.0)
    return Capture([ground((-2, -5), (25, 22), 0.4)], cameras, 0.8, 8, walls)


def survey():
    places = [(x, y) for x in range(-40, 41, 10) for y in range(-20, 21, 5)]
    cameras = [looking((x, y, 20), (x, y, 0), up=(0, (-1) ** (x // 10), 0)) for x, y in places]
    return Capture([ground((-55, -40), (55, 40), 1.0)], cameras, 6, 40)


def forward_facing():
    places = [(y, z) for y in np.linspace(-0.6, 0.6, 5) for z in (0.8, 1.1, 1.4)]
    cameras = [looking((5, y, z), (0, y, z)) for y, z in places]
    return Capture([ball(), floor()], cameras, 0.25, 0.9, [((-2, -7), (-2, 7))])


KINDS = [
    object_by_a_wall,
    object_in_a_corner,
    object_behind_a_screen,
    room,
    two_rooms,
    street,
    survey,
    forward_facing,
]


def positions_of(cameras):
    return np.array([camera.position.numpy() for camera in cameras])


def crosses(places, start, end):
    """Whether the closed line through `places` goes through a wall, seen from above."""

    def side(a, b, point):
        (x, y), (u, v) = np.subtract(b, a).T, np.subtract(point, a).T
        return np.sign(x * v - y * u)

    here, there = places[:, :2], np.roll(places[:, :2], 1, 0)
    apart = side(start, end, here) != side(start, end, there)
    return (apart & (side(here, there, start) != side(here, there, end))).any()


@pytest.mark.parametrize("is_jumbled", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_orbit_keeps_to_the_photos_and_out_of_walls(kind, is_jumbled):
    """A jumbled capture is in no order, and tilted, scaled and far from the origin."""
    capture = kind()
    matrix = similarity(3, 7, 5e5) if is_jumbled else np.eye(4)
    cameras = [moved(camera, matrix) for camera in capture.cameras]
    if is_jumbled:
        np.random.default_rng(0).shuffle(cameras)
    framing = frame_model(transform(capture.model, matrix), cameras, up=matrix[:3, 2])
    orbit = [moved(framing.camera(phase, 48, 27), np.linalg.inv(matrix)) for phase in PHASES]
    places = positions_of(orbit)

    assert cdist(places, positions_of(capture.cameras)).min(1).max() < capture.reach
    assert cdist(places, places).max() > capture.travel
    assert not any(crosses(places, *ends) for ends in capture.walls)
    rotations = np.array([camera.world_to_camera[:3, :3] for camera in orbit])
    assert np.abs(rotations[:, 0, 2]).max() < 1e-5 and (rotations[:, 1, 2] < 0).all()
    # It loops without a jump or a jolt.
    assert np.abs(rotations - np.roll(rotations, 1, 0)).max() < 0.16
    steps = places - np.roll(places, 1, 0)
    assert np.abs(steps - np.roll(steps, 1, 0)).max() < 0.4 * np.linalg.norm(steps, axis=1).max()
    renderer = renderer_for(capture.model)
    assert min(renderer.draw(camera).alpha.mean() for camera in orbit[::10]) > 0.5


def test_a_room_is_shown_all_round():
    framing = frame_model(room().model, room().cameras)
    x, y, _ = np.transpose([framing.camera(phase).world_to_camera[2, :3] for phase in PHASES])
    assert np.histogram(np.arctan2(y, x), 8, (-np.pi, np.pi))[0].min() > 5


@pytest.mark.parametrize("size", [(54, 96), (96, 72)])
def test_the_top_of_a_tall_subject_is_not_cut_off(size):
    """Only the few photos from further back hold all of it."""
    places = [camera.position.numpy() for camera in ring(24, height=1.5)]
    cameras = [looking(place, (0, 0, 1.3), size) for place in places]
    cameras += [looking(place * (2, 2, 1), (0, 0, 1.3), size) for place in places[::6]]
    framing = frame_model(merge([pillar(), floor()]), cameras)
    for camera in (framing.camera(phase, 160, 90) for phase in (None, *PHASES[::15])):
        top, foot = (pixel_of(camera, (0, 0, z))[1] for z in (3, 0.2))
        assert 0 < top < 20 and 60 < foot < 90


@pytest.mark.parametrize("degrees", [0, 100, 200])
@pytest.mark.parametrize("with_cameras", [True, False])
def test_the_first_view_is_of_the_side_with_something_on_it(degrees, with_cameras):
    face = np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), 0])
    subject = ball()
    is_marked = (subject.means.numpy() - (0, 0, 1)) @ face > 0.6
    subject.sh0[is_marked] = speckled(subject.means[is_marked], 1).sh0
    framing = frame_model(merge([subject, floor()]), ring() if with_cameras else [])
    assert framing.front @ face > 0.7
    back = framing.camera().position.numpy() - framing.target
    assert np.allclose(back[:2] / np.linalg.norm(back[:2]), framing.front[:2])


@pytest.mark.parametrize(
    "walls",
    [
        outline((-2.3, -5), (-2.3, 5)),
        outline((5, -1.6), (-1.6, -1.6), (-1.6, 5)),
        outline((-2.4, -2.4), (2.4, -2.4), (2.4, 2.4), (-2.4, 2.4), (-2.4, -2.4)),
    ],
)
def test_without_cameras_the_orbit_still_keeps_its_subject_in_sight(walls):
    parts = [ball(15_000), floor(3, 20), *(wall(*ends, gap=0.3) for ends in walls)]
    framing = frame_model(merge(parts), up=(0, 0, 1))
    places = positions_of(framing.camera(phase) for phase in PHASES)
    assert cdist(places, places).max() > 2
    for place in places:
        assert not any(crosses(np.array([place, (0, 0, 1)]), *ends) for ends in walls)


def test_a_camera_that_never_moved_still_gives_some_parallax():
    framing = frame_model(ball(300), ring()[:1] * 5)
    places = positions_of(framing.camera(phase) for phase in PHASES)
    assert 0.1 < cdist(places, places).max() < 0.5


@pytest.mark.parametrize("seed", range(24))
def test_any_few_cameras_give_an_orbit(seed):
    random = np.random.default_rng(seed)
    count, spread, turning = random.integers(1, 9), *random.choice([0, 1e-3, 1, 50], 2)
    places = (3, 0, 2) + spread * random.normal(size=(count, 3))
    heading = [(0, 0, -1), (0, 0, 1), (-1, 0, 0)][seed % 3]
    sights = heading + turning * random.normal(size=(count, 3))
    cameras = [looking(a, a + b, up=(0, 1, 1)) for a, b in zip(places, sights, strict=True)]
    framing = frame_model(ball(300)[: random.choice([0, 3, 300])], cameras, up=(0, 0, 1))
    orbit = positions_of(framing.camera(phase) for phase in PHASES[::10])
    assert cdist(orbit, places).min(1).max() < 2 * framing.distance
    assert np.linalg.norm(framing.front) == pytest.approx(1) and framing.camera().near > 0
