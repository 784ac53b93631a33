"""The part of a scene that is worth meshing, and how finely its photos resolve it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.transforms import even_directions
from splatkit.methods.drawing import Renderer
from splatkit.scenes import Scene
from splatkit.scenes.measures import clearances, face_one_way

_CLEAR_SHARE = 0.9  # Of the way to the nearest solved points.
_PROBE_VIEWS = 64
_PROBE_SIDE = 128
_FARTHEST = 4  # In median depths. What lies beyond is sky or too coarse to fuse.


@dataclass(frozen=True, eq=False)
class Region:
    """A box in world coordinates, less what lies beyond `radius` from its middle."""

    low: np.ndarray
    high: np.ndarray
    radius: float = math.inf
    pixel_size: float = 0.0

    @property
    def middle(self) -> np.ndarray:
        return (self.low + self.high) / 2

    def holds(self, points: np.ndarray) -> np.ndarray:
        local = points - self.middle
        inside = np.abs(local) <= (self.high - self.low) / 2
        in_ball = np.einsum("...i,...i", local, local) <= self.radius**2
        return inside[..., 0] & inside[..., 1] & inside[..., 2] & in_ball


def past_haze(cameras: Sequence[Camera], scene: Scene) -> list[Camera]:
    """The scene's `cameras`, blind to the sheets that training hangs in front of a survey's."""
    own = [view.camera for view in scene.views]
    if not face_one_way(own):
        return list(cameras)
    nears = (_CLEAR_SHARE * clearances(own, scene.points)).tolist()
    pairs = zip(cameras, nears, strict=True)
    return [camera.replace(near=max(camera.near, near)) for camera, near in pairs]


def choose_region(
    model: Renderer,
    cameras: Sequence[Camera],
    *,
    box: Sequence[float] | None = None,
    surroundings: bool = False,
) -> Region:
    """`box` (low corner, then high), else the subject that cameras circle, else all they see."""
    points, pixel_sizes = probe(model, cameras)
    if box is not None:
        low, high = np.reshape(box, (2, 3)).astype(float)
        if not (np.isfinite(box).all() and (low < high).all()):
            raise InputError("--box", f"is {list(box)}", "Give the low corner, then the high one")
        region = Region(low, high)
    else:
        low, high = np.quantile(points, [0.002, 0.998], axis=0)
        region = Region(low - 0.05 * (high - low).max(), high + 0.05 * (high - low).max())
        if not surroundings and (framing := model.framing(cameras)).is_circled:
            # The framing fits the shorter side of the photos; a subject may fill their diagonal.
            camera = cameras[0]
            radius = framing.radius * math.hypot(camera.width, camera.height)
            radius /= min(camera.width, camera.height)
            subject = Region(framing.centre - radius, framing.centre + radius, radius)
            region = subject if subject.holds(points).mean() > 0.05 else region
    inside = region.holds(points)
    # A small box may slip between the probe's pixels.
    pixel_size = np.median(pixel_sizes[inside] if inside.any() else pixel_sizes)
    return replace(region, pixel_size=float(pixel_size))


def probe(model: Renderer, cameras: Sequence[Camera]) -> tuple[np.ndarray, np.ndarray]:
    """Surface points [N, 3] that some cameras see well, and a photo pixel's size at each."""
    points, depths, pixel_sizes = [], [], []
    # The outermost too, or the rim of a large survey would be cut off.
    positions = np.array([camera.position.tolist() for camera in cameras])
    outermost = (positions @ even_directions(_PROBE_VIEWS).numpy().T).argmax(0)
    chosen = {*range(0, len(cameras), len(cameras) // _PROBE_VIEWS + 1), *outermost.tolist()}
    for camera in (cameras[index] for index in sorted(chosen)):
        small = with_longer_side(camera, _PROBE_SIDE)
        depth = model.surface_depth(small).cpu().numpy()
        points.append(back_project(small, depth)[depth > 0])
        depths.append(depth[depth > 0])
        pixel_sizes.append(depths[-1] / camera.K[0, 0].item())
    distances = np.concatenate(depths)
    if not len(distances):
        remedy = "Pass the scene that the model was trained on"
        raise InputError("--scene", "has no camera that sees the model", remedy)
    near = distances < _FARTHEST * np.median(distances)
    return np.concatenate(points)[near], np.concatenate(pixel_sizes)[near]


def with_longer_side(camera: Camera, pixels: float) -> Camera:
    scale = pixels / max(camera.width, camera.height)
    return camera.resized(*(max(round(scale * side), 2) for side in (camera.width, camera.height)))


def back_project(camera: Camera, depth: np.ndarray) -> np.ndarray:
    """The float64 world point [H, W, 3] of each pixel of a pinhole's depth map."""
    (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
    x = (np.arange(camera.width) + 0.5 - cx) / fx
    y = (np.arange(camera.height)[:, None] + 0.5 - cy) / fy
    to_world = np.linalg.inv(camera.world_to_camera.double().numpy())
    return np.stack([x * depth, y * depth, depth], -1) @ to_world[:3, :3].T + to_world[:3, 3]
