"""Standing a model upright for the programs that read a format."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from splatkit.core.errors import InputError, log
from splatkit.core.framing import guess_up
from splatkit.core.gaussians import Gaussians, Vector
from splatkit.core.transforms import turned
from splatkit.formats.dispatch import OWN_SUFFIXES

_AXES = {"y": (0.0, 1.0, 0.0), "-y": (0.0, -1.0, 0.0), "z": (0.0, 0.0, 1.0)}
# By their specifications, and as SuperSplat expects. Other formats keep the model's coordinates.
_USUAL_UP = {".glb": "y", ".gltf": "y", ".spz": "y", ".sog": "-y", ".compressed.ply": "-y"}
_USUAL_UP |= {"lod-meta.json": "-y"}
_TURNABLE = (*_USUAL_UP, ".ply", ".obj", ".splat", ".las", ".laz")
_HALF_TURN_ABOUT_X, _HALF_TURN_ABOUT_Z = np.diag([1.0, -1, -1]), np.diag([-1.0, -1, 1])


def up_axis(path: Path, asked: str | None = None) -> str:
    """Which axis is to point up in the file, or `keep`."""
    name = path.name.lower()
    if asked not in (None, "keep") and not name.endswith(_TURNABLE):
        if name.endswith((".tif", ".tiff")):
            raise InputError(path, "is a map, which is seen from above", "Pass --map.up, not --up")
        cause = "always keeps the model's coordinates, and splatkit shows it upright"
        raise InputError(path, cause, "Leave out --up, or turn the model itself with --rotate")
    return asked or next((up for end, up in _USUAL_UP.items() if name.endswith(end)), "keep")


def up_of_model(model: Gaussians) -> Vector:
    """Where nothing says which way is up, the model's shape has to."""
    if model.up is not None:
        return model.up
    x, y, z = guess_up(model).tolist()
    log.info(
        f"By its shape and format, the model's up is {x:.2f} {y:.2f} {z:.2f}. If it stands wrong, "
        "pass --scene, --rotate or --up keep."
    )
    return x, y, z


def with_up(model: Gaussians) -> Gaussians:
    """Records what the custom of its file's format tells, which another format would lose."""
    if model.up is not None or model.usual_up is None:
        return model
    return replace(model, up=up_of_model(model))


def rotation_onto(up: Vector, axis: str) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    source, target = np.array(up) / np.linalg.norm(up), np.array(_AXES[axis])
    # The shortest turn keeps the heading, but between opposites it could be about any axis.
    flip = _HALF_TURN_ABOUT_X if source @ target < -0.7 else np.eye(3)
    source = flip @ source
    shortest = Rotation.from_quat([*np.cross(source, target), 1 + source @ target])
    return shortest.as_matrix().round(15) @ flip


def upright_rotation(up: Vector, axis: str, path: Path) -> np.ndarray | None:
    """What `turned` needs for `up` to lie along `axis` in the file. None where it does already."""
    rotation = rotation_onto(up, axis)
    if path.suffix.lower() in (".glb", ".gltf"):  # Their writer adds that half turn.
        rotation = _HALF_TURN_ABOUT_Z @ rotation
    return None if np.allclose(rotation, np.eye(3), rtol=0, atol=1e-9) else rotation


def stood_up(model: Gaussians, path: Path) -> Gaussians:
    """Plain splats, ready to be written as an export with no options would write them."""
    if (axis := up_axis(path)) == "keep":
        return model if path.suffix.lower() in OWN_SUFFIXES else turned(model, None)
    up = up_of_model(model)
    return turned(replace(model, up=up), upright_rotation(model.survey.direction(up), axis, path))
