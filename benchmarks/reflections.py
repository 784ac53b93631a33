"""The method `reflective` against the default one, on held-out photos.

    splatkit synth mirror data/mirror
    python benchmarks/reflections.py data/mirror runs/mirror [--variants ...] [TRAINING FLAGS]

The last lines give each variant's margin over the first, and its PLY's, as means over `--seeds`.
Where the scene has true masks, reflective pixels and the others are scored apart. Finished runs in
the folder are reused. It also gets `comparison.png`: the photo, each variant, and the reflective
model's reflections and normals.
"""

import argparse
import json
import statistics
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import splatkit
from splatkit import Scene, View
from splatkit.cli.main import main as splatkit_main
from splatkit.core.images import write_png
from splatkit.core.rays import camera_rays
from splatkit.methods.drawing import renderer_for

VARIANTS = {
    "default": [],
    "surface": ["--method=surface"],
    "detached": ["--method=reflective", "--splats.reflections.detach-rays"],
    "priors": ["--method=reflective", "--splats.surface.normals=normals"],
    "no-highlights": ["--method=reflective", "--splats.reflections.lights=0"],
    "wide-filter": ["--method=reflective", "--splats.reflections.dilation=0.3"],
    "reflective": ["--method=reflective"],
}


def regions(scene: Scene, view: View, mask: Tensor | None) -> dict[str, Tensor]:
    """Each region's weights [H, W]. A pixel that shows any of a reflector is reflective."""
    size = view.camera.width, view.camera.height
    counted = torch.ones(size[::-1]) if mask is None else mask / 255
    path = scene.path / "reflective" / Path(view.name).name
    if not path.exists():
        return {"all": counted}
    reflective = torch.tensor(np.array(Image.open(path).resize(size, Image.Resampling.BOX)) > 0)
    return {"all": counted, "reflective": counted * reflective, "elsewhere": counted * ~reflective}


def scores(model: splatkit.Gaussians, scene: Scene) -> str:
    each: dict[str, list[float]] = {}
    for view in scene.test:
        photo, image = view.read(), splatkit.render(model, view.camera).as_bytes()
        errors = (image / 255 - photo.over(torch.tensor(model.background))).square().mean(-1)
        for name, weights in regions(scene, view, photo.mask).items():
            mean = (errors * weights).sum() / weights.sum()
            each.setdefault(name, []).append(-10 * mean.log10().item())
    return ", ".join(f"{name} {statistics.fmean(values):.2f} dB" for name, values in each.items())


def traced_against_drawn(model: splatkit.Gaussians, scene: Scene) -> float:
    """PSNR between `trace` along the held-out cameras' rays and `render`."""
    errors = []
    for camera in (view.camera for view in scene.test):
        sights = camera_rays(camera, torch.device("cpu"))[1].permute(1, 2, 0).double()
        traced = splatkit.trace(model, camera.position, sights @ camera.world_to_camera[:3, :3])
        errors.append((traced.rgb - splatkit.render(model, camera).rgb).square().mean())
    return -10 * torch.stack(errors).mean().log10().item()


def comparison(models: list[splatkit.Gaussians], scene: Scene) -> Tensor:
    rows, views = [], scene.test
    for view in (views[0], views[len(views) * 3 // 8]):
        photo, camera = view.read(), view.camera
        frames = [splatkit.render(model, camera) for model in models]
        extra = renderer_for(models[-1]).extra_views()
        frames += [extra[name](camera) for name in ("Reflections", "Normals") if name in extra]
        images = torch.stack([photo.rgb, *(frame.as_bytes() for frame in frames)])
        images = images if photo.mask is None else images * (photo.mask > 127)[..., None]
        rows.append(torch.hstack(list(images)))
    return torch.vstack(rows)


def trained(run: Path, scene: Path, flags: list[str]) -> dict[str, Any]:
    """The run's metrics."""
    command = ["train", f"--scene={scene}", f"--out={run}", "--eval", "--overwrite", *flags]
    if not (run / "metrics.json").exists() and (status := splatkit_main(command)):
        raise SystemExit(status)
    return json.loads((run / "metrics.json").read_text())


def mean_scores(runs: list[dict[str, Any]]) -> np.ndarray:
    """The model's PSNR and its PLY's. A plain run has `ply_psnr` only if the two differ."""
    return np.mean([(run["psnr"], run.get("ply_psnr") or run["psnr"]) for run in runs], 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("scene", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--variants", nargs="+", choices=VARIANTS, default=["default", "reflective"]
    )
    parser.add_argument("--seeds", type=int, default=1)
    options, flags = parser.parse_known_args()
    models, means = [], {}
    for name in options.variants:
        run = options.out / name
        own = [*VARIANTS[name], *flags]
        metrics = trained(run, options.scene, own)
        others = [
            trained(options.out / f"{name}-{seed}", options.scene, [*own, f"--seed={seed}"])
            for seed in range(1, options.seeds)
        ]
        means[name] = mean_scores([metrics, *others])
        downscale = tomllib.loads((run / "config.toml").read_text("utf-8"))["downscale"]
        scene = splatkit.load_scene(options.scene, downscale=downscale, eval=True)
        models.append(splatkit.load(run, "auto"))
        facts = "SSIM {ssim:.4f}; {steps} steps in {train_seconds:.0f} s".format(**metrics)
        print(f"{name}: {scores(models[-1], scene)}; {facts}")
        if name != "default":
            print(f"  its scene.ply: {scores(splatkit.load(run / 'scene.ply', 'auto'), scene)}")
            print(f"  traced, against its render: {traced_against_drawn(models[-1], scene):.2f} dB")
    for name, (psnr, ply) in means.items():
        margin, ply_margin = means[name] - means[options.variants[0]]
        print(f"{name}: psnr {psnr:.2f} ({margin:+.2f}), ply_psnr {ply:.2f} ({ply_margin:+.2f})")
    write_png(options.out / "comparison.png", comparison(models, scene))


if __name__ == "__main__":
    main()
