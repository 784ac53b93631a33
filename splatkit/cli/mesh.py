"""splatkit mesh"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import tyro

from splatkit.cli.inputs import open_drawable, scene_for
from splatkit.cli.output import print_facts
from splatkit.cli.parsing import parse
from splatkit.core.errors import InputError
from splatkit.core.limits import check_fields
from splatkit.core.sizes import parse_size_flag
from splatkit.scenes.options import SceneOptions

if TYPE_CHECKING:
    from torch import Tensor

    from splatkit.core.framing import Framing
    from splatkit.products.mesh import Mesh
    from splatkit.scenes import View

Switch = tyro.conf.FlagCreatePairsOff[bool]


@dataclass(frozen=True)
class Flags:
    """Fuse a model's depth, as the scene's cameras see it, into a coloured triangle mesh."""

    model: tyro.conf.Positional[Path]
    """A run folder or a model file."""
    out: tyro.conf.Positional[Path]
    """A .ply, .obj or .glb file."""
    scene: Path | None = None
    """The capture whose cameras to use. A run folder knows its own."""
    voxel_size: float | None = None
    """In the scene's unit. By default a pixel's width, or what --memory allows."""
    memory: str = "2GB"
    """For the voxels and the mesh."""
    box: tuple[float, float, float, float, float, float] | None = None
    """Mesh only this: x, y and z of the low corner, then of the high one."""
    surroundings: Switch = False
    """Where the cameras circle a subject, mesh what lies around it too."""
    depth: Literal["surface", "median"] = "surface"
    """Median is a little more exact, but leaves holes where surfaces are not opaque."""
    min_views: int = 3
    """Keep only surfaces that this many cameras see."""
    min_fragment: int = 1000
    """Drop loose pieces with fewer triangles."""
    smoothing: int = 5
    """Rounds of smoothing, which does not shrink the mesh."""
    triangles: int | None = None
    """Simplify the mesh to this many."""
    y_up: Switch = False
    """Stand the mesh upright at the origin, with y up, as game engines and glTF viewers expect."""
    downscale: float | None = None
    """Draw depth at round(size / F). By default a run folder's own, or 1."""
    device: str = "auto"
    json: Switch = False
    """Print one JSON object."""
    capture: SceneOptions = field(default_factory=SceneOptions)

    def check(self) -> None:
        check_fields(
            self,
            voxel_size=(1e-30, math.inf),
            box=(-math.inf, math.inf),
            min_views=(1, math.inf),
            smoothing=(0, 1000),
            triangles=(4, math.inf),
        )


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "mesh", arguments)
    flags.check()
    memory = parse_size_flag("--memory", flags.memory)
    from splatkit.products.fusion import fuse
    from splatkit.products.mesh import open3d
    from splatkit.products.mesh_files import mesh_writer
    from splatkit.products.poses import world_cameras
    from splatkit.products.region import choose_region, past_haze
    from splatkit.products.whereabouts import check_coordinates, map_position

    write = mesh_writer(flags.out)
    open3d()
    model = open_drawable(flags.model, flags.device)
    scene = scene_for(flags.model, flags.scene, flags.downscale, flags.capture, arguments)
    cameras = past_haze(world_cameras(scene), scene)
    region = choose_region(model, cameras, box=flags.box, surroundings=flags.surroundings)
    mesh, voxel_size = fuse(
        model,
        cameras,
        region,
        memory=memory,
        voxel_size=flags.voxel_size,
        min_views=flags.min_views,
        depth=flags.depth,
        masks=lambda index: _mask(scene.views[index]),
    )
    mesh = mesh.smoothed(flags.smoothing)
    mesh = mesh.with_vertices(region.holds(mesh.vertices)).without_fragments(flags.min_fragment)
    if not len(mesh.triangles):
        remedy = "Check --scene and --box, or try another --voxel-size or a lower --min-views"
        raise InputError(flags.model, "shows no surface that the cameras agree on", remedy)
    if flags.triangles:
        mesh = mesh.simplified(flags.triangles)
    if flags.y_up:
        mesh = _standing(mesh, model.framing(cameras))
    write(mesh, flags.out)
    position = map_position(mesh.vertices)
    shows_place = check_coordinates(flags.out, position, "--y-up stands it at the origin.")
    facts = {
        "path": str(flags.out),
        "vertices": len(mesh.vertices),
        "triangles": len(mesh.triangles),
        "voxel_size": voxel_size,
        "bounds": [mesh.vertices.min(0).tolist(), mesh.vertices.max(0).tolist()],
        "bytes": flags.out.stat().st_size,
    }
    print_facts(facts | {"shows_place": shows_place} if flags.json else facts, flags.json)


def _mask(view: View) -> Tensor | None:
    """Training never saw the pixels that a mask hides, so their depth means nothing."""
    source = view.source
    return view.read().mask if "ignore" in (source.mask_meaning, source.alpha_meaning) else None


def _standing(mesh: Mesh, framing: Framing) -> Mesh:
    import numpy as np

    axes = np.stack([np.cross(framing.up, framing.front), framing.up, framing.front])
    vertices = (mesh.vertices - framing.centre) @ axes.T
    vertices[:, 1] -= vertices[:, 1].min()
    return dataclasses.replace(mesh, vertices=vertices)
