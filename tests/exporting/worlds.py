"""Models of simple surfaces, and cameras to see them with."""

import math

import numpy as np
import torch

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.harmonics import rgb_to_sh0
from splatkit.core.transforms import even_directions

RED, GREEN = (0.8, 0.2, 0.1), (0.1, 0.6, 0.2)
BALL_CENTRE = np.array([0.0, 0, 1])


def dots(points, size, colors, **attributes):
    """Opaque round Gaussians."""
    means = torch.as_tensor(points).float()
    count = len(means)
    return Gaussians(
        means,
        torch.full((count, 3), math.log(size)),
        torch.eye(4)[:1].repeat(count, 1),
        torch.full((count,), 6.0),
        rgb_to_sh0(torch.as_tensor(colors).float().expand(count, 3)),
        torch.zeros(count, 0, 3),
        **attributes,
    )


def ball(count=6000):
    """Red, of radius 1, standing on z = 0."""
    return dots(even_directions(count).numpy() + BALL_CENTRE, 2 / math.sqrt(count), RED)


def floor(reach=6.0, side=60):
    """A green square at z = 0."""
    x, y = np.meshgrid(*[np.linspace(-reach, reach, side)] * 2)
    return dots(np.stack([x, y, 0 * x], -1).reshape(-1, 3), 1.2 * reach / side, GREEN)


def looking(position, target, size=(96, 72), focal=110.0, up=(0, 0, 1)):
    forward = np.subtract(target, position) / np.linalg.norm(np.subtract(target, position))
    right = np.cross(forward, up) / np.linalg.norm(np.cross(forward, up))
    rotation = np.stack([right, np.cross(forward, right), forward])
    K = [[focal, 0, size[0] / 2], [0, focal, size[1] / 2], [0, 0, 1]]
    return Camera(np.column_stack([rotation, -rotation @ position]), K, *size)


def ring(count=12, height=3.0, degrees=(0, 360), **options):
    """Cameras that look at the ball from 4 units to its side."""
    angles = np.radians(np.linspace(*degrees, count, endpoint=False))
    positions = np.column_stack([4 * np.cos(angles), 4 * np.sin(angles), [height] * count])
    return [looking(position, BALL_CENTRE, **options) for position in positions]


def moved(camera, matrix):
    """The camera in a world to which the 4x4 similarity `matrix` was applied."""
    scale = np.cbrt(np.linalg.det(matrix[:3, :3]))
    pose = camera.world_to_camera.numpy() @ np.linalg.inv(matrix)
    return camera.replace(world_to_camera=scale * pose[:3], near=scale * camera.near)


def pixel_of(camera, point):
    x, y, z = camera.K.numpy() @ (camera.world_to_camera.numpy() @ [*point, 1])[:3]
    return np.array([x, y]) / z
