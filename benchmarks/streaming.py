"""Streamed scenes: what a city costs to export, and how good a coarse level is.

    python benchmarks/streaming.py city WORK --millions 5 50
    python benchmarks/streaming.py tenth WORK MODEL SCENE --splat-transform PATH

`city` leaves each export in WORK/cityN. `tenth` scores a tenth of the Gaussians on the held-out
photos, and leaves a picture of each method in WORK; PATH is the command of npm's
@playcanvas/splat-transform. With OMP_NUM_THREADS=1, times are one core's processor time.
"""

import math
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import tyro
from scipy.spatial import KDTree

import splatkit
from splatkit.api.inputs import scene_for
from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import matrix_to_quaternion
from splatkit.core.harmonics import rgb_to_sh0
from splatkit.core.images import write_png
from splatkit.core.memory import peak_bytes
from splatkit.core.transforms import merge, turned_back
from splatkit.formats.packing import as_gaussians
from splatkit.formats.ply import write_ply_parts
from splatkit.formats.sog.reader import read_sog_parts
from splatkit.methods.drawing import renderer_for
from splatkit.scenes.synth.city import City
from splatkit.scenes.synth.rays import srgb, unit
from splatkit.scenes.synth.truth import describe

_DISTRICT_METRES, _DISTRICT_ROWS = 216.0, 500_000
_MARGIN, _HEIGHT = 30, 150
_TENTH = 3  # The level that has a tenth of the Gaussians.


def district(count: int) -> Gaussians:
    """Flat Gaussians on what slanted rays meet in a square of `synth city`, with z up."""
    random = np.random.default_rng(0)
    world, found = City(describe("city"), 1000), []
    while sum(map(len, found)) < count:
        rays = min(count, 1 << 16)
        aims = random.uniform(-_MARGIN, _DISTRICT_METRES + _MARGIN, (3, rays)) * [[1], [1], [0]]
        slants = np.vstack([random.uniform(-1, 1, (2, rays)), -np.ones(rays)])
        origins, directions = (
            x.astype(np.float32) for x in (aims - _HEIGHT * slants, unit(slants))
        )
        hits = world.shade(origins, directions)
        rows = np.vstack([origins + directions * hits.distance, srgb(hits.colour)]).T
        found.append(rows[((rows[:, :2] >= 0) & (rows[:, :2] < _DISTRICT_METRES)).all(1)])
    means, colours = torch.from_numpy(np.vstack(found)[:count]).float().split(3, 1)
    gaps, neighbours = (torch.tensor(found) for found in KDTree(means).query(means, 8))
    around = means[neighbours] - means[neighbours].mean(1, keepdim=True)
    axes = torch.linalg.eigh(around.mT @ around).eigenvectors
    scales = gaps[:, -1:].float() * torch.tensor([0.05, 0.5, 0.5])
    quaternions = matrix_to_quaternion(axes * axes.det()[:, None, None])
    columns = means, scales.log(), quaternions, torch.full((count,), 1.5), rgb_to_sh0(colours)
    return Gaussians(*columns, torch.zeros(count, 0, 3), up=(0, 0, 1), background=(0.6, 0.7, 0.9))


def districts(count: int) -> Iterator[Gaussians]:
    """Copies on a grid. Each has noise of its own, as training leaves, which no file compresses."""
    one = district(min(count, _DISTRICT_ROWS))
    copies, generator = math.ceil(count / len(one)), torch.Generator().manual_seed(0)
    side = math.ceil(math.sqrt(copies))
    noise = {"means": 0.02, "log_scales": 0.2, "quaternions": 0.03, "opacity_logits": 1, "sh0": 0.1}
    for number in range(copies):
        copy = one[: count - number * len(one)].map_columns(torch.clone)
        for name, deviation in noise.items():
            column = getattr(copy, name)
            column += deviation * torch.randn(column.shape, generator=generator)
        copy.means[:, :2] += _DISTRICT_METRES * (torch.tensor(divmod(number, side)) - side / 2)
        yield copy


def city(work: Path, /, millions: tuple[float, ...] = (5, 50), steps: int | None = None) -> None:
    """The peak of memory is the whole process's so far, so let the sizes rise."""
    print("| Gaussians | Seconds | For a million | Peak, GB | Levels | MB | First picture, MB |")
    print("|---" * 7 + "|")
    for size in millions:
        count, source = round(size * 1e6), work / f"city{size:g}.ply"
        write_ply_parts(districts(count), count, source)
        began, out = time.process_time(), work / f"city{size:g}/lod-meta.json"
        facts = splatkit.export(source, out, steps=steps)
        seconds, peak = time.process_time() - began, peak_bytes(torch.device("cpu"))
        source.unlink()
        cost = f"{seconds:.0f} | {seconds / size:.1f} | {peak / 1e9:.2f} | {len(facts['levels'])}"
        sizes = f"{facts['bytes'] / 1e6:.1f} | {facts['first_picture_bytes'] / 1e6:.2f}"
        print(f"| {facts['gaussians']:,} | {cost} | {sizes} |", flush=True)


def tenth(
    work: Path,
    model: Path,
    scene: Path,
    /,
    splat_transform: Path | None = None,
    downscale: float | None = None,
    steps: int | None = None,
) -> None:
    """Our levels are scored as their SOG files decode, and the others as unrounded PLYs."""
    capture = scene_for(model, scene, downscale)
    bare = model / "scene.ply" if model.is_dir() else model  # A run would bring its photos along.
    print("| Method | Gaussians | PSNR | SSIM | Seconds |\n" + "|---" * 5 + "|")

    def report(name: str, result: Gaussians, began: float | None = None) -> None:
        seconds = "" if began is None else f"{time.process_time() - began:.0f}"
        scores = splatkit.evaluate(result, capture, lpips=False)
        print(f"| {name} | {len(result):,} | {scores.psnr:.2f} | {scores.ssim:.3f} | {seconds} |")
        picture = renderer_for(result).draw(capture.in_world("test")[0].camera).as_bytes()
        write_png(work / f"{name}.png", picture)

    report("Whole", whole := splatkit.load(bare))
    index, pruned, theirs = work / "lod-meta.json", work / "pruned.ply", work / "decimated.ply"
    for name, source, options in (
        ("Merged only", bare, {"steps": 0}),
        ("Ours, no scene", bare, {"steps": steps}),
        ("Ours, scene", model, {"steps": steps, "scene": capture}),
    ):
        began = time.process_time()
        splatkit.export(source, index, **options)
        parts = [*map(as_gaussians, read_sog_parts(index, _TENTH))]
        report(name, level := turned_back(merge(parts)), began)
    for name, given in (("Dropped, no scene", None), ("Dropped, scene", capture)):
        began = time.process_time()
        splatkit.export(bare, pruned, keep=len(level), scene=given)
        report(name, splatkit.load(pruned), began)
    for flag in ("--decimate", "--decimate-adaptive") if splat_transform else ():
        words = splat_transform, "-q", "-w", "-g", "cpu", bare, flag, len(level), theirs
        subprocess.run([*map(str, words)], check=True)
        look = {name: getattr(whole, name) for name in ("background", "antialiased", "offset")}
        report(f"splat-transform {flag}", replace(splatkit.load(theirs), **look))


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"city": city, "tenth": tenth})
