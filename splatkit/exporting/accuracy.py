"""How far a map or a mesh lies from the points that the solver found."""

from __future__ import annotations

from typing import Any

import numpy as np

from splatkit.core.mesh import Mesh, open3d, ray_caster
from splatkit.scenes import Scene
from splatkit.scenes.camera_checks import sample
from splatkit.scenes.seeds import FROM_FRUSTA

MOST_POINTS = 50_000


def solved_points(scene: Scene) -> np.ndarray | None:
    """In the input's coordinates. None where the scene's points were only drawn at random."""
    if scene.findings.get("points_from") == FROM_FRUSTA or not len(scene.points):
        return None
    return scene.points.double().numpy() + scene.offset


def summary(errors: np.ndarray) -> dict[str, Any] | None:
    """Of the errors that are not NaN. Means would tell more of a solve's strays than of us."""
    errors = np.abs(errors[np.isfinite(errors)])
    if not len(errors):
        return None
    median, most = np.quantile(errors, [0.5, 0.9]).tolist()
    return {"points": len(errors), "median": median, "90%": most}


def distances_to(mesh: Mesh, points: np.ndarray) -> np.ndarray:
    middle = mesh.vertices.mean(0)
    queries = open3d().core.Tensor((sample(points, MOST_POINTS) - middle).astype(np.float32))
    surface = ray_caster(mesh.vertices - middle, mesh.triangles)
    return surface.compute_distance(queries).numpy() if len(points) else np.zeros(0)
