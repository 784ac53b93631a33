"""Things to fit: a mosaic of real photos, a lattice with thin parts and holes, and a cloud."""

import itertools
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate


def write_mosaic(bench, path: Path, side: int = 10_000) -> None:
    """Patches of different photos at their own resolution, so nothing repeats or is enlarged."""
    import tifffile

    side, patch = (64, 32) if bench.is_toy else (side, 500)
    folders = ("caliterra/images", "sceaux_photos", "fern/images", "fox/images", "bonsai/images")
    files = [
        sorted(p for p in (bench.data / name).rglob("*") if p.suffix.lower() in (".jpg", ".png"))
        for name in folders
    ]

    def patches():
        for file in filter(None, itertools.chain(*itertools.zip_longest(*files))):
            photo = np.asarray(Image.open(file).convert("RGB"))
            for top, left in itertools.product(
                *(range(0, n - patch + 1, patch) for n in photo.shape[:2])
            ):
                yield photo[top : top + patch, left : left + patch]

    source = patches()
    mosaic = tifffile.memmap(path, shape=(side, side, 3), dtype=np.uint8, photometric="rgb")
    for top, left in itertools.product(range(0, side, patch), repeat=2):
        mosaic[top : top + patch, left : left + patch] = next(source)
    mosaic.flush()


def write_lattice(bench, path: Path) -> None:
    """Three wire rings round a plate, and a pin through its hole. One is 1.5% as thick as wide."""
    import trimesh

    turned = trimesh.transformations.rotation_matrix
    parts = [trimesh.creation.annulus(0.12, 0.55, 0.03, sections=96)]
    for index, (radius, thickness) in enumerate([(0.66, 0.05), (0.82, 0.03), (1.0, 0.015)]):
        ring = trimesh.creation.torus(radius, thickness, 160, 24)
        parts.append(
            ring.apply_transform(
                turned(0.9 + 0.5 * index, [np.cos(2 * index), np.sin(2 * index), 0])
            )
        )
    parts.append(trimesh.creation.cylinder(0.02, 1.1, sections=24))
    trimesh.util.concatenate(parts).export(path)


def write_cloud(bench, path: Path) -> None:
    """Noise in octaves down to two voxels, cut off sharply at the cloud's edge."""
    side, generator = 64 if bench.is_toy else 192, torch.Generator().manual_seed(0)
    noise = torch.zeros(side, side, side)
    for cells in (side // 2**octave for octave in range(1, 7)):
        octave = torch.randn(1, 1, cells + 1, cells + 1, cells + 1, generator=generator)
        noise += interpolate(octave, noise.shape, mode="trilinear")[0, 0] * (3 / cells) ** 0.8
    steps = torch.linspace(-1, 1, side) ** 2
    reach = (steps[:, None, None] + steps[:, None] + steps).sqrt()
    np.save(path, (2 * (1.05 - reach) + 1.2 * noise).clamp(0, 1).numpy())
