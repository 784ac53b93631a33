import errno

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatkit import Camera, Gaussians, InputError
from splatkit.core import transforms
from splatkit.core.files import atomic_path
from splatkit.core.sizes import format_size, parse_size
from splatkit.raster.checks import sample_model

K = [[50.0, 0, 20], [0, 60, 15], [0, 0, 1]]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"world_to_camera": np.eye(3)}, "4x4"),
        ({"world_to_camera": np.eye(4) + np.eye(4, k=-3)}, "transposed"),
        ({"world_to_camera": np.diag([1, 0, 1, 1])}, "singular"),
        ({"world_to_camera": np.diag([1, -1, 1, 1])}, "mirrored"),
        ({"world_to_camera": np.diag([2, 2, 2, 1])}, "scaled by 2"),
        ({"world_to_camera": torch.diag(torch.tensor([1, 1, 0.9, 1])).requires_grad_()}, "by 0.9"),
        ({"world_to_camera": np.eye(4) + np.diag([0.1, 0, 0], 1)}, "sheared"),
        ({"world_to_camera": np.diag([1, 1, np.inf, 1])}, "infinity"),
        ({"K": np.transpose(K)}, "fx"),
        ({"K": np.full((3, 3), np.nan)}, "NaN"),
        ({"width": 0}, "width"),
        ({"height": 1.5}, "height"),
        ({"lens": "zoom"}, "zoom"),
        ({"near": 0}, "near"),
    ],
)
def test_a_bad_camera_is_named(change, named):
    with pytest.raises(InputError, match=named):
        Camera(np.eye(4), K, 40, 30).replace(**change)


def test_rounded_and_nudged_rotations_are_cameras():
    for turn in Rotation.random(200, random_state=0).as_matrix():
        pose = np.column_stack([turn, (5e6, -3, 2)])
        for near in (pose.round(3), torch.tensor(pose).float(), pose + 5e-3 * np.eye(3, 4)):
            assert np.allclose(Camera(near, K, 40, 30).world_to_camera[:3], near)


def test_resizing_scales_each_axis():
    assert Camera(np.eye(4), K, 40, 30).resized(20, 10).K.tolist() == [
        [25, 0, 10],
        [0, 20, 5],
        [0, 0, 1],
    ]


def test_columns_of_unequal_length_are_named():
    with pytest.raises(InputError, match="sh0"):
        Gaussians.from_columns(sample_model(5).columns() | {"sh0": torch.zeros(4, 3)})


def test_pruning_without_cameras_keeps_as_much_of_a_finely_captured_part():
    coarse = sample_model(2048)
    fine = transforms.move(transforms.scale(coarse, 0.01), (100, 100, 100))
    kept = transforms.merge([coarse, fine]).at(0.5)
    assert (kept.means[:, 0] > 50).float().mean() == pytest.approx(0.5, abs=0.02)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "scene.ply"
    path.write_text("old")
    with pytest.raises(InputError, match="No space"), atomic_path(path) as partial:
        partial.write_text("half")
        raise OSError(errno.ENOSPC, "No space left")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_sizes():
    texts = ["5MB", "5 mb", "1.5GiB", ".5k", "12"]
    assert [parse_size("size", text) for text in texts] == [5e6, 5e6, 1.5 * 2**30, 500, 12]
    assert [format_size(size) for size in (12, 999_700, 1.73e6)] == ["12 B", "1 MB", "1.73 MB"]
    for text in ("", "0", "-1MB", "MB", "5 miles"):
        with pytest.raises(InputError):
            parse_size("size", text)
