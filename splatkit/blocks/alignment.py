"""Closing the seams between blocks that have each refined their own poses.

A block drifts with the mean error of its cameras. The photos that two blocks share say by how much
the two differ, and one least-squares fit gives each block the similarity that undoes it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from splatkit.blocks.manifest import Manifest
from splatkit.scenes import Scene
from splatkit.scenes.poses import read_poses
from splatkit.training.run_folder import RunFolder

# The weight of staying in place, against that of agreeing. It keeps the whole in the input's
# coordinates, and a long strip from bending.
_ANCHOR = 0.01
_GRID = 3


def aligned(
    manifest: Manifest, runs: Sequence[RunFolder], scene: Scene
) -> tuple[Manifest, dict[str, Any]]:
    """With its alignments, and each photo's refined pose by name, in the input's coordinates.

    Blocks that are aligned already stay where they are, so an update moves only its own.
    """
    if not all(run.poses.is_file() for run in runs):
        return manifest, {}
    cells, count, to_input = manifest.cells, len(runs), np.eye(4)
    to_input[:3, 3] = scene.offset
    pivots, refined = cells.ground.points(cells.centres), [read_poses(run.poses) for run in runs]
    moves = [manifest.alignments.get(name, np.eye(4)) for name in manifest.folders]

    def placed(block: int, photo: str) -> np.ndarray:
        """Camera to world. A similarity scales where a camera stands, and not its axes."""
        pose = moves[block] @ np.linalg.inv(refined[block][photo] @ to_input)
        pose[:3, :3] /= np.cbrt(np.linalg.det(pose[:3, :3]))
        return pose

    normal, right, homes = np.zeros((count, 7, count, 7)), np.zeros((count, 7)), {}
    for view in scene.views:
        if not (blocks := [block for block in range(count) if view.name in refined[block]]):
            continue
        # Poses are compared by where they put the ground, since from above a shift of the camera
        # looks like a turn, and training leaves the two mixed.
        places = cells.ground.looked_at(view.camera, _GRID, _GRID)
        homes[view] = min(blocks, key=lambda block: cells.beyond(block, places).mean())
        given, ground = view.camera.world_to_camera.double().numpy(), cells.ground.points(places)
        in_camera, position = ground @ given[:3, :3].T + given[:3, 3], view.camera.position.numpy()
        points, effects = {}, {}
        for block in blocks:
            pose = placed(block, view.name)
            points[block] = in_camera @ pose[:3, :3].T + pose[:3, 3]
            # By the given pose: by the refined ones, shrinking everything would look like a gain.
            effects[block] = _effects(ground - pivots[block], position - pivots[block])
            normal[block, :, block] += _ANCHOR * effects[block].T @ effects[block]
        for own, other in itertools.permutations(blocks, 2):
            normal[own, :, own] += effects[own].T @ effects[own]
            normal[own, :, other] -= effects[own].T @ effects[other]
            right[own] += effects[own].T @ (points[other] - points[own]).ravel()

    free = [block for block, name in enumerate(manifest.folders) if name not in manifest.alignments]
    system = normal[free][:, :, free].reshape(7 * len(free), -1)
    changes = np.linalg.lstsq(system, right[free].ravel(), rcond=None)[0].reshape(-1, 7)
    for block, change in zip(free, changes, strict=True):
        linear = (
            np.exp(change[6]) * scipy.spatial.transform.Rotation.from_rotvec(change[:3]).as_matrix()
        )
        moves[block][:3] = np.c_[linear, pivots[block] + change[3:6] - linear @ pivots[block]]
    poses = {
        view.name: np.linalg.inv(to_input @ placed(home, view.name)).tolist()
        for view, home in homes.items()
    }
    return replace(manifest, alignments=dict(zip(manifest.folders, moves, strict=True))), poses


def _effects(points: np.ndarray, camera: np.ndarray) -> np.ndarray:
    """[3 N, 7]: how three turns, three shifts and a growth move points that go with a camera."""
    effects = np.zeros((len(points), 3, 7))
    effects[..., :3] = np.cross(points[:, None], np.eye(3))
    effects[..., 3:6], effects[..., 6] = np.eye(3), camera
    return effects.reshape(-1, 7)
