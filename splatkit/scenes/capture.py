"""What a layout's reader reports, before any photo is opened or anything is checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from splatkit.core.errors import InputError
from splatkit.core.geometry import quaternion_to_matrix, rotation_fault
from splatkit.scenes.lens import Intrinsics

Split = Literal["", "train", "test", "val"]
Y_UP, Z_UP = (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)


@dataclass(eq=False)
class Frame:
    """One posed photo.

    Attributes:
        photo: Where the layout says it is. It may be missing, or spelled in another case.
        world_to_camera: 4x4 float64 in OpenCV axes, possibly not finite.
        intrinsics: Or a function of the photo's width and height, where the layout has no size.
        sightings: [n, 5] some world points that this photo saw, each followed by its pixel.
        depth_range: The nearest and farthest depth in view, where the layout states them.
        border: The width, as a share of the longer side, of a rim that holds no picture.
    """

    name: str
    photo: Path
    world_to_camera: np.ndarray
    intrinsics: Intrinsics | Callable[[int, int], Intrinsics]
    split: Split = ""
    mask: Path | None = None
    depth: Path | None = None
    depth_confidence: Path | None = None
    time: float | None = None
    sightings: np.ndarray | None = None
    depth_range: tuple[float, float] | None = None
    border: float = 0.0


@dataclass(eq=False)
class Capture:
    """Frames and points in the input's own coordinates.

    Attributes:
        source: The file or folder that holds the cameras; errors about them name it.
        root: The folder that options and `masks/` are relative to.
        points: [P, 3] float64. `colors` is [P, 3] from 0 to 1.
        cloud: A PLY point cloud that the layout names in place of `points`.
        cloud_folder: Where a PLY that the layout does not name may be its point cloud.
        unposed: How many photos lie among the posed ones but have no pose.
        depth_scale: Scene units per stored depth value, or 0 where the layout does not say.
        seconds: The length of a clip, or 0 where the layout does not say.
        up: Which way is up, where the layout says.
        solve: The folder of splatkit's own solve, where the cameras are from one.
        notes: Choices made for the user. `warnings` are things that are wrong.
        left_out: What is wrong with each photo or camera that cannot be used, by name.
        passed_over: Names that count for the split even where they have no frame.
    """

    layout: str
    source: Path
    root: Path
    frames: list[Frame]
    points: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    colors: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.float32))
    cloud: Path | None = None
    cloud_folder: Path | None = None
    unposed: int = 0
    depth_scale: float = 0.0
    seconds: float = 0.0
    georeference: dict[str, Any] | None = None
    up: tuple[float, float, float] | None = None
    solve: Path | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    left_out: dict[str, InputError] = field(default_factory=dict)
    passed_over: list[str] = field(default_factory=list)

    @contextmanager
    def leaving_out(self, name: str) -> Iterator[None]:
        """Note an InputError in the block as the reason to go on without the photo `name`."""
        try:
            yield
        except InputError as error:
            self.left_out[name] = error.with_traceback(None)


def pose_matrix(rotation: np.ndarray, translation: np.ndarray) -> np.ndarray:
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = rotation, translation
    return pose


def from_camera_to_world(matrix: np.ndarray, *, opengl: bool) -> np.ndarray:
    """World-to-camera in OpenCV axes from a 3x4 or 4x4 camera-to-world matrix.

    A uniform scale on the camera's axes, which Blender and Metashape leave there, is dropped.
    """
    if matrix.shape not in ((3, 4), (4, 4)):
        raise ValueError(f"the pose has shape {matrix.shape}, not 4x4")
    if len(matrix) == 4 and matrix[3, :3].any() and not matrix[:3, 3].any():
        matrix = matrix.T  # Stored by columns: the position is in the last row.
    axes = matrix[:3, :3] * ((1, -1, -1) if opengl else 1)
    with np.errstate(all="ignore"):
        rotation = axes.T / np.sqrt(np.square(axes).sum() / 3)
        if is_rotation(rotation):
            # As rounded in the file, times a position in the millions, it would miss by metres.
            left, _, right = np.linalg.svd(rotation)
            rotation = left @ right
        return pose_matrix(rotation, -rotation @ matrix[:3, 3])


def from_quaternion(values: np.ndarray, *, opengl: bool) -> np.ndarray:
    """Likewise from the qx, qy, qz, qw, x, y and z of a camera-to-world pose."""
    x, y, z, w, *position = values.reshape(7)
    if not 0.9 < np.linalg.norm(values[:4]) < 1.1:
        raise ValueError("its rotation is no unit quaternion")
    rotation = quaternion_to_matrix(np.array([w, x, y, z], np.float64))
    return from_camera_to_world(pose_matrix(rotation, np.array(position)), opengl=opengl)


def is_rotation(matrix: np.ndarray) -> bool:
    """Whether a 3x3 matrix is a rotation, to the two or three digits that some files keep."""
    return bool(np.isfinite(matrix).all()) and rotation_fault(matrix.tolist()) is None
