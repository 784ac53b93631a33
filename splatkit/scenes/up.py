"""Which way is up in a scene."""

from __future__ import annotations

import numpy as np

from splatkit.core.gaussians import Vector
from splatkit.core.up import up_by_cameras
from splatkit.scenes.scene import Scene


def up_of(scene: Scene) -> Vector:
    """By its geo-reference, by its layout, or else by how its cameras were held."""
    record = scene.georeference
    if record and "ECEF" in record["crs"]:
        up = np.array(scene.offset)  # Away from the Earth's centre.
    elif record:
        up = np.array(record.get("rotation", np.eye(3)))[2]
    elif scene.up:
        up = np.array(scene.up)
    else:
        up = up_by_cameras([view.camera for view in scene.views], scene.points.numpy())
    x, y, z = (up / np.linalg.norm(up) + 0.0).tolist()
    return x, y, z
