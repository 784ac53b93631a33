"""A run's GLB as three.js draws it from the held-out cameras, beside another version's.

    python benchmarks/browser/meshes.py RUN FOLDER [--beside PYTHON] [--triangles N] [--validate]

The run was trained with --eval. Without --beside, the other mesh is this version's with colours at
its vertices. Both are made from scene.ply, and drawn alike, over black, at the size that the run
was scored at. `inside` counts only the pixels that both cover. A mesh's wall is its largest plane,
by Open3D's RANSAC, and all within a hundredth of the mesh's size of it. FOLDER gets the meshes, and
pictures of them from held-out cameras and from where no camera stood. --validate runs the Khronos
validator, from npm. Needs chromium, playwright, and `npm ci` in viewer/.
"""

import argparse
import base64
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import open3d
import trimesh
from PIL import Image
from playwright.sync_api import sync_playwright
from scipy.spatial.transform import Rotation
from serving import SOFTWARE, served

from splatkit import Camera
from splatkit.api.inputs import scene_for
from splatkit.core.cache import cache_folder
from splatkit.core.images import psnr
from splatkit.core.resources import resource_folder
from splatkit.scenes.up import up_of
from splatkit.training.config import read_stored_config

DRAW = "async (job) => (await import('./meshes.js')).draw(job)"
VALIDATOR = "gltf-validator@2.0.0-dev.3.10"
VALIDATE = """require('gltf-validator').validateBytes(require('fs').readFileSync(process.argv[1]))
.then(({issues}) => console.log(`${issues.numErrors} errors, ${issues.numWarnings} warnings`))"""


def make(python: str, run: Path, out: Path, flags: list[str]) -> float:
    """Returns the CPU seconds."""
    config = read_stored_config(run / "config.toml")
    words = [python, "-m", "splatkit", "mesh", run / "scene.ply", out, "--scene", config.scene]
    before = sum(os.times()[:4])
    words = [*words, "--downscale", config.downscale, *flags]
    subprocess.run(list(map(str, words)), check=True, capture_output=True, cwd=out.parent)
    return sum(os.times()[:4]) - before


def shape(path: Path) -> tuple[str, np.ndarray]:
    """A line about the mesh, and its middle."""
    mesh = trimesh.load_scene(path, process=False).to_mesh()
    vertices, same = np.unique(mesh.vertices, axis=0, return_inverse=True)  # Seams are no edges.
    mesh = trimesh.Trimesh(vertices, same[mesh.faces], process=False)
    alone = mesh.edges[trimesh.grouping.group_rows(mesh.edges_sorted, require_count=1)]
    size = mesh.extents.max()
    length = np.linalg.norm(vertices[alone[:, 0]] - vertices[alone[:, 1]], axis=1).sum() / size
    points, faces = trimesh.sample.sample_surface(mesh, 20_000, seed=0)
    middle = points.mean(0)
    open3d.utility.random.seed(0)
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points - middle))
    plane = cloud.segment_plane(0.001 * size, 3, 1000)[0]
    heights = np.abs((points - middle) @ plane[:3] + plane[3]) / size
    wall = heights < 0.01
    tilts = np.degrees(np.arccos(np.abs(mesh.face_normals[faces[wall]] @ plane[:3]).clip(0, 1)))
    line = (
        f"{len(mesh.faces):,} triangles; {len(alone):,} open edges, {length:.1f} sizes long; wall "
        f"off its plane by {heights[wall].mean():.3%} of the size, {np.mean(tilts < 2):.0%} of it "
        "within 2 degrees"
    )
    return line, middle


def elsewhere(camera: Camera, middle: np.ndarray, axis: np.ndarray, degrees: float) -> Camera:
    """The camera swung about `middle`, with a wider lens and more pixels."""
    swing = np.eye(4)
    swing[:3, :3] = Rotation.from_rotvec(degrees * axis, degrees=True).as_matrix()
    swing[:3, 3] = middle - swing[:3, :3] @ middle
    K = [[550, 0, 240], [0, 550, 240], [0, 0, 1]]
    return Camera(camera.world_to_camera.numpy() @ swing, K, 480, 480)


def drawn(paths: list[Path], cameras: list[Camera], near: float) -> list[list[Image.Image]]:
    three = resource_folder("viewer") / "node_modules"
    files = {f"/peers/{p.relative_to(three).as_posix()}": p for p in three.glob("three/**/*.js")}
    files |= {f"/{path.name}": path for path in [*paths, Path(__file__).with_name("meshes.js")]}
    views = [
        dict(zip(("fx", "fy", "cx", "cy"), camera.intrinsics, strict=True))
        | {"width": camera.width, "height": camera.height, "near": near}
        | {"toWorld": (camera.world_to_camera.inverse().numpy() * (1, -1, -1, 1)).ravel().tolist()}
        for camera in cameras
    ]
    with served(files, with_peers=False) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=SOFTWARE
        )
        page = browser.new_page()
        page.goto(address)
        found = [page.evaluate(DRAW, {"url": path.name, "cameras": views}) for path in paths]
    return [
        [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
        for urls in found
    ]


def over_black(picture: Image.Image) -> np.ndarray:
    rgba = np.asarray(picture) / 255
    return rgba[..., :3] * rgba[..., 3:]


def save_rows(path: Path, rows: list[list[np.ndarray]]) -> None:
    pixels = np.vstack([np.hstack(row) for row in rows])
    Image.fromarray((255 * pixels).round().astype(np.uint8)).save(path)


def validate(path: Path) -> str:
    folder = cache_folder() / "gltf-validator"
    options = ["--prefix", str(folder), "--ignore-scripts", "--silent"]
    subprocess.run([shutil.which("npm") or "npm", "install", *options, VALIDATOR], check=True)
    return subprocess.check_output(["node", "-e", VALIDATE, path], cwd=folder, text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=lambda text: Path(text).absolute())
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--beside", metavar="PYTHON")
    parser.add_argument("--validate", action="store_true")
    options, flags = parser.parse_known_args()
    run, folder, own = options.run, options.folder, [*flags, "--up", "keep"]
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / "other.glb", folder / "this.glb"]
    # The release has no --up, and keeps the capture's coordinates.
    others = flags if options.beside else [*own, "--texture-size", "0"]
    jobs = (options.beside or sys.executable, others), (sys.executable, own)
    for path, (python, words) in zip(paths, jobs, strict=True):
        seconds = make(python, run, path, words)
        line, middle = shape(path)
        print(f"{path.stem}: {seconds:.0f} CPU s, {path.stat().st_size / 1e6:.1f} MB; {line}")
    if options.validate:
        print(f"Khronos validator: {validate(paths[1])}")

    scene = scene_for(run, None)
    views, first = scene.test, scene.test[0].camera
    up, right = np.array(up_of(scene)), first.world_to_camera[0, :3].numpy()
    swings = (up, 50), (up, -110), (right, 45), (right, -45)
    cameras = [view.camera for view in views] + [elsewhere(first, middle, *s) for s in swings]
    near = 0.02 * float(np.linalg.norm(first.position.numpy() - middle))
    pictures = drawn(paths, cameras, near)
    colors = [[over_black(picture) for picture in row] for row in pictures]
    photos = [view.image.numpy() for view in views]
    both = [
        np.minimum(*(np.asarray(row[i])[..., 3] for row in pictures)) == 255
        for i in range(len(views))
    ]
    scores = []
    for path, row in zip(paths, colors, strict=True):
        errors = [np.square(found - photo) for found, photo in zip(row, photos, strict=False)]
        scores.append(np.mean([psnr(error.mean()) for error in errors]))
        inside = np.mean(
            [psnr(e[mask].mean()) for e, mask in zip(errors, both, strict=True) if mask.any()]
        )
        print(f"{path.stem}: PSNR {scores[-1]:.2f} dB on {len(views)} photos, {inside:.2f} inside")
    print(f"Gain: {scores[1] - scores[0]:.2f} dB")
    shown = [i for i, photo in enumerate(photos) if photo.shape == photos[0].shape]
    shown = shown[:: -(-len(shown) // 5)]
    save_rows(folder / "held-out.png", [[row[i] for i in shown] for row in (photos, *colors)])
    save_rows(folder / "elsewhere.png", [row[len(views) :] for row in colors])


if __name__ == "__main__":
    main()
