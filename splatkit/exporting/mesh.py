"""`splatkit mesh` from start to finish. Its stages are in meshing/."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatkit.core.errors import InputError
from splatkit.core.framing import Framing
from splatkit.core.mesh import Mesh, mesh_extra
from splatkit.core.seen import Seen
from splatkit.core.sizes import parse_size_flag
from splatkit.core.survey import Survey
from splatkit.core.terminal import reporting
from splatkit.exporting.accuracy import distances_to, solved_points, summary
from splatkit.exporting.calibration import CalibratedRenderer, moved_scene
from splatkit.exporting.meshing.atlas import unwrap
from splatkit.exporting.meshing.fusion import fuse
from splatkit.exporting.meshing.holes import without_holes
from splatkit.exporting.meshing.photos import enlarged, with_photo
from splatkit.exporting.meshing.pictures import Picture, depth_noise, draw_picture
from splatkit.exporting.meshing.planes import find_planes, flattened_vertices
from splatkit.exporting.meshing.refinement import refined
from splatkit.exporting.meshing.texture import bake, texture_side
from splatkit.exporting.options import MeshOptions
from splatkit.exporting.region import (
    choose_region,
    past_haze,
    with_longer_side,
)
from splatkit.exporting.upright import rotation_onto, up_axis
from splatkit.exporting.whereabouts import check_coordinates, map_position
from splatkit.formats.mesh import mesh_writer
from splatkit.methods.drawing import Renderer
from splatkit.scenes import Scene, View
from splatkit.scenes.identity import recognised
from splatkit.scenes.scene import world_cameras
from splatkit.scenes.up import up_of

_TEXTURED_TRIANGLES = 100_000  # By default.
# The stages that look at several pictures at once get this many, of this many pixels a side.
_MOST_PICTURES, _PICTURE_SIDE = 48, 640


def write_mesh(
    model: Renderer,
    scene: Scene,
    out: Path,
    options: MeshOptions,
    survey: Survey | None = None,
    seen: Seen | None = None,
) -> dict[str, Any]:
    """Make and write the surface that the scene's cameras see, and describe the file.

    `seen` are the photos that the model has trained on, where that is known.
    """
    is_textured = _is_textured(out, options)
    if survey and (known := survey.calibration):
        vertical = survey.direction(survey.up or up_of(scene))
        x, y, z = known.placed(np.array(scene.offset)).tolist()
        scene = replace(moved_scene(scene, known.matrix, known.scale, (x, y, z)), up=vertical)
        model = CalibratedRenderer(model, known)
    cameras = past_haze(world_cameras(scene), scene)
    region = choose_region(model, cameras, box=options.box, surroundings=options.surroundings)
    views = [replace(view, camera=one) for view, one in zip(scene.views, cameras, strict=True)]
    trained = _trained_on(views, seen if is_textured else None)
    few = _some_of(trained or views)
    pictures = [_picture(model, view, options) for view in reporting(few, "Drawing view")]
    planes = find_planes(pictures, region) if options.flatten else []
    memory = parse_size_flag("--memory", options.memory)
    mesh, voxel_size = fuse(
        model,
        cameras,
        region,
        memory=memory,
        voxel_size=options.voxel_size,
        min_views=options.min_views,
        depth=options.depth,
        masks=lambda index: _mask(views[index]),
        planes=planes,
        noise=depth_noise(pictures, region),
    )
    mesh = mesh.with_vertices(region.holds(mesh.vertices)).without_fragments(options.min_fragment)
    if not len(mesh.triangles):
        remedy = "Check --scene and --box, or try another --voxel-size or a lower --min-views"
        raise InputError(
            out, "would be empty: the model shows no surface that the cameras agree on", remedy
        )
    mesh = without_holes(mesh, options.max_hole, pictures).smoothed(options.smoothing)
    mesh = replace(mesh, vertices=flattened_vertices(planes, mesh.vertices, voxel_size)[0])
    if most := options.triangles or is_textured * _TEXTURED_TRIANGLES:
        mesh = mesh.simplified(most)
    texture_facts = None
    if is_textured:
        use_photos = bool(trained) and scene.has_photos and options.texture_from == "photos"
        views = trained if use_photos else views
        side = options.texture_size or texture_side(mesh, views, region.pixel_size)
        vertices, is_flat = flattened_vertices(planes, mesh.vertices, voxel_size / 4)
        mesh, atlas = replace(mesh, vertices=vertices), unwrap(mesh, side)
        for index, view in enumerate(reporting(few, "Reading photo") if use_photos else ()):
            factor = min(2, _PICTURE_SIDE / max(view.camera.width, view.camera.height))
            pictures[index] = with_photo(pictures[index], enlarged(view, factor))
        mesh = refined(mesh, atlas, pictures, region, voxel_size, is_flat)
        pictures.clear()
        texture, photos = bake(
            mesh, atlas, side, model, views, region.pixel_size, memory, use_photos
        )
        mesh, texture_facts = replace(mesh, texture=texture), {"size": side, "photos": photos}
    points = solved_points(scene)
    error = None if points is None else summary(distances_to(mesh, points[region.holds(points)]))
    up = "y" if options.y_up else up_axis(out, options.up)
    if options.y_up:
        mesh = _standing(mesh, model.framing(cameras))
    elif up != "keep":
        mesh = replace(mesh, vertices=mesh.vertices @ rotation_onto(up_of(scene), up).T)
    beside = mesh_writer(out)(mesh, out)
    position = map_position(mesh.vertices)
    shows_place = check_coordinates(out, position, "--y-up stands it at the origin.")
    return {
        "path": str(out),
        "beside_it": [str(path) for path in beside],
        "vertices": len(mesh.vertices),
        "triangles": len(mesh.triangles),
        "open_edges": len(mesh.open_edges()[0]),
        "planes": len(planes),
        "texture": texture_facts,
        "voxel_size": voxel_size,
        "point_error": error,
        "bounds": [mesh.vertices.min(0).tolist(), mesh.vertices.max(0).tolist()],
        "up": up,
        "bytes": out.stat().st_size,
        "shows_place": shows_place,
    }


def _is_textured(out: Path, options: MeshOptions) -> bool:
    """It refuses what cannot be done before any work is."""
    is_ply = out.suffix.lower() == ".ply"
    if is_ply and options.texture_size:
        raise InputError(out, "cannot hold a texture", "End it in .glb or .obj")
    if is_textured := not is_ply and options.texture_size != 0:
        mesh_extra("xatlas")
    if is_textured or options.triangles:
        mesh_extra("fast_simplification")
    return is_textured


def _trained_on(views: list[View], seen: Seen | None) -> list[View]:
    """A held-out photo must stay out of the mesh too. The model's own record says best which."""
    if seen and not seen.is_sample:
        return recognised(views, seen)
    return [view for view in views if view.split == "train"]


def _some_of(views: list[View]) -> list[View]:
    # Not every so many, which might all be the same camera of a rig.
    chosen = np.random.default_rng(0).permutation(len(views))[:_MOST_PICTURES]
    return [views[index] for index in sorted(chosen)]


def _picture(model: Renderer, view: View, options: MeshOptions) -> Picture:
    side = min(max(view.camera.width, view.camera.height), _PICTURE_SIDE)
    return draw_picture(model, with_longer_side(view.camera, side), options.depth, _mask(view))


def _mask(view: View) -> torch.Tensor | None:
    """Training never saw the pixels that a mask hides, so their depth means nothing."""
    source = view.source
    return view.read().mask if "ignore" in (source.mask_meaning, source.alpha_meaning) else None


def _standing(mesh: Mesh, framing: Framing) -> Mesh:
    axes = np.stack([np.cross(framing.up, framing.front), framing.up, framing.front])
    vertices = (mesh.vertices - framing.centre) @ axes.T
    vertices[:, 1] -= vertices[:, 1].min()
    return replace(mesh, vertices=vertices)
