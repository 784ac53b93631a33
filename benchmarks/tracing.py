"""How fast rays are traced through a trained model, and how that changes with its count.

    python benchmarks/tracing.py MODEL SCENE [--device cuda]

Rays are those of the scene's cameras. For each count, the model is thinned or its Gaussians are
split, and their sizes change so that they cover as much as before: the same scene, finer or
coarser. Times include fitting the tree, as every call of `splatkit.trace` does, but not its build.

With a reflective MODEL it times whole frames of one megapixel instead, after splitting the
environment into 300,000 Gaussians. Every pixel is made to trace a ray.
"""

import argparse
import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import splatkit
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.rays import camera_rays
from splatkit.kernels.backend import describe_device
from splatkit.methods.reflective.parts import BLEND, as_shared, environment_of
from splatkit.tracing.tree import build_order

VIEWS = 4


def with_count(model: splatkit.Gaussians, count: int) -> splatkit.Gaussians:
    generator = torch.Generator().manual_seed(0)
    rows = torch.randperm(len(model), generator=generator).repeat(-(-count // len(model)))[:count]
    changed, shrink = model[rows.to(model.device)], math.sqrt(len(model) / count)
    if shrink < 1:
        steps = torch.randn(count, 3, generator=generator).to(model.device) * changed.scales
        offsets = (quaternion_to_matrix(changed.quaternions) * steps[:, None]).sum(2)
        changed.means += offsets * math.sqrt(1 - shrink**2)
    changed.log_scales += math.log(shrink)
    return changed


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 2) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


def resized(camera: splatkit.Camera, pixels: int) -> splatkit.Camera:
    factor = math.sqrt(pixels / (camera.width * camera.height))
    return camera.resized(round(camera.width * factor), round(camera.height * factor))


def time_rays(model: splatkit.Gaussians, cameras: list[splatkit.Camera], counts: list[int]) -> None:
    device = model.device
    sights = [camera_rays(camera, device)[1].flatten(1).T for camera in cameras]
    pairs = list(zip(cameras, sights, strict=True))
    directions = torch.cat([s @ c.world_to_camera[:3, :3].to(s) for c, s in pairs])
    origins = torch.cat([c.position.to(device).expand_as(s) for c, s in pairs])
    shuffled = torch.randperm(len(origins), device=device)

    def row(sized: splatkit.Gaussians) -> str:
        def rate(origins: Tensor, directions: Tensor) -> float:
            return len(origins) / seconds(
                lambda: splatkit.trace(sized, origins, directions), device
            )

        build = seconds(lambda: build_order(sized.means, sized.log_scales), device)
        fit = seconds(lambda: splatkit.trace(sized, origins[:1], directions[:1]), device, 3)
        some = shuffled[:10_000]
        hitting = (splatkit.trace(sized, origins[some], directions[some]).alpha > 0).float().mean()
        rates = rate(origins, directions), rate(origins[shuffled], directions[shuffled])
        figures = f"{hitting:.1%} | {rates[0]:,.0f} | {rates[1]:,.0f}"
        return f"| {len(sized):,} | {figures} | {1e3 * build:.0f} | {1e3 * fit:.0f} |"

    print(f"{len(origins):,} rays on {describe_device(device)}")
    print("| Gaussians | Rays that hit | Rays a second | Shuffled | Build, ms | Fit, ms |")
    for count in counts:
        print(row(with_count(model, count)), flush=True)


def time_frames(
    model: splatkit.Gaussians, environment: splatkit.Gaussians, cameras: list[splatkit.Camera]
) -> None:
    shared = as_shared(environment.columns())
    mirrors = dataclasses.replace(
        model, shared=shared, extras={BLEND: model.extras[BLEND].clamp_min(0)}
    )
    elapsed = seconds(lambda: splatkit.render(mirrors, cameras), model.device)
    size = f"{cameras[0].width}x{cameras[0].height}"
    print(f"{len(cameras) / elapsed:.2f} FPS at {size} on {describe_device(model.device)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("scene", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--counts", type=int, nargs="+", help="of Gaussians")
    parser.add_argument("--pixels", type=int, help="of each view")
    options = parser.parse_args()
    model = splatkit.load(options.model, options.device)
    views, environment = splatkit.load_scene(options.scene).train, environment_of(model)
    is_small = environment is None and model.device.type == "cpu"
    pixels = options.pixels or (40_000 if is_small else 1_000_000)
    cameras = [resized(v.camera, pixels) for v in views[:: max(1, len(views) // VIEWS)][:VIEWS]]
    if environment is None:
        time_rays(model, cameras, options.counts or [10_000, 100_000, 1_000_000])
    else:
        for count in options.counts or [300_000]:
            time_frames(model, with_count(environment, count), cameras)


if __name__ == "__main__":
    main()
