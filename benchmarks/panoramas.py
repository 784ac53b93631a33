"""One generated room, shot as panoramas, through a fisheye and with pinholes.

    python benchmarks/panoramas.py [--places 12] [--width 512] [--steps 2000]

All stand at the same places. A place has one panorama, two fisheye photos back to back, or six
pinhole photos, one to each side. `pinholes` have as many pixels in all as the panoramas, and
`finer pinholes` as many per degree in their middle, which is 1.4 times as many. Both come with
their true poses; the others are bare photos, which are recognised and solved. Every model is
scored on the same pinhole views from places where no camera stood.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

import splatkit
from splatkit.core.transforms import transform
from splatkit.scenes.capture import pose_matrix
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.sfm.backend import colmap
from splatkit.scenes.synth.room import photograph_room, walk

SIDES = [(0, 0), (90, 0), (180, 0), (270, 0), (0, 90), (0, -90)]


def turned(poses: list[np.ndarray], angles: list[tuple[int, int]]) -> list[np.ndarray]:
    turns = Rotation.from_euler("yx", angles, degrees=True).as_matrix()
    return [pose_matrix(turn, np.zeros(3)) @ pose for pose in poses for turn in turns]


def square(model: str, focal: float, side: int) -> Intrinsics:
    return Intrinsics(model, side, side, focal, focal, side / 2, side / 2)


def shot(lens: Intrinsics, poses: list[np.ndarray]) -> list[tuple[splatkit.Camera, np.ndarray]]:
    cameras = [splatkit.Camera(pose, lens.matrix, lens.width, lens.height) for pose in poses]
    return list(zip(cameras, photograph_room(lens, poses), strict=True))


def solved(folder: Path, photos: list[np.ndarray], poses: list[np.ndarray]) -> tuple:
    """The scene of bare photos, and the 4x4 similarity that takes it into the room."""
    folder.mkdir()
    for number, photo in enumerate(photos):
        Image.fromarray(photo).save(folder / f"{number}.png".zfill(8))
    scene = splatkit.load_scene(folder)
    found = {int(view.photo_name[:4]): view.camera.position.numpy() for view in scene.views}
    true = np.linalg.inv(poses)[list(found), :3, 3]
    similarity = colmap().estimate_sim3d(np.array(list(found.values())), true)
    return scene, np.vstack([similarity.matrix(), [0, 0, 0, 1]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--places", type=int, default=12)
    parser.add_argument("--width", type=int, default=512, help="A panorama's.")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    width, places = arguments.width, walk(arguments.places)
    focal = width / (2 * np.pi)
    angles = [(20, 15), (110, -35), (230, 0)]
    test = shot(square("PINHOLE", focal, round(1.6 * focal)), turned(walk(5, seed=1), angles))
    sides = {"pinholes": round(width / 12**0.5), "finer pinholes": round(2.18 * focal)}
    pinholes = {
        kind: shot(square("PINHOLE", side / 2.18, side), turned(places, SIDES))
        for kind, side in sides.items()
    }
    wide = {
        "panoramas": (Intrinsics.equirectangular(width, width // 2), places, 180),
        "fisheye": (square("FISHEYE", focal, round(3.4 * focal)), turned(places, SIDES[:3:2]), 95),
    }
    judge = splatkit.make_scene(pinholes["pinholes"], test)
    print("| Shot with | Placed | Views | PSNR | SSIM |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        for kind in (*pinholes, *wide):
            if kind in pinholes:
                scene, into_room = splatkit.make_scene(pinholes[kind]), np.eye(4)
            else:
                lens, poses, widest = wide[kind]
                photos = photograph_room(lens, poses, widest)
                scene, into_room = solved(Path(name, kind), photos, poses)
            model = splatkit.train(scene, out=Path(name, f"{kind}-run"), steps=arguments.steps)
            scores = splatkit.evaluate(transform(model, into_room), judge, lpips=False)
            placed, views = scene.describe()["images"], len(scene.views)
            print(
                f"| {kind} | {placed} | {views} | {scores.psnr:.2f} | {scores.ssim:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
