"""The view of a model's normals."""

import dataclasses

import torch

from splatkit.core.camera import Camera
from splatkit.core.gaussians import Gaussians
from splatkit.raster.surfels.render import SurfelFrame, render_surfels


def normal_view(model: Gaussians, camera: Camera) -> SurfelFrame:
    """Red is right, green is up and blue is towards the camera, as in a normal map."""
    frame = render_surfels(model, camera, sh_degree=0)
    normals = torch.nn.functional.normalize(frame.normals, dim=-1)
    colors = 0.5 + normals * normals.new_tensor([0.5, -0.5, -0.5])
    return dataclasses.replace(frame, rgb=colors * frame.alpha[..., None])
