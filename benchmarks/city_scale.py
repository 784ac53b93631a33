"""Fields in tiles, and surveys in blocks. Each command prints a table, and keeps its runs in WORK.

    python benchmarks/city_scale.py tiles WORK          PSNR and rays a second, by ranks
    python benchmarks/city_scale.py blocks WORK SCENE   four blocks against one model
    python benchmarks/city_scale.py disk WORK           the room that many small blocks take
    python benchmarks/city_scale.py larger WORK RUN     a view's cost in a city ten times as large
    python benchmarks/city_scale.py update WORK RUN     a changed area, from photos with no poses

RUN is a run of --blocks. With OMP_NUM_THREADS=1, times are one core's processor time.
"""

import json
import math
import multiprocessing
import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from PIL import Image

import splatkit
from splatkit.api.inputs import open_viewable, scene_for
from splatkit.blocks.manifest import Manifest, folder_name
from splatkit.blocks.model import BlockedModel
from splatkit.blocks.partition import Cells, rays
from splatkit.core.gaussians import Gaussians
from splatkit.core.images import write_png
from splatkit.core.memory import peak_bytes
from splatkit.kernels.backend import choose_device
from splatkit.methods.drawing import renderer_for
from splatkit.placements.checkpoint import Checkpoint
from splatkit.scenes.scene import world_camera, world_cameras
from splatkit.scenes.synth import generate_scene

MATRIXCITY_PIXELS = 258_000 * 1920 * 1080
_TIMES_LARGER = 10


def clock() -> float:
    on_one_core = torch.get_num_threads() == 1 and not torch.cuda.is_available()
    return time.process_time() if on_one_core else time.perf_counter()


def trained(scene: Path, out: Path, **settings: Any) -> dict[str, Any]:
    if not (result := out / "benchmark.json").exists():
        began = clock()
        splatkit.train(scene, out=out, overwrite=True, eval=True, **settings)
        metrics = json.loads((out / "metrics.json").read_text())
        result.write_text(json.dumps(metrics | {"seconds": clock() - began}))
    return json.loads(result.read_text())


def tiles(
    work: Path,
    /,
    ranks: tuple[int, ...] = (1, 2, 4),
    steps: int = 1000,
    log2_rows: int = 10,
    batch: int = 4096,
    width: int = 96,
    views: int = 100,
) -> None:
    """Rays a second are by rank 0's clock: the run's, if each rank has a core or a GPU."""
    if not (scene := work / f"city-{width}").exists():
        generate_scene("city", scene, views=views, width=width)
    print("| Ranks | PSNR | Rays a step | Rays a second | Bytes a ray | MatrixCity, projected |")
    print("|---" * 6 + "|")
    for count in ranks:
        nerf, out = {"batch": batch, "grid": {"log2_rows": log2_rows}}, work / f"tiles-{count}"
        metrics = trained(
            scene,
            out,
            method="nerf",
            ranks=count,
            steps=steps,
            downscale=1,
            nerf=nerf,
            rank_timeout=900,
        )
        each = int(
            Checkpoint.read(out / "checkpoint.safetensors", torch.device("cpu")).table["ray_count"]
        )
        speed = each * steps / metrics["seconds"]
        sent = metrics["ranks"][0]["exchanged_bytes"] / steps / each if count > 1 else 0
        days = MATRIXCITY_PIXELS / speed / 86400
        cells = f"{metrics['psnr']:.2f} | {each} | {speed:,.0f} | {sent:.0f} | {days:,.1f} days"
        print(f"| {count} | {cells} |", flush=True)


def blocks(
    work: Path,
    scene: Path,
    /,
    method: str = "splats",
    steps: int = 1000,
    longer: tuple[int, ...] = (1, 2, 4),
    downscale: float = 4,
    capacity: int = 0,
    seed: int = 0,
) -> None:
    """`capacity` is a block's Gaussians or log2_rows. One model trains `longer` times as long."""
    settings: dict[str, Any] = {"method": method, "downscale": downscale, "seed": seed}
    work = work / f"seed-{seed}" if seed else work
    if method == "nerf":
        settings["nerf"] = {"batch": 4096, "grid": {"log2_rows": capacity or 11}}
    else:
        settings["max_gaussians"] = capacity or 15_000
    run = work / f"{scene.name}-{method}-blocks"
    rows = {"4 blocks": (run, trained(scene, run, blocks=4, steps=steps, **settings))}
    for times in longer:
        out = work / f"{scene.name}-{method}-{times}"
        rows[f"One model, {times * steps} steps"] = (
            out,
            trained(scene, out, steps=times * steps, **settings),
        )
    print("| Model | Seconds | PSNR | Near borders | Elsewhere |\n" + "|---" * 5 + "|")
    for name, (out, metrics) in rows.items():
        near, far = border_scores(out, BlockedModel(run, choose_device()))
        scores = f"{metrics['psnr']:.2f} | {near:.2f} | {far:.2f}"
        print(f"| {name} | {metrics['seconds']:.0f} | {scores} |")
    if method == "splats":
        merged = rows["4 blocks"][1]["ply_psnr"]
        print(f"The blocks merged into one model: {merged:.2f} dB")


def disk(work: Path, /, views: int = 160, blocks: int = 40, trim: bool = True) -> None:
    """Hard links to the scene's photos count as copies."""
    if not (scene := work / f"city-of-{views}").exists():
        generate_scene("city", scene, views=views, width=48, height=36)
    run = work / "disk"
    splatkit.train(scene, out=run, overwrite=True, blocks=blocks, steps=10, trim_blocks=trim)
    given, whole, in_blocks = (
        sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
        for folder in (scene, run, run / "blocks")
    )
    print(f"The run takes {whole:.1f} MB, of which {in_blocks:.1f} MB are its blocks.")
    print(f"That is {whole / given:.1f} times the scene's {given:.1f} MB.")


def border_scores(run: Path, blocked: BlockedModel) -> tuple[float, float]:
    """PSNR of the held-out pixels whose ground lies within the margin of a border, and the rest."""
    model, cells, errors, nears, pictures = (
        renderer_for(open_viewable(run, "auto")),
        blocked.manifest.cells,
        [],
        [],
        [],
    )
    scene = scene_for(run, None)
    for view in scene.split(True)[1]:
        camera, photo = view.camera, view.read()
        drawn = model.draw(world_camera(scene, view)).as_bytes()
        places = cells.ground.looked_at(camera, camera.width, camera.height)
        inside = np.min([cells.beyond(cell, places) for cell in range(len(cells))], 0)
        is_near = torch.from_numpy(inside > -cells.margin).view(drawn.shape[:2])
        counted = torch.ones_like(is_near) if photo.mask is None else photo.mask > 0
        errors.append((drawn / 255 - photo.rgb / 255).square().mean(2)[counted])
        nears.append(is_near[counted])
        pictures.append(torch.cat([drawn, photo.rgb // (1 + is_near[..., None].byte())]))
    write_png(run / "held-out.png", torch.cat(pictures[::2], 1))
    error, is_near = torch.cat(errors), torch.cat(nears)
    return -10 * math.log10(error[is_near].mean()), -10 * math.log10(error[~is_near].mean())


def larger(work: Path, run: Path, /) -> None:
    """The run's blocks are repeated in a row, and the first copy's held-out views are drawn."""
    manifest, city = Manifest.read(run), work / "larger"
    shutil.rmtree(city, ignore_errors=True)
    ground, centres = manifest.cells.ground, manifest.cells.centres
    spacing, places, folders = np.ptp(centres[:, 0]) + 20 * manifest.cells.margin, [], []
    for copy in range(_TIMES_LARGER):
        for block, centre in enumerate(centres):
            model, shift = (
                splatkit.load(manifest.folder_of(run, block)),
                copy * spacing * ground.axes[0],
            )
            if isinstance(model, Gaussians):
                model = replace(model, offset=tuple(shift + model.offset))
            else:
                model = replace(
                    model, space=replace(model.space, centre=tuple(shift + model.space.centre))
                )
            folders.append(folder_name(len(folders)))
            places.append(np.add(centre, (copy * spacing, 0)))
            (city / "blocks" / folders[-1]).mkdir(parents=True)
            splatkit.save(model, city / "blocks" / folders[-1] / "model.safetensors")
    larger = replace(
        manifest, cells=Cells(ground, np.array(places)), folders=tuple(folders), alignments={}
    )
    larger.write_file(city / "blocks.json")
    for folder in (run, city):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(fresh.submit(view_costs, folder, run).result())


def view_costs(folder: Path, run: Path) -> dict[str, float]:
    scene, device = scene_for(run, None), choose_device()
    model, times = BlockedModel(folder, device), []
    for view in scene.test:
        model.draw(camera := view.camera)
        began = clock()
        for _ in range(3):
            model.draw(camera).rgb.sum().item()
        times.append((clock() - began) / 3)
    ms, megabytes = round(1000 * float(np.mean(times)), 1), peak_bytes(device) // 10**6
    return {
        "blocks": len(model.manifest.folders),
        "loads": model.loads,
        "ms": ms,
        "peak MB": megabytes,
    }


def update(work: Path, run: Path, /) -> None:
    """A patch of ground in the first block is painted blue, in copies of its photos."""
    model = BlockedModel(run, choose_device())
    cells, photos, copy = model.manifest.cells, work / "new photos", work / "updated"
    scene = scene_for(run, None, 1)
    away = cells.centres[0] + 0.3 * (cells.centres[0] - cells.centres.mean(0))
    for folder in (photos, copy):
        shutil.rmtree(folder, ignore_errors=True)
    photos.mkdir()
    shown = []
    for view, camera in zip(scene.views, world_cameras(scene), strict=True):
        x, y = ((np.arange(side) + 0.5) / side for side in (camera.width, camera.height))
        origins, directions = rays(view.camera, np.stack(np.meshgrid(x, y), 2).reshape(-1, 2))
        depths = model.draw(camera, depth="surface").depth.cpu().numpy().reshape(-1, 1)
        gaps = np.linalg.norm(cells.ground.places(origins + depths * directions) - away, axis=1)
        if (is_painted := (gaps < 1.5 * cells.margin).reshape(len(y), len(x))).mean() > 0.01:
            shown.append((camera, torch.from_numpy(is_painted)))
            if view.split == "train":
                pixels = view.read().rgb.numpy().copy()
                pixels[is_painted] = pixels[is_painted] // 4 + (0, 40, 180)
                Image.fromarray(pixels).save(photos / f"{len(shown):03}.png")
    shutil.copytree(run, copy, copy_function=os.link)
    splatkit.train(photos, update=copy)
    after, (camera, patch) = BlockedModel(copy, model.device), max(shown, key=lambda s: s[1].sum())
    pictures = [each.draw(camera).as_bytes() for each in (model, after)]
    write_png(work / "update.png", torch.cat(pictures, 1))
    colors = [picture[patch].float().mean(0).round().tolist() for picture in pictures]
    print(f"{len(list(photos.iterdir()))} photos. The patch was {colors[0]} and is {colors[1]}.")
    print("The blocks are now", ", ".join(after.manifest.folders))


if __name__ == "__main__":
    commands = {each.__name__: each for each in (tiles, blocks, disk, larger, update)}
    tyro.extras.subcommand_cli_from_dict(commands, description=__doc__)
