"""The small and the large input, made once and then read by every version."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import torch

import splatkit
from splatkit.core.transforms import merge
from splatkit.scenes.synth import generate_scene

_PLAIN = ("ply", "safetensors", "spz", "splat", "compressed.ply", "glb")
_LARGE_ROWS = 1_000_000
_TCNN = {
    "encoding": {"otype": "HashGrid", "log2_hashmap_size": 15, "per_level_scale": 1.5},
    "network": {"otype": "FullyFusedMLP", "n_neurons": 64, "n_hidden_layers": 2},
}
_OCTAHEDRON = "v 1 0 0,v 0 1 0,v -1 0 0,v 0 -1 0,v 0 0 1,v 0 0 -1"
_OCTAHEDRON += ",f 1 2 5,f 2 3 5,f 3 4 5,f 4 1 5,f 2 1 6,f 3 2 6,f 4 3 6,f 1 4 6"


def small_inputs(folder: Path) -> dict:
    """A generated still life in 16 photos, and 3,000 Gaussians trained on it."""
    generate_scene("object", folder / "capture", views=16, width=128)
    model = splatkit.train(folder / "capture", out=folder / "run", steps=150, eval=True)
    model = model.at(min(3000, len(model))).with_sh_degree(3)
    amounts = {"views": 4, "width": 128, "frames": 8, "steps": 30, "downscale": 1, "samples": 2**10}
    return _written(folder, folder / "capture", model, model) | amounts


def large_inputs(folder: Path, capture: Path, trained: Path) -> dict:
    """A real capture and its model. Cases that only move rows get a million: jittered copies."""
    model, noise = splatkit.load(trained), torch.Generator().manual_seed(0)
    copies = math.ceil(_LARGE_ROWS / len(model))
    many = merge([model] * copies)[:_LARGE_ROWS]
    many.means += many.scales * torch.randn(many.means.shape, generator=noise)
    for column in (many.quaternions, many.sh_rest):  # Exact copies would compress too well.
        column[:] = column[torch.randperm(len(many), generator=noise)]
    many.log_scales -= math.log(copies) / 2  # They cover as much of a picture as the model did.
    amounts = {"views": 8, "width": 640, "frames": 30, "steps": 100, "downscale": 4}
    return _written(folder, capture, model, many) | amounts | {"samples": 2**15}


def _written(
    folder: Path, capture: Path, trained: splatkit.Gaussians, model: splatkit.Gaussians
) -> dict:
    scene = splatkit.load_scene(capture)
    view = scene.train[0]
    paths = {suffix.replace(".", "_"): folder / f"model.{suffix}" for suffix in _PLAIN}
    for path in paths.values():
        splatkit.save(model, path)
    for name, suffix in {"trained": "ply", "sog": "sog", "skz": "skz"}.items():
        paths[name] = folder / f"trained.{suffix}"
        splatkit.save(trained, paths[name])
    others = {"mesh": "a.obj", "volume": "a.npy", "tcnn_config": "a.json", "images": "photos"}
    paths |= {name: folder / file for name, file in others.items()}
    paths["mesh"].write_text(_OCTAHEDRON.replace(",", "\n"))
    side = view.camera.width // 8
    np.save(paths["volume"], np.sin(np.indices((side,) * 3).prod(0) / side**2).astype("f4"))
    paths["tcnn_config"].write_text(json.dumps(_TCNN))
    paths["images"].mkdir()
    for photo in {each.path for each in scene.views}:
        shutil.copyfile(photo, paths["images"] / photo.name)
    generate_scene("city", folder / "town", views=8, width=256)  # Large enough to be solved.
    paths["unposed"] = shutil.copytree(folder / "town/images", folder / "unposed")
    paths |= {"capture": capture, "photo": view.path}
    camera = view.camera
    return {name: str(path) for name, path in paths.items()} | {
        "photos": len(scene.views),
        "camera": [camera.world_to_camera.tolist(), camera.K.tolist(), camera.width, camera.height],
    }
