"""Trace rays that no pinhole has: a 360-degree panorama and a LiDAR sweep, from above a model.

python examples/04_lidar.py runs/demo panorama.png
"""

import math
import sys

import torch
from PIL import Image

import splatkit


def sphere(elevations: torch.Tensor, columns: int) -> torch.Tensor:
    """Directions [len(elevations), columns, 3] around the z axis. Elevations are in degrees."""
    azimuths = (torch.arange(columns) + 0.5) * (-2 * math.pi / columns)
    up, around = torch.meshgrid(elevations.deg2rad(), azimuths, indexing="ij")
    return torch.stack([up.cos() * around.cos(), up.cos() * around.sin(), up.sin()], -1)


def main(path: str, picture: str) -> None:
    model = splatkit.load(path, device="auto")
    sensor = model.means.median(0).values.cpu().double() + torch.tensor(
        model.offset, dtype=torch.float64
    )
    sensor[2] += 2

    panorama = splatkit.trace(model, sensor, sphere(torch.linspace(89.5, -89.5, 128), 256))
    Image.fromarray(panorama.rgb.clamp(0, 1).mul(255).byte().cpu().numpy()).save(picture)

    beams = sphere(torch.linspace(-30, -80, 16), 360)
    sweep = splatkit.trace(model, sensor, beams, distance="median", near=0.05, far=100)
    ranges = sweep.distance.cpu()
    points = (sensor + ranges[..., None] * beams)[ranges > 0]
    print(f"{len(points)} of {ranges.numel()} beams return from {ranges[ranges > 0].median():.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
