"""Real cameras in plain torch: how a lens bends rays, and how a rolling shutter moves.

cuda/math/optics.h states the same model for the rasterizer.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera

Values = TypeVar("Values", Tensor, np.ndarray)

# OpenCV's twelve, k1 k2 p1 p2 k3 k4 k5 k6 s1 s2 s3 s4, and then a fisheye's factor on r^8.
DISTORTION_TERMS = 13
_FISHEYE_TERMS = [0, 1, 4, 12]
# In focal lengths per radian. A lens that spreads rays less than this is about to fold back.
_LEAST_SPREAD = 0.1
# Splats just outside the picture reach into it.
_CORNER_MARGIN = 1.05
# Further from the axis than a pinhole can see, z no longer says what is in front.
_WIDEST_BY_Z = math.radians(80)
# Beyond this, a pinhole smears the splats that lie beside it over its picture.
_WIDEST_WARP = math.radians(60)
_ANGLES = 1024


class Field(NamedTuple):
    """The rays that a lens brings into the picture. Radii are in focal lengths.

    Attributes:
        radius: before distortion, up to which its polynomial is used.
        distorted_radius: where that lands, at the least.
        has_rim: whether the picture goes on beyond it, with pixels that no ray reaches.
    """

    radius: float
    distorted_radius: float
    has_rim: bool


def distortion_terms(camera: Camera) -> Tensor:
    """[DISTORTION_TERMS] float64, differentiably."""
    terms = torch.zeros(DISTORTION_TERMS, dtype=torch.float64)
    if (given := camera.distortion) is not None:
        terms[_places(camera.lens, len(given))] = given.double()
    return terms


def distorted(x: Tensor, y: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
    """OpenCV's polynomials, of x / z and y / z, or of a fisheye's angles from its axis."""
    _, _, p1, p2, _, _, _, _, s1, s2, s3, s4, _ = terms
    r2 = x * x + y * y
    radial = _radial_gain(r2, terms)
    return (
        x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x) + r2 * (s1 + s2 * r2),
        y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y) + r2 * (s3 + s4 * r2),
    )


def undistorted(camera: Camera, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `distorted`, in float64, for points within the camera's field."""
    terms, wanted = distortion_terms(camera).to(x.device), torch.stack([x, y]).double()
    radii, landings, _ = _radii(camera.lens, tuple(terms.tolist()))
    reach = wanted.detach().norm(dim=0).clamp_min(1e-12)
    guess = torch.from_numpy(np.interp(reach.cpu().numpy(), landings, radii)).to(reach)
    point, step = wanted.detach() * (guess / reach), 1e-6
    for _ in range(3):  # Newton's method. Its last step also carries the gradients.
        u, v = point.detach()
        landed = torch.stack(distorted(u, v, terms))
        with torch.no_grad():
            a, c = (torch.stack(distorted(u + step, v, terms)) - landed) / step
            b, d = (torch.stack(distorted(u, v + step, terms)) - landed) / step
        du, dv = (wanted - landed) / (a * d - b * c)
        point = torch.stack([u + d * du - b * dv, v + a * dv - c * du])
    return point[0], point[1]


def field_of(camera: Camera) -> Field:
    """Only a fisheye's or a distorted pinhole's has an end."""
    if camera.lens != "fisheye" and camera.distortion is None:
        return Field(1.0, 1.0, False)
    (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
    corner = math.hypot(max(cx, camera.width - cx) / fx, max(cy, camera.height - cy) / fy)
    given = () if camera.distortion is None else tuple(camera.distortion.tolist())
    return _field(camera.lens, given, corner)


@functools.lru_cache(maxsize=64)
def _field(lens: str, given: tuple[float, ...], corner: float) -> Field:
    """Each view of each frame asks several times, and the host is a GPU's first bottleneck."""
    terms = np.zeros(DISTORTION_TERMS)
    terms[_places(lens, len(given))] = given
    radii, _, landings = _radii(lens, tuple(terms.tolist()))
    needed = float(np.interp(_CORNER_MARGIN * corner, landings, radii))
    radius = min(_stepped(needed), float(radii[-1]))
    return Field(radius, float(np.interp(radius, radii, landings)), float(landings[-1]) < corner)


def sees_around(camera: Camera) -> bool:
    """Whether it sees so far aside that splats are sorted and culled by distance, and not by z."""
    if camera.lens == "fisheye":
        return field_of(camera).radius > _WIDEST_BY_Z
    return camera.lens == "equirectangular"


def pinhole_gain(camera: Camera) -> float | None:
    """For a lens that is drawn as a warp of a pinhole's splats: by how much it draws its corners
    in, or 1. None for others."""
    field = field_of(camera)
    if camera.lens == "fisheye" and field.radius <= _WIDEST_WARP:
        return min(1.0, 1 / _stepped(math.tan(field.radius) / field.distorted_radius))
    if camera.lens == "pinhole" and camera.distortion is not None:
        return min(1.0, 1 / _stepped(field.radius / field.distorted_radius))
    return None


def readout(camera: Camera) -> tuple[float, float, float]:
    """A pixel's time is this times (x, y, 1): -1/2 in the first row read, and 1/2 in the last."""
    is_by_rows = "top" in camera.shutter
    size = camera.height if is_by_rows else camera.width
    slope = (1 if camera.shutter.startswith(("top", "left")) else -1) / max(1, size - 1)
    return slope * (not is_by_rows), slope * is_by_rows, -slope * size / 2


def readout_motion(camera: Camera) -> tuple[Tensor, Tensor]:
    """A rolling shutter's `turn` and `shift` [3], differentiably, in the axes of its first pose.

    After the share t of the readout, a point p has become `turned(t * turn, p - t * shift)`.
    """
    assert camera.end_pose is not None
    start, end = (pose.cpu().double() for pose in (camera.world_to_camera, camera.end_pose))
    change = end @ torch.linalg.inv(start)
    rotation = change[:3, :3]
    axis = (rotation - rotation.T)[[2, 0, 1], [1, 2, 0]] / 2
    sine = axis.square().sum().clamp_min(1e-30).sqrt()
    turn = axis * (torch.atan2(sine, (rotation.trace() - 1) / 2) / sine)
    return turn, -change[:3, 3] @ rotation


def halfway(camera: Camera) -> tuple[Tensor, Tensor]:
    """The pose in the middle of the readout, and [6] its turn and shift in that pose's axes."""
    if camera.end_pose is None:
        return camera.world_to_camera, torch.zeros(6, dtype=torch.float64)
    turn, shift = readout_motion(camera)
    start = camera.world_to_camera.cpu().double()
    columns = start[:3].T - start[3, :, None] * shift / 2
    *moved, shift = turned(turn / 2, torch.cat([columns, shift[None]]))
    return torch.cat([torch.stack(moved, 1), start[3:]]), torch.cat([turn, shift])


def turned(turns: Tensor, vectors: Tensor) -> Tensor:
    """By rotation vectors. Both are [..., 3]."""
    turns, vectors = torch.broadcast_tensors(turns, vectors)
    half_turns = turns.square().sum(-1, keepdim=True).clamp_min(1e-30).sqrt() / math.pi
    sideways = torch.linalg.cross(turns, vectors)
    inwards = torch.linalg.cross(turns, sideways)
    return vectors + sideways * half_turns.sinc() + inwards * (half_turns / 2).sinc().square() / 2


def _places(lens: str, count: int) -> list[int] | slice:
    """Where a lens's own coefficients lie among all the terms."""
    return _FISHEYE_TERMS[:count] if lens == "fisheye" else slice(count)


def _stepped(value: float) -> float:
    """Rounded up by at most 2%. What goes by steps has no gradient to leave out."""
    return 2 ** (math.ceil(32 * math.log2(max(value, 1e-6)) - 1e-6) / 32)


def _radial_gain(r2: Values, terms: Values) -> Values:
    k1, k2, _, _, k3, k4, k5, k6, *_, eighth = terms
    return (1 + r2 * (k1 + r2 * (k2 + r2 * (k3 + r2 * eighth)))) / (
        1 + r2 * (k4 + r2 * (k5 + r2 * k6))
    )


@functools.lru_cache(maxsize=64)
def _radii(lens: str, terms: tuple[float, ...]) -> tuple[np.ndarray, ...]:
    """From the axis to where the lens folds back: radii, and their mean and least landings."""
    angles = np.linspace(0, math.pi if lens == "fisheye" else math.radians(89), _ANGLES)
    radii = angles if lens == "fisheye" else np.tan(angles)
    _, _, p1, p2, _, _, _, _, s1, s2, s3, s4, _ = terms
    with np.errstate(all="ignore"):
        landings = radii * _radial_gain(radii**2, np.array(terms))
        # On one side or another, the other terms pull inwards by this much.
        pull = radii**2 * (
            3 * math.hypot(p1, p2) + math.hypot(s1, s3) + math.hypot(s2, s4) * radii**2
        )
        spreads = np.diff(landings - pull) > _LEAST_SPREAD * angles[1]
    end = _ANGLES if spreads.all() else max(2, int(spreads.argmin()) + 1)
    return radii[:end], landings[:end], np.abs(landings - pull)[:end]
