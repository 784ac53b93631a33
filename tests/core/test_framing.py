import math

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatkit.core.framing import frame_model
from splatkit.core.transforms import merge, move, transform
from tests.exporting.worlds import BALL_CENTRE, ball, floor, looking, moved, pixel_of, ring

PHASES = np.arange(8) / 8


def similarity(seed, scale, shift):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = scale * Rotation.random(None, seed).as_matrix(), shift
    return matrix


@pytest.mark.parametrize("with_cameras", [True, False])
@pytest.mark.parametrize(("seed", "scale", "shift"), [(0, 1, 0), (1, 1e-3, 0), (2, 30, 5e6)])
def test_the_subject_is_upright_and_in_view_in_any_world(with_cameras, seed, scale, shift):
    matrix = similarity(seed, scale, shift)
    model = transform(merge([ball(), floor(12, 40)]), matrix)
    framing = frame_model(model, [moved(camera, matrix) for camera in ring() if with_cameras])
    up, centre = matrix[:3, 2] / scale, (matrix @ [*BALL_CENTRE, 1])[:3]
    assert framing.up @ up > math.cos(math.radians(2))
    assert np.linalg.norm(framing.centre - centre) < 0.15 * scale
    for phase in PHASES:
        camera = framing.camera(phase, 200, 100)
        x, y = pixel_of(camera, centre + scale * up)
        assert x == pytest.approx(100, abs=6) and -5 < y < 25
        assert (camera.position.numpy() - centre) @ up > 0


@pytest.mark.parametrize(("columns", "rows"), [(2, 1), (10, 1), (4, 4)])
def test_equal_parts_are_all_in_view(columns, rows):
    places = [np.array([12.0 * x, 12.0 * y, 0]) for x in range(columns) for y in range(rows)]
    model = merge([move(merge([ball(600), floor(3, 10)]), place) for place in places])
    framing = frame_model(model)
    assert framing.up.tolist() == [0, 0, 1]
    for phase in PHASES:
        camera = framing.camera(phase, 160, 90)
        pixels = np.array([pixel_of(camera, place + BALL_CENTRE) for place in places])
        assert ((pixels > 0) & (pixels < (160, 90))).all()


def test_the_orbit_goes_round_and_closes():
    framing = frame_model(ball(300), ring())
    x, y, z = np.transpose([framing.camera(phase).position for phase in (0, 0.25, 0.5, 1)])
    np.testing.assert_allclose((x + 1j * y) / (x + 1j * y)[0], [1, 1j, -1, 1], atol=1e-6)
    np.testing.assert_allclose([np.hypot(x, y), z], [[4] * 4, [3] * 4])


@pytest.mark.parametrize("converging", [True, False])
def test_the_orbit_stays_on_the_photographed_side(converging):
    parallel = [looking([5, y, 1], [0, y, 1]) for y in np.linspace(-0.5, 0.5, 5)]
    framing = frame_model(ball(), ring(degrees=(-30, 30)) if converging else parallel)
    assert framing.up.tolist() == [0, 0, 1]
    sideways = [framing.camera(phase).position[1].item() for phase in PHASES]
    assert 0.2 < max(sideways) < 2 and -2 < min(sideways) < -0.2


def test_a_survey_that_looks_straight_down_is_shown_whole():
    places = [(x, y) for x in range(-5, 6, 2) for y in range(-5, 6, 2)]
    cameras = [looking([x, y, 2], [x, y, 0], up=(0, (-1) ** (x // 2), 0)) for x, y in places]
    framing = frame_model(floor(), cameras)
    assert framing.up.tolist() == [0, 0, 1]
    np.testing.assert_allclose(framing.centre, 0, atol=0.01)
    assert 5 < framing.radius < 9


def test_photos_stored_on_their_side():
    quarter = np.array([[0, 1.0, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    cameras = [*ring(height=2), *ring(height=4)]
    turned = [c.replace(world_to_camera=quarter @ c.world_to_camera.numpy()) for c in cameras]
    assert frame_model(ball(300), turned).up.tolist() == [0, 0, 1]


@pytest.mark.parametrize("count", [0, 1, 2, 200])
@pytest.mark.parametrize("cameras", [0, 1])
def test_models_with_next_to_nothing(count, cameras):
    model = ball(300)[:count]
    model.means[:] = 1
    model.means[1:2] = math.nan
    framing = frame_model(model, ring()[:cameras], up=(0, -2, 0))
    assert framing.up.tolist() == [0, -1, 0]
    assert framing.camera().world_to_camera.isfinite().all() and framing.radius > 0


@pytest.mark.parametrize("ahead", [0.01, 4])
def test_a_drone_that_keeps_its_heading_has_the_ground_below(ahead):
    places = [(x, y) for x in (-4, 0, 4) for y in (-4, 0, 4)]
    cameras = [looking((x, y - ahead, 4), (x, y, 0)) for x, y in places]
    assert frame_model(floor(), cameras).up.tolist() == [0, 0, 1]


def test_cameras_overrule_the_worlds_z_only_if_they_agree():
    leaning = [0.09, 0, 1] / np.linalg.norm([0.09, 0, 1])
    assert frame_model(ball(300), ring(up=leaning)).up == pytest.approx(leaning, abs=1e-3)
    shaky = [*ring(up=(0.2, 0.1, 1)), *ring(up=(-0.05, -0.1, 1))]
    assert frame_model(ball(300), shaky).up.tolist() == [0, 0, 1]
