"""What it costs to move a part of a model, and how exactly it moves.

    python -m benchmarks.moving MODEL SCENE

The object is the tenth of the model that lies nearest to its middle.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch
from scipy.spatial.transform import Rotation

import splatkit


def milliseconds(work: Callable[[], torch.Tensor], rounds: int) -> float:
    """The least of several, after one to warm up."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        work().flatten()[0].item()
        times.append(time.perf_counter() - start)
    return 1000 * min(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("scene")
    parser.add_argument("--rounds", type=int, default=10)
    flags = parser.parse_args()
    model = splatkit.load(flags.model, device="auto")
    camera = splatkit.load_scene(flags.scene).train[0].camera

    scale, matrix = 2.5, np.eye(4)
    matrix[:3] = np.c_[scale * Rotation.from_rotvec([0.4, -1.1, 0.7]).as_matrix(), [1, -2, 3]]
    pose = scale * (camera.world_to_camera.double().numpy() @ np.linalg.inv(matrix))[:3]
    along = camera.replace(world_to_camera=pose, near=scale * camera.near)
    error = (
        splatkit.render(model.transformed(matrix), along).rgb - splatkit.render(model, camera).rgb
    )
    print(f"A moved model from a moved camera: {-10 * error.square().mean().log10():.1f} dB")

    order = (model.means - model.means.median(0).values).norm(dim=1).argsort()
    is_part = order.argsort() < len(model) // 10
    room, part = model[~is_part], model[is_part]
    whole, parted = splatkit.Player(model), splatkit.Player(room, objects=[part])
    poses = [np.eye(4)]
    cases = {
        "transformed, the whole model": lambda: model.transformed(matrix).means,
        "transformed and merge, the object": lambda: (
            splatkit.merge([room, part.transformed(matrix)]).means
        ),
        "Player.draw, nothing moves": lambda: whole.draw(camera),
        "Player.draw, with the object": lambda: parted.draw(camera, poses),
        "Player.render, with depth and mask": lambda: parted.render(camera, poses).rgb,
    }
    for name, work in cases.items():
        print(f"{name}: {milliseconds(work, flags.rounds):.1f} ms")


if __name__ == "__main__":
    main()
