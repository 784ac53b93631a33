"""gsplat's `rasterization`, on splatkit's kernels. It follows gsplat 1.5.3."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from itertools import product
from typing import Any, get_args

import torch
from torch import Tensor

from splatkit.core.camera import Camera, Lens, Shutter
from splatkit.core.errors import InputError
from splatkit.core.harmonics import MAX_SH_DEGREE
from splatkit.raster.blend import Depth, blend_reporting
from splatkit.raster.pictures import Planes, within_rims
from splatkit.raster.project import Splats, project_columns
from splatkit.raster.reference import MIN_ALPHA
from splatkit.raster.structs import ProjectionSettings
from splatkit.raster.views import Views

__all__ = ["rasterization"]

_LENSES: dict[str, Lens] = {"pinhole": "pinhole", "ortho": "orthographic", "fisheye": "fisheye"}
_SHUTTERS = {f"ROLLING_{name.upper()}": name for name in get_args(Shutter)}
_DEPTHS: dict[str, Depth | None] = {
    "RGB": None,
    "D": "accumulated",
    "ED": "expected",
    "RGB+D": "accumulated",
    "RGB+ED": "expected",
}


def rasterization(
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor,
    viewmats: Tensor,
    Ks: Tensor,
    width: int,
    height: int,
    near_plane: float = 0.01,
    far_plane: float = 1e10,
    radius_clip: float = 0.0,
    eps2d: float = 0.3,
    sh_degree: int | None = None,
    packed: bool = True,
    tile_size: int = 16,
    backgrounds: Tensor | None = None,
    render_mode: str = "RGB",
    sparse_grad: bool = False,
    absgrad: bool = False,
    rasterize_mode: str = "classic",
    channel_chunk: int = 32,
    distributed: bool = False,
    camera_model: str = "pinhole",
    segmented: bool = False,
    covars: Tensor | None = None,
    with_ut: bool = False,
    with_eval3d: bool = False,
    radial_coeffs: Tensor | None = None,
    tangential_coeffs: Tensor | None = None,
    thin_prism_coeffs: Tensor | None = None,
    ftheta_coeffs: Any = None,
    rolling_shutter: Any = None,
    viewmats_rs: Tensor | None = None,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Render N Gaussians from C cameras: images [..., C, H, W, X], alphas [..., C, H, W, 1], meta.

    `tile_size`, `channel_chunk` and `segmented` tune gsplat's kernels and change no result, so any
    value is accepted. An argument that would change the result and is not honoured raises
    `InputError`. `meta` holds gsplat's per-Gaussian entries and sizes, but not its tile lists.

    Distortion and a rolling shutter go through the camera's exact Jacobian, which gsplat's
    unscented transform estimates. So `with_ut` changes nothing, and they have gradients.
    """
    _refuse(
        sparse_grad=sparse_grad,
        distributed=distributed,
        covars=covars,
        with_eval3d=with_eval3d,
        ftheta_coeffs=ftheta_coeffs,
    )
    shutter = getattr(rolling_shutter, "name", rolling_shutter) or "GLOBAL"
    _check_choice("rolling_shutter", shutter, ["GLOBAL", *_SHUTTERS])
    if shutter == "GLOBAL" and viewmats_rs is not None:
        raise InputError("viewmats_rs", "is given for a global shutter", "Pass rolling_shutter too")
    if shutter != "GLOBAL" and viewmats_rs is None:
        raise InputError("rolling_shutter", "has no end poses", "Pass viewmats_rs too")
    _check_choice("render_mode", render_mode, list(_DEPTHS))
    _check_choice("rasterize_mode", rasterize_mode, ["classic", "antialiased"])
    _check_choice("camera_model", camera_model, list(_LENSES))
    _check_choice("sh_degree", sh_degree, [None, *range(MAX_SH_DEGREE + 1)])
    if means.ndim < 2 or viewmats.ndim < 3 or 0 in viewmats.shape:
        cause = f"have shapes {tuple(means.shape)} and {tuple(viewmats.shape)}"
        raise InputError("means and viewmats", cause, "Pass [..., N, 3] and [..., C, 4, 4]")

    batch, count, cameras = means.shape[:-2], means.shape[-2], viewmats.shape[-3]
    geometry = [
        _flat("means", means, batch, count, 3),
        _flat("scales", scales, batch, count, 3),
        _flat("quats", quats, batch, count, 4),
        _flat("opacities", opacities, batch, count),
    ]
    poses = _flat("viewmats", viewmats, batch, cameras, 4, 4).cpu()
    intrinsics = _flat("Ks", Ks, batch, cameras, 3, 3).cpu()
    ends = (
        None
        if viewmats_rs is None
        else _flat("viewmats_rs", viewmats_rs, batch, cameras, 4, 4).cpu()
    )
    coefficients = radial_coeffs, tangential_coeffs, thin_prism_coeffs
    distortions = _distortions(camera_model, batch, cameras, *coefficients)
    with_colors = render_mode.startswith("RGB")
    shading = _per_image_colors(colors, batch, cameras, count, sh_degree) if with_colors else None
    with_sh = shading is not None and sh_degree is not None
    settings = ProjectionSettings(
        sh_degree=sh_degree if with_sh and sh_degree else 0,
        antialiased=rasterize_mode == "antialiased",
        activated=True,
        dilation=eps2d,
        min_radius=math.floor(radius_clip),  # gsplat compares radii after rounding them up
    )

    every = [
        Camera(
            poses[at],
            intrinsics[at],
            width,
            height,
            lens=_LENSES[camera_model],
            distortion=None if distortions is None else distortions[at],
            end_pose=None if ends is None else ends[at],
            shutter=_SHUTTERS.get(shutter, "top_to_bottom"),
            near=near_plane,
            far=far_plane,
        )
        for at in product(range(len(poses)), range(cameras))
    ]
    # A scene's cameras share a launch, unless each has harmonics of its own.
    together = 1 if with_sh and colors.ndim == len(batch) + 4 else cameras
    parts = []
    for first in range(0, len(every), together):
        columns = [column[first // cameras] for column in geometry]
        if shading is not None and with_sh:
            columns += [shading[first][:, 0], shading[first][:, 1:]]
        views = Views(every[first : first + together], only_ahead=True)
        parts.append(project_columns(columns, views, settings))
    features = _joined(shading if shading and not with_sh else [part.features for part in parts])
    rows = _joined([part.rows for part in parts]).unflatten(0, (len(every), count))
    meta, rows = _describe(rows, (*batch, cameras), packed)
    meta |= {"width": width, "height": height, "n_batches": len(poses), "n_cameras": cameras}

    report = _absgrad_reporter(meta["means2d"], rows.detach(), packed) if absgrad else None
    splats = Splats(rows.flatten(0, 1), features, width, height, pictures=len(every))
    out = blend_reporting(splats, None, _DEPTHS[render_mode], report)
    image = out.image if out.depth is None else torch.cat([out.image, out.depth[..., None]], -1)
    size = len(every), height, width
    planes = Planes(image.reshape(*size, image.shape[-1]), out.alpha.view(size))
    image, alpha, _ = within_rims(every, planes, image.new_zeros(0))
    assert alpha is not None
    if backgrounds is not None and with_colors:
        behind = _flat("backgrounds", backgrounds, batch, cameras, features.shape[1]).to(image)
        behind = torch.nn.functional.pad(behind, (0, image.shape[-1] - features.shape[1]))
        image = torch.addcmul(image, 1 - alpha[..., None], behind.view(len(every), 1, 1, -1))
    shape = (*batch, cameras, height, width)
    # Copies, since a caller may change them in place, and the backward pass reads the originals.
    return (
        image.clone(memory_format=torch.contiguous_format).view(*shape, -1),
        alpha.view(*shape, 1).clone(),
        meta,
    )


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if tensors[1:] else tensors[0]


def _distortions(
    camera_model: str,
    batch: torch.Size,
    cameras: int,
    radial: Tensor | None,
    tangential: Tensor | None,
    thin_prism: Tensor | None,
) -> Tensor | None:
    """Each camera's, in OpenCV's order."""
    if radial is None and tangential is None and thin_prism is None:
        return None

    def given(name: str, tensor: Tensor | None, width: int) -> Tensor:
        if tensor is None:
            return torch.zeros(math.prod(batch), cameras, width)
        return _flat(name, tensor, batch, cameras, width).cpu()

    if camera_model == "fisheye":
        if tangential is not None or thin_prism is not None:
            raise InputError("A fisheye", "takes only radial_coeffs", "Leave the others out")
        return given("radial_coeffs", radial, 4)
    k, p = given("radial_coeffs", radial, 6), given("tangential_coeffs", tangential, 2)
    return torch.cat([k[..., :2], p, k[..., 2:], given("thin_prism_coeffs", thin_prism, 4)], -1)


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise InputError(name, "is not supported by splatkit's rasterization", "Leave it out")


def _check_choice(name: str, value: Any, choices: list[Any]) -> None:
    if value not in choices:
        raise InputError(name, f"{value!r} is not supported", f"Use one of {choices}")


def _flat(name: str, tensor: Tensor, batch: torch.Size, *shape: int) -> Tensor:
    """Check a tensor's shape, and merge its batch dimensions into one."""
    if tensor.shape != (*batch, *shape):
        raise InputError(name, f"has shape {tuple(tensor.shape)}", f"Pass {(*batch, *shape)}")
    return tensor.reshape(math.prod(batch), *shape)


def _per_image_colors(
    colors: Tensor, batch: torch.Size, cameras: int, count: int, sh_degree: int | None
) -> list[Tensor]:
    """One [N, D] or [N, K, 3] tensor for each camera of each scene."""
    row = colors.shape[-1:]
    if sh_degree is not None:
        row = torch.Size([max(colors.shape[-2], (sh_degree + 1) ** 2), 3])
    if colors.ndim == len(batch) + 2 + len(row):
        return list(_flat("colors", colors, batch, cameras, count, *row).flatten(0, 1))
    return [scene for scene in _flat("colors", colors, batch, count, *row) for _ in range(cameras)]


def _describe(rows: Tensor, images: tuple[int, ...], packed: bool) -> tuple[dict[str, Any], Tensor]:
    """gsplat's meta for rows [images, N, 8], and the same rows rebuilt from it.

    Blending the rebuilt rows puts `means2d` and the rest on the gradient's path.
    """
    meta: dict[str, Any] = dict.fromkeys(["batch_ids", "camera_ids", "gaussian_ids"])
    if packed:
        image_ids, gaussian_ids = torch.nonzero(rows[..., 5] > 0, as_tuple=True)
        meta |= {"batch_ids": image_ids // images[-1], "camera_ids": image_ids % images[-1]}
        meta["gaussian_ids"] = gaussian_ids
        listed = rows[image_ids, gaussian_ids]
    else:
        listed = rows.view(*images, *rows.shape[1:])
    means2d, conics, opacities, depths = (
        listed[..., :2],
        listed[..., 2:5],
        listed[..., 5],
        listed[..., 6],
    )
    meta |= {"means2d": means2d, "conics": conics, "opacities": opacities, "depths": depths}
    meta["radii"] = _radii(listed.detach())
    rebuilt = torch.cat(
        [means2d, conics, torch.stack([opacities, depths], -1), listed[..., 7:]], -1
    )
    if packed:
        return meta, torch.zeros_like(rows).index_put((image_ids, gaussian_ids), rebuilt)
    return meta, rebuilt.view_as(rows)


def _radii(rows: Tensor) -> Tensor:
    """Half the width and height of each splat's box, rounded up; 0 where it is culled."""
    # The variances in x and y are in the ratio of the conic's yy and xx, and the row holds the
    # larger half-extent.
    ratios = rows[..., [4, 2]] / rows[..., [4, 2]].amax(-1, keepdim=True)
    radii = (rows[..., 7:] * ratios.sqrt()).ceil().clamp(1, 2**30)
    return torch.where(rows[..., 5:6] >= MIN_ALPHA, radii, 0).int()


def _absgrad_reporter(means2d: Tensor, rows: Tensor, packed: bool) -> Callable[[Tensor], None]:
    """A function that enters the absolute gradients of all images in `means2d.absgrad`."""
    visible, owner = rows[..., 5].flatten() > 0, weakref.ref(means2d)

    def report(gradients: Tensor) -> None:
        target: Any = owner()
        if target is not None:
            target.absgrad = gradients[visible] if packed else gradients.view_as(target)

    return report
