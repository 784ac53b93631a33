import numpy as np
import pytest

from splatkit.exporting.paths import Tour, at_size, through_key_frames
from tests.exporting.worlds import BALL_CENTRE, looking, moved, pixel_of, ring


def positions(cameras):
    return np.array([camera.position.numpy() for camera in cameras])


def test_a_loop_meets_its_keys_and_has_no_seam():
    keys = ring(6)
    cameras = through_key_frames(keys, range(7), 60, closed=True)
    assert np.allclose(positions(cameras[::10]), positions(keys))
    places = positions(cameras)
    steps = np.linalg.norm(places - np.roll(places, 1, 0), axis=1)
    assert steps.max() < 1.05 * steps.min()
    assert max(np.abs(pixel_of(each, BALL_CENTRE) - (48, 36)).max() for each in cameras) < 1


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("held", [0, 1, 2])
@pytest.mark.parametrize("tremor", [0, 1e-5])
def test_a_key_frame_given_twice_holds(held, closed, tremor):
    keys = ring(4)[:3]
    keys.insert(held + 1, looking(keys[held].position.numpy() + tremor, BALL_CENTRE))
    cameras = through_key_frames(keys, range(4 + closed), 40 if closed else 31, closed=closed)
    for camera in cameras[10 * held : 10 * held + 11]:
        np.testing.assert_allclose(camera.world_to_camera, keys[held].world_to_camera, atol=1e-4)
    # It comes to rest and sets off gently.
    steps = np.linalg.norm(np.diff(positions(cameras), axis=0), axis=1)
    assert np.abs(np.diff(steps)).max() < 0.4 * steps.max()


def test_a_pan_stays_in_its_place_and_a_dolly_keeps_its_aim_and_lens():
    keys = [
        looking((9, 0, 1), (0, 5, 1), focal=50),
        looking((4, 0, 1), (0, 3, 1)),
        looking((4, 0, 1), (0, 0, 1)),
        looking((4, 2, 1), (0, 2, 1)),
        looking((0, 6, 3), (0, 0, 1), focal=300),
    ]
    cameras = through_key_frames(keys, range(5), 41)
    assert np.allclose(positions(cameras[10:21]), (4, 0, 1))
    assert np.allclose([c.world_to_camera[2, :3] for c in cameras[20:31]], (-1, 0, 0))
    assert np.allclose([c.K[1, 1] for c in cameras[10:31]], 110)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_tour_is_steady_whatever_the_shake_and_order_of_the_photos(shuffled):
    random = np.random.default_rng(0)
    photos = [
        looking(position + random.normal(0, 0.05, 3), BALL_CENTRE + random.normal(0, 0.05, 3))
        for position in positions(ring(40, degrees=(0, 270)))
    ]
    numbers = random.permutation(40) if shuffled else range(40)
    cameras = Tour(photos, [f"{number}.jpg" for number in numbers], 4.5).cameras(100)
    steps = np.diff(positions(cameras), axis=0)
    lengths = np.linalg.norm(steps, axis=1)
    assert lengths.sum() == pytest.approx(4 * 1.5 * np.pi, rel=0.1)
    assert np.linalg.norm(np.diff(steps, axis=0), axis=1).max() < 0.3 * lengths.mean()
    assert max(np.abs(pixel_of(each, BALL_CENTRE) - (48, 36)).max() for each in cameras) < 3


def test_a_tour_at_map_coordinates_is_the_same_tour():
    matrix = np.eye(4)
    matrix[:3, 3] = 5e6
    names = [f"{index}.jpg" for index in range(12)]
    near, far = (Tour(c, names, 4.5) for c in (ring(), [moved(c, matrix) for c in ring()]))
    assert np.allclose(positions(far.cameras(9)) - 5e6, positions(near.cameras(9)), atol=1e-6)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_tour_of_one_place_stands_still(count):
    camera = ring()[0]
    tour = Tour([camera] * count, list("abcde")[:count], 4.5)
    assert np.allclose(positions(tour.cameras(3)), camera.position)


def test_a_wider_picture_shows_more_at_the_sides():
    camera, point = ring()[0], (0.3, 0.4, 0.5)
    wider = pixel_of(at_size(camera, 400, 144), point)
    assert np.allclose(wider - (200, 72), 2 * (pixel_of(camera, point) - (48, 36)))
