"""Small generated scenes, and the distance of the kernels from their float64 twin on them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from splatkit.core.camera import Camera, Lens
from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.harmonics import rest_count
from splatkit.core.photo import Photo
from splatkit.raster import reference
from splatkit.raster.loss import weighted_loss
from splatkit.raster.playback import Playback, StillSource
from splatkit.raster.project import project
from splatkit.raster.render import render_batch
from splatkit.raster.spans import find_spans
from splatkit.raster.structs import LossWeights


def sample_model(count: int, sh_degree: int = 3, seed: int = 0) -> Gaussians:
    """Gaussians of many shapes and opacities around the origin."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(count, *shape, generator=generator)

    return Gaussians(
        means=normal(3) * 0.9,
        log_scales=normal(3) * 0.6 - 2.2,
        quaternions=normal(4),
        opacity_logits=normal() * 2,
        sh0=normal(3),
        sh_rest=normal(rest_count(sh_degree), 3) * 0.2,
    )


def sample_camera(width: int = 45, height: int = 37, lens: Lens = "pinhole") -> Camera:
    """A tilted, off-centre camera that sees most of `sample_model`."""
    pose = torch.eye(4)
    pose[:3, :3] = quaternion_to_matrix(torch.tensor([1.0, 0.1, -0.2, 0.05]))
    pose[:3, 3] = torch.tensor([0.1, -0.2, 3.0])
    focal = width * (0.25 if lens == "orthographic" else 0.8)
    K = torch.tensor([[focal, 0, 0.46 * width], [0, 1.1 * focal, 0.55 * height], [0, 0, 1]])
    if lens == "equirectangular":  # It stands among the Gaussians, to have some on every side.
        pose[2, 3] = 0.3
        return Camera(pose, None, width, height, lens=lens, near=0.5)
    return Camera(pose, K, width, height, lens=lens, near=0.2)


def sample_real_camera(width: int = 45, height: int = 37, lens: Lens = "pinhole") -> Camera:
    """With every term of distortion and a rolling shutter. A fisheye also sees behind itself."""
    camera, step = sample_camera(width, height, lens), torch.eye(4)
    terms = [-0.2, 0.05, 0.01, -0.02, 0.01, 0.03, -0.01, 0.02, 0.01, -0.004, -0.01, 0.005]
    if lens == "fisheye":
        inside = sample_camera(lens="equirectangular")
        K = camera.K * torch.tensor([0.3, 0.3, 1])
        camera = camera.replace(world_to_camera=inside.world_to_camera, K=K, near=0.5)
        terms = [0.03, -0.01, 0.002, -0.0001]
    step[:3, :3] = quaternion_to_matrix(torch.tensor([1.0, 0.03, 0.06, -0.02]))
    step[:3, 3] = torch.tensor([0.1, -0.05, 0.08])
    return camera.replace(distortion=terms, end_pose=step @ camera.world_to_camera)


def sample_photo(width: int, height: int, *, alpha: bool = False, mask: bool = False) -> Photo:
    generator = torch.Generator().manual_seed(1)
    planes = torch.randint(256, (height, width, 5), generator=generator, dtype=torch.uint8)
    return Photo(
        planes[..., :3].contiguous(),
        planes[..., 3].contiguous() if alpha else None,
        planes[..., 4].contiguous() if mask else None,
    )


def relative_error(found: Tensor | None, expected: Tensor | None) -> float:
    """The norm of the difference over that of `expected`; infinite if either is missing or NaN."""
    if found is None or expected is None:
        return math.inf
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    error = float((found - expected).norm() / expected.norm().clamp_min(1e-30))
    return math.inf if math.isnan(error) else error


def rasterizer_errors(
    model: Gaussians, camera: Camera | Sequence[Camera], device: torch.device
) -> dict[str, float]:
    """The relative error of every image and gradient, for one camera or a batch."""
    cameras = [camera] if isinstance(camera, Camera) else camera
    size = len(cameras), cameras[0].height, cameras[0].width, 5
    weights = torch.randn(size, generator=torch.Generator().manual_seed(2))
    results = []
    for where, dtype in ((device, torch.float32), (torch.device("cpu"), torch.float64)):
        columns = {n: c.to(where, dtype, copy=True) for n, c in model.columns().items()}
        leaves = Gaussians.from_columns(columns, antialiased=model.antialiased).requires_grad_()
        background = torch.tensor([0.2, 0.5, 0.9], dtype=dtype, requires_grad=True)
        inputs, posed = leaves.columns() | {"background": background}, []
        for index, each in enumerate(cameras):
            learned = _camera_leaves(each, dtype)
            inputs |= {f"camera {index} {name}": leaf for name, leaf in learned.items()}
            posed.append(each.replace(**learned))
        if dtype == torch.float64:
            pictures = [reference.render(leaves, each, background) for each in posed]
            rgb, alpha, depth = map(torch.stack, zip(*pictures, strict=True))
        else:
            frame = render_batch(leaves, posed, background=background, depth="accumulated")
            rgb, alpha, depth = frame.rgb, frame.alpha, frame.depth
        planes = torch.cat([rgb, alpha[..., None], depth[..., None]], -1)
        (planes * weights.to(rgb)).sum().backward()
        gradients = {f"{name} gradient": leaf.grad for name, leaf in inputs.items() if leaf.numel()}
        results.append({"rgb": rgb, "alpha": alpha, "depth": depth, **gradients})
    return {name: relative_error(results[0][name], twin) for name, twin in results[1].items()}


def _camera_leaves(camera: Camera, dtype: torch.dtype) -> dict[str, Tensor]:
    names = ["world_to_camera", "end_pose", "distortion", *["K"] * (camera.distortion is not None)]
    given = {name: value for name in names if (value := getattr(camera, name)) is not None}
    return {name: value.to(dtype, copy=True).requires_grad_() for name, value in given.items()}


def playback_errors(model: Gaussians, camera: Camera, device: torch.device) -> dict[str, float]:
    background = torch.tensor([0.2, 0.5, 0.9])
    found = Playback(background.to(device)).draw([camera], [(StillSource(model.to(device)), None)])[
        0
    ]
    twin = reference.render(model.map_columns(Tensor.double), camera, background.double())[0]
    return {"rgb": relative_error(found, twin)}


def span_errors(model: Gaussians, camera: Camera, device: torch.device) -> dict[str, float]:
    """The shares of the twin's (row, splat) pairs that spans miss, count wrongly, or overreach."""
    splats = project(model.to(device), camera).rows
    (spans,) = find_spans([(splats, camera.width, camera.height)])
    rows = torch.arange(camera.height)[:, None]
    spanned = (spans.tops.cpu() <= rows) & (rows < spans.bottoms.cpu())
    counts = torch.tensor([spans.count(row, row + 1) for row in range(camera.height)])
    drawn = reference.blend_weights(splats.cpu().double(), camera.width, camera.height).any(1)
    beyond = (rows + 0.5 - splats[:, 1].cpu()).abs() > splats[:, 7].cpu() + 0.6
    return {
        "missed": float((drawn & ~spanned).sum() / drawn.sum()),
        "counts": relative_error(counts, spanned.sum(1)),
        "overreach": float((spanned & beyond).sum() / drawn.sum()),
    }


def loss_errors(photo: Photo, ssim_weight: float, device: torch.device) -> dict[str, float]:
    noise = torch.randn(photo.rgb.shape, generator=torch.Generator().manual_seed(3))
    image, background = photo.rgb / 255 + 0.2 * noise, torch.tensor([0.2, 0.5, 0.9])
    ours, twin = image.to(device, copy=True).requires_grad_(), image.double().requires_grad_()
    weights = LossWeights(1 - ssim_weight, ssim_weight, 3 * (1 - ssim_weight))
    found = weighted_loss(ours, photo.to(device), weights, background)
    expected = reference.weighted_loss(twin, photo, weights, background)
    found.backward()
    expected.backward()
    return {
        "loss": relative_error(found, expected),
        "gradient": relative_error(ours.grad, twin.grad),
    }
