"""Memory with many photos, and time spent waiting for large ones.

python benchmarks/many_photos.py ../shared/data/caliterra

Both captures are made from the given one: its photos repeated, and its photos enlarged.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from splatkit import Scene, load_scene

_OPENGL_AXES = np.diag([1.0, -1, -1, 1])


def write_capture(scene: Scene, folder: Path, count: int, pixels: float | None = None) -> Path:
    frames = []
    folder.mkdir()
    for index in range(count):
        view = scene.views[index % len(scene.views)]
        camera, path = view.camera, folder / f"{index:05}.jpg"
        if pixels is None:
            shutil.copy(view.path, path)
        else:
            scale = math.sqrt(pixels / (camera.width * camera.height))
            camera = camera.resized(round(scale * camera.width), round(scale * camera.height))
            enlarged = np.array(Image.open(view.path).resize((camera.width, camera.height)))
            # Without a sensor's grain the files would be unrealistically quick to decode.
            grain = np.random.default_rng(index).integers(0, 12, (*enlarged.shape[:2], 1), np.uint8)
            Image.fromarray(np.minimum(enlarged, 243) + grain).save(path, quality=93)
        pose = np.linalg.inv(camera.world_to_camera.numpy()) @ _OPENGL_AXES
        (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
        lens = {"fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy, "w": camera.width, "h": camera.height}
        frames.append({"file_path": path.name, "transform_matrix": pose.tolist(), **lens})
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(scene.points)}"]
    header += [*(f"property float {axis}" for axis in "xyz"), "end_header\n"]
    (folder / "points.ply").write_bytes("\n".join(header).encode() + scene.points.numpy().tobytes())
    described = {"ply_file_path": "points.ply", "frames": frames}
    (folder / "transforms.json").write_text(json.dumps(described))
    return folder


def train(capture: Path, flags: str) -> dict:
    run = capture.with_name("run")
    command = ["splatkit", "train", "--scene", capture, "--out", run, "--overwrite", *flags.split()]
    subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)
    return json.loads((run / "metrics.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scene", type=Path)
    parser.add_argument("--photos", type=int, nargs="+", default=(300, 3000))
    parser.add_argument("--megapixels", type=float, default=16)
    options = parser.parse_args()
    scene, steps = load_scene(options.scene), max(options.photos)
    with tempfile.TemporaryDirectory() as scratch:
        flags = f"--downscale 3 --steps {steps} --max-gaussians 2000 --photo-cache 50MB"
        for count in options.photos:
            metrics = train(write_capture(scene, Path(scratch, str(count)), count), flags)
            print(
                f"{count} photos, {flags}: peak {metrics['peak_memory_bytes'] / 1e6:.0f} MB",
                flush=True,
            )
        large = write_capture(scene, Path(scratch, "large"), 24, pixels=1e6 * options.megapixels)
        for flags in (
            "--downscale 4 --steps 200",
            "--downscale 4 --steps 100 --photo-cache 20MB",
            "--downscale 1 --steps 24 --photo-cache 200MB",
        ):
            metrics = train(large, flags)
            share = metrics["photo_wait_seconds"] / metrics["train_seconds"]
            size = f"{options.megapixels:g} megapixels"
            print(f"{size}, {flags}: waiting {share:.1%} of the time", flush=True)


if __name__ == "__main__":
    main()
