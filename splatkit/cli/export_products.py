"""What `splatkit export` writes besides models: maps and cameras."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from splatkit.compress.edits import Edits
from splatkit.core.errors import InputError

if TYPE_CHECKING:
    from splatkit.cli.export import Flags
    from splatkit.compress.subject import Subject

MAP_SUFFIXES = (".tif", ".tiff")
COLMAP_SUFFIX = ".colmap"
_PROBING_CAMERAS = 32


def export_map(subject: Subject, flags: Flags) -> dict[str, Any]:
    from splatkit.compress.cameras import made_up_cameras
    from splatkit.products.drawable import DrawableSplats
    from splatkit.products.poses import recorded_georeference, world_cameras
    from splatkit.products.survey import write_map

    scene = subject.scene
    if scene and flags.out.exists() and any(flags.out.samefile(v.path) for v in scene.views):
        raise InputError(flags.out, "is one of the scene's photos", "Pass another name")
    georeference = None
    if not flags.edits.moves:
        georeference = (scene and scene.georeference) or recorded_georeference(flags.model)
    model = DrawableSplats(subject.model)
    if scene is None or subject.merged:
        made_up = made_up_cameras(subject.model, _PROBING_CAMERAS, views=1)
        return write_map(flags.out, model, [], georeference, flags.map, made_up=made_up)
    points = scene.points.double().numpy() + scene.offset
    return write_map(flags.out, model, world_cameras(scene), georeference, flags.map, points)


def export_colmap(subject: Subject, flags: Flags) -> dict[str, Any]:
    from splatkit.products.colmap import write_colmap

    if subject.scene is None:
        raise InputError("--scene", "is missing", "Pass the capture whose cameras to export")
    return write_colmap(flags.out, subject.scene)


def export_capture(flags: Flags) -> dict[str, Any]:
    """Cameras need no model: a capture in MODEL's place is read, or solved, and written."""
    from splatkit.products.colmap import write_colmap
    from splatkit.scenes import load_scene

    if flags.edits != Edits() or flags.scene:
        remedy = "To edit, or with --scene, pass the model that was trained on it"
        raise InputError(flags.model, "is no model", remedy)
    scene = load_scene(flags.model, flags.capture)
    return write_colmap(flags.out, scene.downscaled(flags.downscale or 1))
