"""How the files in `files/` were made. It runs on commit f5f19a1, and never needs to run again.

    python write.py NEW_FOLDER

Each run was stopped halfway. `expected.npz` has what that commit read from its own files, and what
it reached when it resumed the runs.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image
from PIL.ExifTags import GPS, IFD

import splatkit
from splatkit.api.launch import start_run
from splatkit.core.transforms import merge
from splatkit.exporting.colmap import write_colmap
from splatkit.formats.spz import write_spz
from splatkit.formats.tensor_file import read_tensor_file, write_tensor_file
from splatkit.scenes import load_scene
from splatkit.scenes.scene import world_camera
from splatkit.scenes.sfm import solve
from splatkit.scenes.sfm.backend import colmap
from splatkit.scenes.sfm.mapping import Mapping
from splatkit.scenes.sfm.photos import read_photo
from splatkit.scenes.synth import generate_scene, sample_surfaces
from splatkit.scenes.synth.clip import generate_clip
from splatkit.training.paged.model import model_parts
from splatkit.training.signals import Interrupted

SPLATS = {"sh_degree": 1, "sh_interval": 10, "growth": {"interval": 10, "end": 0.8}}
SHORT = {"scene": "object", "steps": 80, "eval": True, "device": "cpu", "max_gaussians": 20}
PAGING = {"block_rows": 16, "model_files": False}
RUNS = {
    "splats": {"splats": SPLATS | {"exposure": True, "refine_poses": True, "antialiased": True}},
    "lm": {"optimizer": "lm"},
    "surface": {"method": "surface"},
    "reflective": {"method": "reflective"},
    "elastic": {"method": "elastic"},
    "dynamic": {"scene": "clip", "dynamic": {"model": "full", "prune": 0.25}},
    "ranks": {"ranks": 2},
    "offload": {"offload": "offload/store", "paging": PAGING},
    "pooled": {"offload": "pooled/store", "ranks": 2, "paging": PAGING | {"precision": "half"}},
}
expected, facts = {}, {}


def thinned(scene):
    stride = len(scene.points) // 12
    return replace(scene, points=scene.points[::stride], colors=scene.colors[::stride])


def write_captures(work):
    generate_scene("object", work / "object", views=9, width=24)
    write_colmap(Path("object"), thinned(load_scene(work / "object")))
    shutil.copy(work / "object/truth.json", "object")
    expected["surfaces"] = sample_surfaces(Path("object"), 8)

    generate_clip(Path("clip"), views=3, width=24, frames=3)
    for unused in ("moving", "images/cam00"):
        shutil.rmtree(Path("clip", unused))
    for split in ("val", "test"):
        Path(f"clip/transforms_{split}.json").unlink()
    Path("clip/transforms_train.json").rename("clip/transforms.json")


def write_survey(work):
    """Photos with GPS. They are too small to match, so the mapper answers with the true cameras."""
    generate_scene("city", work / "city", views=8, width=24)
    town, photos = thinned(load_scene(work / "city")), work / "photos"
    photos.mkdir()
    for view in town.views:
        east, north, up = view.camera.position.tolist()
        exif = Image.Exif()
        exif.get_ifd(IFD.GPSInfo).update(
            {
                GPS.GPSLatitudeRef: "S",
                GPS.GPSLatitude: (29.0, 59.0, 30 - north / 30.792),
                GPS.GPSLongitudeRef: "W",
                GPS.GPSLongitude: (68.0, 59.0, 30 - east / 26.802),
                GPS.GPSAltitude: 500 + up,
            }
        )
        Image.open(view.path).save(photos / f"{view.path.stem}.jpg", exif=exif, optimize=True)
    write_colmap(work / "true", town)
    model = colmap().Reconstruction(work / "true/sparse/0")
    for image in model.images.values():
        image.name = image.name.replace(".png", ".jpg")
    tags = {path.name: read_photo(path)[1] for path in sorted(photos.iterdir())}
    with patch.object(solve, "map_photos", lambda *_: Mapping(model, tags, {})):
        survey = load_scene(photos)
    write_colmap(Path("survey"), survey)
    expected["survey/centres"] = np.array([view.camera.position for view in survey.views])
    expected["survey/centres"] += survey.offset


def note(name, path, scene):
    parts = list(model_parts(path))
    model = merge(parts) if len(parts) > 1 else parts[0]
    frame = splatkit.render(model, world_camera(scene, scene.views[1]))
    expected[f"{name}/picture"] = (frame.rgb.clamp(0, 1) * 255).round().byte().numpy()
    tensors = (model.columns() | model.shared).items()
    facts.setdefault(name, {})["sums"] = {key: t.double().abs().sum().item() for key, t in tensors}


def write_run(name, settings, work):
    def stop_halfway(progress):
        if progress.fraction >= 0.5:
            signal.raise_signal(signal.SIGINT)

    settings = SHORT | {"splats": SPLATS} | settings
    scene, run = load_scene(Path(settings["scene"])), Path(name)
    with suppress(Interrupted):
        start_run(settings, out=run, watchers=[lambda _: nullcontext(stop_halfway)])
    assert not (run / "metrics.json").exists()
    if "offload" in settings:
        note(f"{name} halfway", run, scene)
    (run / "model.safetensors").unlink(missing_ok=True)  # As after a kill.
    halfway = shutil.copytree(run, work / name)
    metrics = start_run({}, out=run, resume=True).metrics
    note(name, run, scene)
    facts[name] |= {key: metrics[key] for key in ("psnr", "gaussians", "test_images")}
    if name in ("splats", "surface", "reflective", "elastic", "dynamic"):
        shutil.copy(run / "model.safetensors", f"{name}.safetensors")
    shutil.rmtree(run)
    halfway.rename(run)


def write_blocks():
    settings = SHORT | {"scene": "survey", "blocks": 2, "splats": {"sh_degree": 0}}
    metrics = start_run(settings | {"max_gaussians": 12}, out=Path("blocks")).metrics
    note("blocks", Path("blocks"), load_scene(Path("survey")))
    facts["blocks"]["psnr"] = metrics["psnr"]


def write_spz_files():
    model = splatkit.load("splats.safetensors")[:4]
    model = replace(model, offset=(500000.25, 6681214.5, 512.0), background=(0.25, 0.5, 1.0))
    for version in (3, 4):
        write_spz(model, Path(f"extension-{version}.spz"), version=version)


def tidy():
    """Paths become relative, and what can be made again is left out."""
    here = f"{Path.cwd()}/"
    for pattern in ("*.lock", "preview.png", "scene.ply"):
        for path in list(Path().rglob(pattern)):
            path.unlink()
    for path in (*Path().rglob("config.toml"), *Path().rglob("metrics.json")):
        path.write_text(path.read_text().replace(here, ""))
    for name in ("offload", "pooled"):
        path, kind = Path(name, "checkpoint.safetensors"), "checkpoint of an --offload run"
        pointer = read_tensor_file(path, kind, 1)[1]
        write_tensor_file(path, kind, 1, {}, pointer | {"store": f"{name}/store"})


def main(out):
    out.mkdir()
    os.chdir(out)
    os.environ["SPLATKIT_CACHE"] = str(Path("cache").absolute())
    with tempfile.TemporaryDirectory(dir=".") as work:
        write_captures(Path(work))
        write_survey(Path(work))
        for name, settings in RUNS.items():
            write_run(name, settings, Path(work))
    write_blocks()
    write_spz_files()
    tidy()
    np.savez_compressed("expected.npz", facts=json.dumps(facts), **expected)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
