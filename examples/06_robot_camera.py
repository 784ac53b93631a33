"""Simulate a robot's RGB-D camera, with the mask of an object that slides through the scene.

python examples/06_robot_camera.py runs/demo frames
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import splatkit


def main(path: str, out: str) -> None:
    room = splatkit.load(path, device="auto")
    middle = room.means.median(0).values
    size = float((room.means - middle).norm(dim=1).median())
    centre = middle.cpu().double().numpy() + room.offset

    # Any model serves as the object. This one is the scene's own middle, brought to the origin.
    to_origin = np.eye(4)
    to_origin[:3, 3] = -centre
    part = room[(room.means - middle).norm(dim=1) < 0.7 * size].transformed(to_origin)
    player = splatkit.Player(room, objects=[part])

    # OpenCV axes: x right, y down, z forward. The camera looks down the world's z axis.
    camera_to_world = np.diag([1.0, -1.0, -1.0, 1.0])
    camera_to_world[:3, 3] = centre + np.array([0, 0, 3 * size])
    K = [[300.0, 0, 160], [0, 300.0, 120], [0, 0, 1]]
    camera = splatkit.Camera(np.linalg.inv(camera_to_world), K, 320, 240)

    Path(out).mkdir(exist_ok=True)
    for number, along in enumerate(np.linspace(-0.5, 0.5, 5)):
        cos, sin = math.cos(along * math.pi), math.sin(along * math.pi)
        pose = np.eye(4)
        pose[:3, :3] = 0.5 * np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        pose[:3, 3] = centre + size * np.array([along, 0, 1.5])

        # A sensor reports one surface, so its depth is the median and not a mean across edges.
        frame = player.render(camera, [pose], depth="median")
        mask = (frame.features[..., 0] > 0.5).cpu()
        images = {
            "rgb": frame.rgb.clamp(0, 1).mul(255).round().to(torch.uint8),
            "depth": frame.depth.mul(1000).round().clamp(0, 65535).to(torch.uint16),
            "mask": mask,
        }
        for name, image in images.items():
            Image.fromarray(image.cpu().numpy()).save(Path(out, f"{name}_{number}.png"))
        column, depth = mask.nonzero()[:, 1].float().mean(), frame.depth.cpu()[mask].median()
        print(f"The object is at column {column:.0f} and depth {depth:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
