"""Real cameras beside pinholes: how right their pictures are, and how long they and batches take.

    python benchmarks/lenses.py MODEL SCENE [--device cuda] [--pictures FOLDER]

Each camera stands where some of the scene's do. It is scored against a pinhole at the same pose
with twice the pixels a side, warped by its lens. A rolling shutter takes a pinhole for each strip
of rows, and a camera too wide for one pinhole takes a mosaic of narrow ones. Splats keep their blur
of 0.3 of the camera's own square pixels. Times are beside a pinhole with as many pixels, and on a
CPU they are CPU time. Exits with 1 where a distorted pinhole misses 35 dB or 1.5 times.

Thinner: the score where the blur is left at 0.3 of the fine pixels.
Two mosaics: how well two of them agree, since each pinhole draws a large Gaussian its own way.
No large ones: the score without the Gaussians whose deviation is over 3% of their distance.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, normalize

import splatkit
from splatkit.core import optics
from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.core.images import psnr, to_bytes, write_png
from splatkit.core.rays import is_blind, pixel_centres, rays_at
from splatkit.raster.blend import blend
from splatkit.raster.project import project
from splatkit.raster.structs import ProjectionSettings
from splatkit.scenes.scene import world_cameras

LEAST_DECIBELS, MOST_TIMES = 35, 1.5
FINENESS, STRIPS, MOSAIC = 2, 24, 150
LARGE = 0.03
CPU = torch.device("cpu")


def real_cameras(pinhole: Camera, step: float) -> dict[str, Camera]:
    """`step` is how far the rolling shutter moves."""
    width, height = pinhole.width, pinhole.height

    def fisheye(degrees: float) -> Camera:
        K = pinhole.K.clone()
        K[0, 0] = K[1, 1] = math.hypot(width, height) / math.radians(degrees)
        return pinhole.replace(K=K, lens="fisheye", distortion=(-0.02, 0.003, 0, 0))

    moved = torch.eye(4, dtype=torch.float64)
    moved[:3, :3] = optics.turned(torch.tensor([0.02, 0.08, 0]).double(), moved[:3, :3])
    moved[0, 3] = step
    side = round(math.sqrt(width * height / 2))
    return {
        "Pinhole": pinhole,
        "Barrel distortion": pinhole.replace(distortion=(-0.28, 0.09, 0.002, -0.001, -0.01)),
        "Pincushion distortion": pinhole.replace(distortion=(0.2, 0.05, -0.002, 0.001)),
        "Rolling shutter, 5°": pinhole.replace(end_pose=moved @ pinhole.world_to_camera.double()),
        "Fisheye, 90° diagonal": fisheye(90),
        "Fisheye, 200° diagonal": fisheye(200),
        "Panorama": pinhole.replace(K=None, width=2 * side, height=side, lens="equirectangular"),
    }


def warped_pinholes(
    model: Gaussians, camera: Camera, thinner: bool = False, twist: float = 0
) -> Tensor:
    """What `camera` should see, over black. `twist` gives another mosaic."""
    x, y = (each.flatten() for each in pixel_centres(camera, CPU))
    origins, directions, _ = rays_at(camera, x, y)
    origins, directions = origins.T, normalize(directions.T, dim=1)
    focal, picture = FINENESS * float(camera.K[0, 0]), torch.zeros(len(x), 3)
    dilation = ProjectionSettings.dilation * (1 if thinner else FINENESS**2)
    for pixels, turn in _pinholes(camera, directions, twist):
        local = directions[pixels] @ turn.T
        places = focal * local[:, :2] / local[:, 2:]
        corner = places.amin(0).floor() - 2
        size = places.amax(0).ceil() + 2 - corner
        if camera.end_pose is not None:  # A strip is cut from a whole picture, which culls alike.
            corner[1], size[1] = (FINENESS * camera.height * share for share in (-0.6, 1.2))
            size = size.round()
        pose = torch.eye(4, dtype=torch.float64)
        pose[:3, :3], pose[:3, 3] = turn, -turn @ origins[pixels].mean(0)
        K = [[focal, 0, -corner[0]], [0, focal, -corner[1]], [0, 0, 1]]
        pinhole = Camera(
            pose @ camera.world_to_camera.double(), K, *size.tolist(), near=camera.near
        )
        fine = blend(project(model, pinhole, dilation=dilation)).image.cpu().permute(2, 0, 1)
        grid = (2 * (places - corner) / size - 1)[None, None]
        picture[pixels] = grid_sample(fine[None], grid, align_corners=False)[0, :, 0].T
    picture[is_blind(camera, x, y)] = 0
    return picture.view(camera.height, camera.width, 3)


def _pinholes(camera: Camera, directions: Tensor, twist: float) -> Iterator[tuple[Tensor, Tensor]]:
    """The pixels that each serves, and its rotation from the camera's axes."""
    pixels = torch.arange(len(directions))
    if optics.sees_around(camera):
        numbers = torch.arange(MOSAIC) + 0.5
        heights, angles = 1 - 2 * numbers / MOSAIC, numbers * math.pi * (3 - 5**0.5) + twist
        rings = (1 - heights**2).sqrt()
        axes = torch.stack([rings * angles.cos(), heights, rings * angles.sin()], 1)
        nearest = torch.cat([(part @ axes.T).argmax(1) for part in directions.split(2**16)])
        for index in nearest.unique():
            right = normalize(torch.linalg.cross(torch.eye(3)[1], axes[index]), dim=0)
            down = torch.linalg.cross(axes[index], right)
            yield pixels[nearest == index], torch.stack([right, down, axes[index]])
    elif camera.end_pose is not None:
        turn = optics.readout_motion(camera)[0].float()
        for number, strip in enumerate(pixels.tensor_split(STRIPS)):
            yield strip, optics.turned(-turn * (number + 0.5) / STRIPS, torch.eye(3))
    else:
        yield pixels, torch.eye(3)


def decibels(found: Tensor, expected: Tensor) -> float:
    return psnr(float((found.cpu().clamp(0, 1) - expected.clamp(0, 1)).square().mean()))


def milliseconds(
    works: list[Callable[[], object]], device: torch.device, rounds: int
) -> list[float]:
    """The median of each, taken in turns."""
    clock, times = time.process_time if device == CPU else time.perf_counter, []
    for work in works * (rounds + 1):
        start = clock()
        work()
        if device != CPU:
            torch.cuda.synchronize(device)
        times.append(1000 * (clock() - start))
    return [statistics.median(times[len(works) + at :: len(works)]) for at in range(len(works))]


def ways_to_draw(model: Gaussians) -> dict[str, Callable[[list[Camera]], object]]:
    """Each takes a batch."""
    leaves, player = model.map_columns(torch.clone).requires_grad_(), splatkit.Player(model)

    def draw(drawn: Gaussians, cameras: list[Camera]) -> Tensor:
        if len(cameras) == 1:
            return splatkit.render(drawn, cameras[0]).rgb
        return splatkit.render(drawn, cameras, stack=True).rgb

    return {
        "render": partial(draw, model),
        "With gradients": lambda cameras: draw(leaves, cameras).sum().backward(),
        "Player": player.draw,
    }


def print_row(*cells: object, is_head: bool = False) -> None:
    print("|", " | ".join(map(str, cells)), "|" + ("\n|" + "---|" * len(cells)) * is_head)


def one_by_one(way: Callable[[list[Camera]], object], cameras: list[Camera]) -> None:
    for camera in cameras:
        way([camera])


def scores_of(model: Gaussians, camera: Camera, picture: Path | None) -> dict[str, float]:
    found, expected = splatkit.render(model, camera).rgb, warped_pinholes(model, camera)
    if picture:
        write_png(picture, to_bytes(torch.cat([found.cpu(), expected])))
    scores = {"dB": decibels(found, expected)}
    if not optics.sees_around(camera):
        return scores | {"Thinner": decibels(found, warped_pinholes(model, camera, thinner=True))}
    position = camera.with_origin(model.offset).position.to(model.means)
    small = model[model.scales.amax(1) < LARGE * (model.means - position).norm(dim=1)]
    return scores | {
        "Two mosaics": decibels(warped_pinholes(model, camera, twist=1), expected),
        "No large ones": decibels(
            splatkit.render(small, camera).rgb, warped_pinholes(small, camera)
        ),
    }


def compare_cameras(
    model: Gaussians, places: list[dict[str, Camera]], rounds: int, pictures: Path | None
) -> bool:
    """Returns whether a distorted pinhole misses a limit."""
    ways, is_missed = ways_to_draw(model), False
    columns = "dB", "Thinner", "Two mosaics", "No large ones"
    print_row("Camera", *columns, *(f"{way}, times" for way in ways), is_head=True)
    for number, name in enumerate(places[0]):
        cameras, pinholes = ([place[key] for place in places] for key in (name, "Pinhole"))
        picture = pictures and pictures / f"{number}-{cameras[0].lens}.png"
        scores = [scores_of(model, each, picture) for each in cameras]
        means = {key: statistics.mean(each[key] for each in scores) for key in scores[0]}
        ratios = []
        for way in ways.values():
            works = [partial(one_by_one, way, each) for each in (cameras, pinholes)]
            own, plain = milliseconds(works, model.device, rounds)
            ratios.append(own / plain)
        cells = [f"{means[key]:.1f}" if key in means else "" for key in columns]
        print_row(name, *cells, *(f"{ratio:.2f}" for ratio in ratios))
        if "distortion" in name:
            is_missed |= ratios[0] > MOST_TIMES or means["dB"] < LEAST_DECIBELS
    return is_missed


def compare_batches(model: Gaussians, cameras: list[Camera], rounds: int) -> None:
    for row, (share, width) in enumerate(((1, 256), (1, 64), (24, 64))):
        part = model[::share].map_columns(Tensor.contiguous)
        batch = [camera.resized(width, width * 3 // 4) for camera in cameras]
        ways, gains = ways_to_draw(part), []
        if row == 0:
            heads = (f"{way}, times as fast" for way in ways)
            print_row(f"A batch of {len(batch)}", *heads, is_head=True)
        for way in ways.values():
            works = [partial(one_by_one, way, batch), partial(way, batch)]
            alone, together = milliseconds(works, model.device, rounds)
            gains.append(f"{alone / together:.2f}")
        print_row(f"{len(part):,} Gaussians, {width}x{width * 3 // 4}", *gains)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("scene", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--views", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--pictures", type=Path, help="a folder for each camera's last view")
    flags = parser.parse_args()
    model, scene = splatkit.load(flags.model, flags.device), splatkit.load_scene(flags.scene)
    assert isinstance(model, Gaussians)
    model.background, photos = (0.0, 0.0, 0.0), world_cameras(scene)

    def some(count: int) -> list[Camera]:
        return [photos[index * len(photos) // count] for index in range(count)]

    places = [real_cameras(pinhole, 0.01 * scene.extent) for pinhole in some(flags.views)]
    is_missed = compare_cameras(model, places, flags.rounds, flags.pictures)
    print()
    compare_batches(model, some(flags.batch), flags.rounds)
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
