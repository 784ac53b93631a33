"""What a default run loses on real captures that are spoiled on purpose, on clean held-out photos.

    python benchmarks/flaws.py CAPTURE... [--width 400] [--steps 2000] [--seeds 3] [--rows ...]

    clean     the capture as it is
    off       the same, with all corrections off
    exposure  each training photo off by up to a stop, and its red and blue by up to 10%
    poses     each training camera turned by half a degree
    passers   figures that stand in the scene for three to five photos, and then move on
    all       those three together

Two more rows show what no method can win back, and are run only if --rows names them:

    neutral   clean, with the camera's own exposure taken out, which a random one hides
    centred   poses, less the mean of the turns, which photos that face one way do not show

Results are kept in --cache for as long as splatkit's sources and this file stay the same. To tune
a setting, pass --validate, which scores photos of the training set and never reads the test ones.
"""

import argparse
import hashlib
import json
import logging
import math
import statistics
import tempfile
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

import splatkit
from splatkit.core.cache import cache_folder
from splatkit.core.errors import log
from splatkit.core.harmonics import rgb_to_sh0
from splatkit.core.images import to_bytes, write_png
from splatkit.core.resources import resource_folder
from splatkit.core.transforms import merge
from splatkit.methods.settings import WITHOUT_CORRECTIONS
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.source import ImageArray, PhotoSource
from splatkit.scenes.synth.rays import linear_light, srgb
from splatkit.training.config import Config, with_changes

FLAWS = ("exposure", "poses", "passers")
ROWS = {"clean": (), "off": (), **{flaw: (flaw,) for flaw in FLAWS}, "all": FLAWS}
FLOORS = {"neutral": (), "centred": ("poses", "centred")}
ALL_EXPOSURE = {"exposure": True, "local_tone": False, "correction_caution": 0}
CHANGES = {"off": WITHOUT_CORRECTIONS, "neutral": WITHOUT_CORRECTIONS | ALL_EXPOSURE}
STOPS, WHITE_BALANCE, DEGREES = 1.0, 0.1, 0.5

# A figure of height 1, as capsules: two ends (sideways, down), a radius, and which cloth it wears.
BODY = [
    ((0, -0.44), (0, -0.42), 0.06, 0),
    ((-0.04, -0.27), (-0.03, -0.02), 0.08, 1),
    ((0.04, -0.27), (0.03, -0.02), 0.08, 1),
    ((-0.13, -0.3), (-0.17, 0.03), 0.035, 1),
    ((0.13, -0.3), (0.17, 0.03), 0.035, 1),
    ((-0.05, 0.05), (-0.08, 0.45), 0.05, 2),
    ((0.05, 0.05), (0.08, 0.45), 0.05, 2),
]
POINTS_PER_CAPSULE = 1500


def figure(camera, photo, points, random):
    """A person who is 40 to 70% as high as this photo, in front of what it shows there.

    The clothes are cut from the photo itself, so that no colour gives the figure away.
    """
    size, K = np.array([camera.width, camera.height]), camera.K.numpy()
    pose = camera.world_to_camera.double().numpy()
    place = size * random.uniform((0.15, 0.4), (0.85, 0.7))
    x, y, z = K @ (pose[:3, :3] @ points.T + pose[:3, 3:])
    x, y, z = x[z > 0] / z[z > 0], y[z > 0] / z[z > 0], z[z > 0]
    behind = np.argsort(np.hypot(x - place[0], (y - place[1]) / 3))[: max(1, len(z) // 30)]
    depth = np.quantile(z[behind], 0.1) * random.uniform(0.6, 0.9)
    height = random.uniform(0.4, 0.7) * size.min() * depth / K[1, 1]

    corners, skin, colors = size * random.uniform(0.15, 0.85, (3, 2)), [], []
    for start, end, radius, cloth in BODY:
        outward = random.normal(size=(POINTS_PER_CAPSULE, 3))
        outward /= np.linalg.norm(outward, axis=1, keepdims=True)
        axis = np.linspace((*start, 0), (*end, 0), POINTS_PER_CAPSULE)
        skin.append(axis + radius * outward)
        column, row = (corners[cloth] + 0.25 * size * skin[-1][:, :2]).astype(int).T
        colors.append(photo[row, column, :3] / 255 * (0.8 - 0.2 * outward[:, 1:2]))
    turn = Rotation.from_rotvec((0, random.uniform(-1, 1), 0))
    seen = height * turn.apply(np.concatenate(skin)) + depth * np.linalg.solve(K, (*place, 1))
    count = len(seen)
    return splatkit.Gaussians(
        means=torch.tensor((seen - pose[:3, 3]) @ pose[:3, :3]).float(),
        log_scales=torch.full((count, 3), math.log(0.006 * height)),
        quaternions=torch.eye(4)[0].repeat(count, 1),
        opacity_logits=torch.full((count,), 4.0),
        sh0=rgb_to_sh0(torch.tensor(np.concatenate(colors)).float()),
        sh_rest=torch.zeros(count, 0, 3),
    )


def with_passers(cameras, photos, points, random):
    """One or two figures at a time."""
    spoiled = []
    while (first := len(spoiled)) < len(photos):
        stay = range(first, min(len(photos), first + random.integers(3, 6)))
        middle = stay[len(stay) // 2]
        met = cameras[middle], photos[middle], points, random
        people = merge([figure(*met) for _ in range(random.integers(1, 3))])
        for index in stay:
            frame, photo = splatkit.render(people, cameras[index]), photos[index].copy()
            behind = (1 - frame.alpha[..., None]) * torch.tensor(photo[..., :3]) / 255
            photo[..., :3] = to_bytes(frame.rgb + behind).numpy()
            spoiled.append(photo)
    return spoiled


def with_exposures(photos, random):
    """In linear light. The gains average to 1, since nothing else could tell the true look."""
    balance = random.uniform(-1, 1, (len(photos), 3)) * (WHITE_BALANCE, 0, WHITE_BALANCE)
    stops = random.uniform(-STOPS, STOPS, (len(photos), 1)) + np.log2(1 + balance)
    spoiled = [photo.copy() for photo in photos]
    for photo, gains in zip(spoiled, 2 ** (stops - stops.mean(0)), strict=True):
        exposed = srgb(linear_light(photo[..., :3] / 255) * gains)
        photo[..., :3] = (255 * exposed).round()
    return spoiled


def with_turns(cameras, random, is_centred):
    axes, turns = random.normal(size=(len(cameras), 3)), np.tile(np.eye(4), (len(cameras), 1, 1))
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    axes -= is_centred * axes.mean(0)
    turns[:, :3, :3] = Rotation.from_rotvec(DEGREES * axes, True).as_matrix()
    return [
        camera.replace(world_to_camera=turn @ camera.world_to_camera.double().numpy())
        for camera, turn in zip(cameras, turns, strict=True)
    ]


def in_memory(view, camera, pixels):
    """A fourth channel is the photo's mask."""
    lens = Intrinsics("PINHOLE", camera.width, camera.height, *camera.intrinsics)
    meaning = "ignore" if pixels.shape[2] == 4 else "off"
    source = PhotoSource(ImageArray(Path(view.name), pixels=pixels), lens, meaning)
    return replace(view, camera=camera, source=source)


def pixels_of(view):
    if isinstance(view.source.photo, ImageArray):
        return view.source.photo.pixels
    photo = view.read()
    return np.dstack([photo.rgb, *([] if photo.mask is None else [photo.mask])])


def loaded(path, width, validate):
    """The capture in memory, with `width` pixels along its photos' longer side."""
    scene = splatkit.load_scene(path, eval=True)
    first = scene.views[0].camera
    views = scene.downscaled(max(1, max(first.width, first.height) / width)).views
    if validate:
        views = [view for view in views if view.split == "train"]
        views = [replace(v, split="test") if n % 7 == 3 else v for n, v in enumerate(views)]
    views = [in_memory(view, view.camera, pixels_of(view)) for view in views]
    return replace(scene, views=views, settings={})


def spoiled(scene, flaws, seed):
    """A flaw is the same in its own row and in `all`."""
    views, test_views = scene.split(True)
    cameras, photos = [view.camera for view in views], [pixels_of(view) for view in views]
    for_exposure, for_poses, for_passers = np.random.default_rng(seed).spawn(3)
    if "passers" in flaws:
        photos = with_passers(cameras, photos, scene.points.double().numpy(), for_passers)
    if "exposure" in flaws:
        photos = with_exposures(photos, for_exposure)
    if "poses" in flaws:
        cameras = with_turns(cameras, for_poses, "centred" in flaws)
    views = [*map(in_memory, views, cameras, photos), *test_views]
    return replace(scene, views=sorted(views, key=lambda view: view.name))


def measure(scene, row, seed, flags):
    splats = with_changes(Config().splats, tomllib.loads("\n".join(flags.set)))
    splats = with_changes(splats, CHANGES.get(row, {}))
    scene = spoiled(scene, (ROWS | FLOORS)[row], seed)
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(flags.runs or scratch, f"{scene.path.name}-{row}-{seed}")
        settings = {"steps": flags.steps, "seed": seed, "device": flags.device, "splats": splats}
        splatkit.train(scene, out=run, overwrite=True, **settings)
        if flags.runs:
            shown = [torch.tensor(pixels_of(v)[..., :3]) for v in scene.split(True)[0][:8]]
            write_png(run / "photos.png", torch.cat(shown, 1))
        metrics = json.loads((run / "metrics.json").read_text())
    scores = {name: metrics.get(name) for name in ("psnr", "fitted_psnr", "passers_share")}
    return scores | {"ms": 1000 * metrics["train_seconds"] / metrics["steps"]}


def sources_digest():
    package = Path(splatkit.__file__).parent
    files = [Path(__file__), *package.rglob("*.py"), *package.rglob("*.so")]
    files += filter(Path.is_file, resource_folder("cuda").rglob("*"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()


def results_of(capture, flags, sources):
    """By row, each seed's result."""
    asked = flags.width, flags.steps, flags.device, flags.validate, flags.set
    scene, results = None, {row: [] for row in flags.rows}
    # Rows take turns, so that their times compare on a machine whose speed drifts.
    for seed in range(flags.seeds):
        for row in flags.rows:
            key = repr([sources, capture.resolve(), row, seed, *asked])
            entry = flags.cache / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
            if flags.runs or not entry.is_file():
                scene = scene or loaded(capture, flags.width, flags.validate)
                entry.write_text(json.dumps(measure(scene, row, seed, flags)))
            results[row].append(json.loads(entry.read_text()))
            record = {"capture": capture.name, "row": row, "seed": seed, **results[row][-1]}
            print(json.dumps(record), flush=True)
    return results


def cell(results, row):
    """The mean score, and how it compares with `clean`'s: as it is, and after a colour fit."""

    def mean(row, name):
        return statistics.fmean(result[name] for result in results[row])

    text = f"{mean(row, 'psnr'):.2f}"
    if row != "clean" and "clean" in results:
        changes = (mean(row, name) - mean("clean", name) for name in ("psnr", "fitted_psnr"))
        text += " ({:+.2f}; fitted {:+.2f})".format(*changes)
    return f"{text}, {mean(row, 'ms'):.2f} ms a step" if row in ("clean", "off") else text


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("captures", nargs="+", type=Path)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=list(ROWS | FLOORS))
    parser.add_argument("--width", type=int, default=400, help="of the photos' longer side")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3, help="of the flaws and of training")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], help="of splats, such as growth.end=0.5")
    parser.add_argument("--runs", type=Path, help="keeps the runs, each with some of its photos")
    parser.add_argument("--cache", type=Path, default=cache_folder() / "benchmarks" / "flaws")
    flags = parser.parse_args()
    flags.cache.mkdir(parents=True, exist_ok=True)
    log.setLevel(logging.WARNING)

    sources = sources_digest()
    results = {path.name: results_of(path, flags, sources) for path in flags.captures}
    print(f"\n| Held-out PSNR | {' | '.join(results)} |\n|---|{'---|' * len(results)}")
    for row in flags.rows:
        print(f"| {row} | {' | '.join(cell(each, row) for each in results.values())} |")


if __name__ == "__main__":
    main()
