"""Meshes with a colour at every point of space, which draw themselves as a perfect model would."""

import numpy as np
import torch

from splatkit.core.images import Rendering
from splatkit.core.mesh import Mesh, open3d, ray_caster
from splatkit.exporting.region import back_project
from splatkit.methods.drawing import Renderer
from tests.exporting.worlds import BALL_CENTRE


def pattern(points):
    return 0.5 + 0.25 * np.sin(points @ np.array([[11, 2, -7], [3, 12, 8], [5, -6, 9]]))


def grey(vertices, triangles):
    return Mesh(vertices, triangles.astype(np.int32), np.full(vertices.shape, 0.5, np.float32))


def sheet(height=lambda x, y: 0 * x, side=121, reach=2.0):
    x, y = np.meshgrid(*[np.linspace(-reach, reach, side)] * 2)
    at = np.arange(side**2).reshape(side, side)[:-1, :-1].reshape(-1, 1, 1)
    triangles = at + np.array([[0, 1, side + 1], [0, side + 1, side]])
    return grey(np.dstack([x, y, height(x, y)]).reshape(-1, 3), triangles.reshape(-1, 3))


def globe(radius=1.0, rings=30):
    made = open3d().geometry.TriangleMesh.create_sphere(radius, rings)
    return grey(np.asarray(made.vertices) + BALL_CENTRE, np.asarray(made.triangles))


def joined(a, b):
    triangles = np.vstack([a.triangles, b.triangles + len(a.vertices)])
    return grey(np.vstack([a.vertices, b.vertices]), triangles)


class Solid(Renderer):
    """`depths` is another mesh, whose depth goes with this one's colours."""

    background, device = (0.0, 0.0, 0.0), torch.device("cpu")

    def __init__(self, mesh, colors=pattern, depths=None):
        self.colors = colors
        self.casters = [ray_caster(m.vertices, m.triangles) for m in (mesh, depths or mesh)]

    def draw(self, camera, background=None, depth="expected"):
        eye = camera.position.numpy()
        along = back_project(camera, np.ones((camera.height, camera.width))) - eye
        rays = open3d().core.Tensor(np.dstack([eye + 0 * along, along]).astype(np.float32))
        true, shown = (
            np.nan_to_num(one.cast_rays(rays)["t_hit"].numpy(), posinf=0) for one in self.casters
        )
        rgb = self.colors(eye + along * true[..., None]) * (true > 0)[..., None]
        return Rendering(*(torch.from_numpy(plane).float() for plane in (rgb, true > 0, shown)))
