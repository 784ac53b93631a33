"""Moving, rotating, scaling and merging models. All of it is about the world's origin.

Each function returns a new model. A clip's motion, an elastic model's levels, any further set of
Gaussians among the shared tensors, and marks and viewpoints move along; other `extras` and `shared`
stay as they are. A model that has moved is on no map any more.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from splatkit.core import clip, elastic
from splatkit.core.columns import SMALLEST_LOG_SCALE, STANDARD_COLUMNS, Model
from splatkit.core.errors import InputError, log
from splatkit.core.geometry import matrix_to_quaternion, quaternion_to_matrix
from splatkit.core.harmonics import sh_basis
from splatkit.core.survey import Similarity

_FAR = 2**13  # From here on, float32's steps are a thousandth of a unit or more.
# The shared tensor [K, 3] of a reflective model's distant lights.
LIGHT_DIRECTIONS = "lights.directions"
_ROUNDING = 2e-3  # A map that stretches less is a similarity, written with few digits.


def move(model: Model, translation: Tensor | ArrayLike) -> Model:
    """Shift by [3] world units. A shift too large for float32 goes into `offset`."""
    shift = _numbers("translation", translation, (3,))
    return transform(model, torch.cat([torch.eye(3), shift[:, None]], 1))


def rotate(model: Model, rotation: Tensor | ArrayLike) -> Model:
    """Turn by a 3x3 rotation matrix, or by a quaternion (w, x, y, z)."""
    matrix = _numbers("rotation", rotation, (3, 3), (4,))
    if matrix.ndim == 1 and matrix.any():
        matrix = quaternion_to_matrix(matrix)
    if matrix.ndim == 1 or (matrix @ matrix.T - torch.eye(3)).abs().max() > 1e-3:
        raise InputError("rotation", "is no rotation", "Pass an orthonormal matrix or a quaternion")
    return transform(model, matrix)


def scale(model: Model, factor: Tensor | ArrayLike) -> Model:
    """Scale by one factor, or by one per axis. Negative factors mirror."""
    factors = _numbers("scale", factor, (), (3,))
    if not factors.all():
        raise InputError("scale", "is zero", "Pass a factor other than 0")
    return transform(model, torch.diag(factors.expand(3)))


def transform(model: Model, matrix: Tensor | ArrayLike) -> Model:
    """Apply an invertible affine map (3x3, 3x4 or 4x4) to positions, shapes and harmonics.

    A similarity has gradients, to the model and to the matrix. Under a map that stretches, shapes
    are exact and the harmonics turn by its rotation.
    """
    matrix = checked_affine("The transform", matrix)
    linear, shift = matrix[:, :3], matrix[:, 3]
    means = model.means.double() @ linear.T.to(model.device)
    origin = linear @ _offset(model) + shift
    moved = _placed(_reshaped(model, linear), means, origin)
    moved.survey = model.survey.moved(linear.detach().numpy(), shift.detach().numpy())
    if elastic.is_elastic(model) and elastic.STEPS in model.shared:  # Not yet, while it trains.
        moved = elastic.with_levels_mapped(moved, linear.detach())
    if clip.is_clip(model):
        moved = _with_motion_mapped(moved, linear, origin - _offset(moved))
    return _with_further_sets(moved, model, lambda further: transform(further, matrix))


def checked_affine(name: str, matrix: Tensor | ArrayLike) -> Tensor:
    """A user's 3x3, 3x4 or 4x4 matrix as float64 [3, 4] on the host, differentiably."""
    matrix = _numbers(name, matrix, (4, 4), (3, 4), (3, 3))
    values = matrix.detach().numpy()
    stretch = np.linalg.svd(values[:3, :3], compute_uv=False)
    is_projective = len(values) == 4 and abs(values[3] - (0, 0, 0, 1)).max() > 1e-5
    if stretch[2] <= 1e-12 * stretch[0] or is_projective:
        remedy = "Pass an invertible matrix whose last row is 0 0 0 1; check if it is transposed"
        raise InputError(name, "is singular or projective", remedy)
    return torch.nn.functional.pad(matrix[:3], (0, 4 - matrix.shape[1]))


def calibrated(model: Model) -> Model:
    """The model at the scale and the level that were set for it, which its cameras do not have."""
    known = model.survey.calibration
    if known is None or np.array_equal(known.matrix, np.eye(4)):
        return model
    moved = transform(model, known.matrix)
    done = dataclasses.replace(known, **dataclasses.asdict(Similarity()))
    survey = dataclasses.replace(moved.survey, calibration=done)
    return dataclasses.replace(moved, survey=survey, crs=model.crs * known.on_map)


def places(model: Model) -> np.ndarray:
    """The float64 centres [N, 3], in the coordinates that a user measures in."""
    return model.survey.calibrated(model.means.detach().cpu().double().numpy() + model.offset)


def in_box(model: Model, corners: ArrayLike) -> Tensor:
    """A mask of the rows whose `places` lie between two corners."""
    (low, high), centres = np.sort(np.reshape(corners, (2, 3)), axis=0), places(model)
    return torch.from_numpy(((centres >= low) & (centres <= high)).all(1)).to(model.device)


def turned(model: Model, rotation: np.ndarray | None) -> Model:
    """Plain splats as a file stores them, with a record of that: calibrated, and then turned
    about their offset. The parts of one model get one offset."""
    if known := model.survey.calibration:
        model = dataclasses.replace(
            _under(model, known.matrix, _FAR),
            baked=Similarity(known.scale, known.rotation, known.shift),
            crs=model.crs * known.on_map,
            map_comments=(),
        )
    if rotation is None:
        return model
    matrix = torch.from_numpy(rotation)
    turn = tuple(matrix_to_quaternion(matrix).tolist())
    return dataclasses.replace(_about_the_offset(model, matrix), turn=turn)


def turned_points(points: Tensor, model: Model, rotation: np.ndarray | None) -> Tensor:
    """Where `turned` would put rows of `model` that have these centres [N, 3]."""
    rows = model[:1].to(points.device)[torch.zeros(len(points), dtype=torch.long)]
    return turned(dataclasses.replace(rows, means=points), rotation).means


def turned_back(model: Model) -> Model:
    if model.turn is not None:
        matrix = quaternion_to_matrix(torch.tensor(model.turn, dtype=torch.float64))
        model = _about_the_offset(model, matrix.round(decimals=14).T)
    if model.baked is not None:
        model = _under(model, np.linalg.inv(model.baked.matrix), 0 if any(model.offset) else _FAR)
    return dataclasses.replace(model, turn=None, baked=None)


def _under(model: Model, similarity: np.ndarray, far: float) -> Model:
    """Rows and offset alone. Other programs ignore an offset, so only a `far` one is kept."""
    matrix = torch.from_numpy(similarity)
    linear, origin = matrix[:3, :3], matrix[:3, :3] @ _offset(model) + matrix[:3, 3]
    offset = origin.round(decimals=6) * (origin.abs().max() > far) + 0.0
    means = model.means.double() @ linear.T.to(model.device) + (origin - offset).to(model.device)
    moved = _reshaped(model, linear)
    return dataclasses.replace(moved, means=means.to(model.means), offset=tuple(offset.tolist()))


def _about_the_offset(model: Model, rotation: Tensor) -> Model:
    means = model.means.double() @ rotation.T.to(model.device)
    return dataclasses.replace(_reshaped(model, rotation), means=means.to(model.means.dtype))


def _reshaped(model: Model, linear: Tensor) -> Model:
    """Shapes, harmonics, lights and `up` under a linear map. The positions stay."""
    turn, log_size = _polar(linear)
    if log_size is None:
        log_scales, quaternions = _stretched_shapes(model, linear)
    else:
        log_scales = model.log_scales + log_size.to(model.log_scales)
        quaternions = _turned_quaternions(turn, model.quaternions)
    # One product over whole rows is several times as fast as one for each row.
    by_channel = torch.kron(_harmonics_rotation(turn, model.sh_degree).contiguous(), torch.eye(3))
    sh_rest = (model.sh_rest.flatten(1) @ by_channel.T.to(model.sh_rest)).view(model.sh_rest.shape)
    up = None
    if model.up:  # It is the ground's normal.
        normal = torch.linalg.solve(linear.detach().T, linear.new_tensor(model.up))
        up = tuple(((normal / normal.norm()).round(decimals=12) + 0.0).tolist())
    shared = dict(model.shared)
    if (lights := shared.get(LIGHT_DIRECTIONS)) is not None:
        shared[LIGHT_DIRECTIONS] = lights @ turn.T.to(lights)
    return dataclasses.replace(
        model, log_scales=log_scales, quaternions=quaternions, sh_rest=sh_rest, up=up, shared=shared
    )


def _polar(linear: Tensor) -> tuple[Tensor, Tensor | None]:
    """A map's rotation, and the logarithm of its scale unless it stretches."""
    left, stretch, right = torch.linalg.svd(linear.detach())
    turn = (left @ right).round(decimals=14)  # Keeps quarter turns exact.
    if stretch[2] < (1 - _ROUNDING) * stretch[0]:
        return turn, None
    # The SVD has no gradient where its values are equal. This is zero, and carries the right one.
    change = turn.T @ (linear - linear.detach()) / stretch[1]
    return turn + turn @ (change - change.T) / 2, stretch[1].log() + change.trace() / 3


def _turned_quaternions(turn: Tensor, quaternions: Tensor) -> Tensor:
    # A Gaussian is its own image through its centre, so mirrored, it is merely turned.
    own_turn = matrix_to_quaternion(turn * turn.detach().det().sign())
    return quaternions @ quaternion_product(own_turn, torch.eye(4).double()).to(quaternions)


def _with_motion_mapped(model: Model, linear: Tensor, shift: Tensor) -> Model:
    """A clip whose centres have become `linear @ centre + shift`, with the rest following."""
    clip.check(model)
    (turn, _), extras, shared = _polar(linear), dict(model.extras), dict(model.shared)
    extras[clip.MOTION] = extras[clip.MOTION] @ linear.T.to(extras[clip.MOTION])
    extras[clip.SPIN] = _turned_quaternions(turn, extras[clip.SPIN])
    if clip.FEATURES in extras:  # The decoder reads each ray's origin and direction.
        weights = shared[clip.HIDDEN]
        by_feature, by_origin, by_direction, bias = weights.cpu().double().split([6, 3, 3, 1])
        by_origin = torch.linalg.solve(linear.T, by_origin)
        parts = [by_feature, by_origin, turn @ by_direction, bias - shift @ by_origin]
        shared[clip.HIDDEN] = torch.cat(parts).to(weights.device, torch.float32)
    return dataclasses.replace(model, extras=extras, shared=shared)


def flip_axes(model: Model, signs: Sequence[int]) -> Model:
    """Negate the axes whose sign is -1: how conventions differ. Exact, and its own inverse."""
    flips = torch.tensor(signs, dtype=torch.float64)
    sh_signs = _harmonics_rotation(torch.diag(flips), model.sh_degree).diagonal()
    quaternion_signs = torch.cat([flips.new_ones(1), flips * flips.prod()])
    return dataclasses.replace(
        model,
        means=model.means * flips.to(model.means),
        quaternions=model.quaternions * quaternion_signs.to(model.quaternions),
        sh_rest=model.sh_rest * sh_signs.to(model.sh_rest)[:, None],
        offset=tuple((_offset(model) * flips + 0.0).tolist()),
        up=tuple((flips.new_tensor(model.up) * flips + 0.0).tolist()) if model.up else None,
        crs="",
        map_comments=(),
    )


def merge(models: Sequence[Model]) -> Model:
    """All rows of `models`, each where it stands in the world, at the highest SH degree.

    The first model gives the device, the offset and every setting. Models of different methods
    become plain splats. The result has seen every photo that any of them has.
    """
    if not models:
        raise InputError("merge", "was given no models", "Pass at least one")
    first, degree = models[0], max(model.sh_degree for model in models)
    if len(models) == 1:
        return dataclasses.replace(first)
    if len({model.antialiased for model in models}) > 1:
        log.warning("The merged models differ in antialiasing; all take the first one's mode")
    if len(systems := sorted({model.crs for model in models if model.crs})) > 1:
        cause = f"was given models on different maps ({', '.join(systems)})"
        raise InputError("merge", cause, "Bring them into one coordinate system first")
    layouts = [{(name, c.shape[1:]) for name, c in model.extras.items()} for model in models]
    common = layouts[0].intersection(*layouts)
    if lost := sorted({name for layout in layouts for name, _ in layout - common}):
        log.warning("Not all merged models have the columns %s; dropped", ", ".join(lost))
    if any(model.shared for model in models[1:]):
        log.warning("Of the merged models' shared tensors, only the first one's are kept")
    parts = []
    for model in models:
        part = model.to(first.device)
        part = part if part.sh_degree == degree else part.with_sh_degree(degree)
        shift = (_offset(model) - _offset(first)).to(first.device)
        parts.append(part.columns() | {"means": (part.means + shift).to(first.means.dtype)})
    names = [*STANDARD_COLUMNS, *(name for name in first.extras if name not in lost)]
    columns = {name: torch.cat([part[name] for part in parts]) for name in names}
    settings = {name: value for name, value in vars(first).items() if name not in STANDARD_COLUMNS}
    for model in models[1:]:
        settings["seen"] |= model.seen
        settings["survey"] |= model.survey
    if lost or any(model.method != first.method for model in models):
        settings["method"] = "splats"
    return first.from_columns(columns, **settings)


def further_sets(model: Model) -> dict[str, Model]:
    """Sets of Gaussians whose columns are shared tensors named PREFIXmeans and so on, by prefix."""
    prefixes = [name.removesuffix("means") for name in model.shared if name.endswith("means")]
    return {
        prefix: type(model)(
            *(model.shared[prefix + n] for n in STANDARD_COLUMNS), offset=model.offset
        )
        for prefix in prefixes
        if all(prefix + name in model.shared for name in STANDARD_COLUMNS)
    }


def origin_near(points: Tensor) -> Tensor:
    """A round float64 origin [3] from which float32 can describe `points`; zero if it can as is."""
    finite = points[points.isfinite().all(1)].detach().double()
    if len(finite) == 0:
        return finite.new_zeros(3)
    centre = finite.median(0).values
    spread = (finite - centre).norm(dim=1).median()
    is_far = centre.abs().max() > (256 * spread).clamp(2**7, _FAR)
    return centre.round() if is_far else torch.zeros_like(centre)


def quaternion_product(first: Tensor, second: Tensor) -> Tensor:
    """The rotation `second`, then `first`; both [..., 4] as (w, x, y, z)."""
    a, b, c, d = first.unbind(-1)
    w, x, y, z = second.unbind(-1)
    parts = [
        a * w - b * x - c * y - d * z,
        a * x + b * w + c * z - d * y,
        a * y - b * z + c * w + d * x,
        a * z + b * y - c * x + d * w,
    ]
    return torch.stack(parts, -1)


def even_directions(count: int) -> Tensor:
    """Float64 unit vectors [count, 3], spread evenly over the sphere."""
    index = torch.arange(count, dtype=torch.float64) + 0.5
    z, angle = 1 - 2 * index / count, index * math.pi * (3 - math.sqrt(5))
    radius = (1 - z * z).sqrt()
    return torch.stack([radius * angle.cos(), radius * angle.sin(), z], 1)


def _harmonics_rotation(turn: Tensor, degree: int) -> Tensor:
    """The matrix [K, K] that turns higher harmonics. Each degree is closed, so the fit is exact."""
    directions = even_directions(48)
    fit = torch.linalg.pinv(sh_basis(directions, degree)) @ sh_basis(directions @ turn, degree)
    return (fit.detach().round(decimals=12) + (fit - fit.detach()))[1:, 1:]


def _stretched_shapes(model: Model, linear: Tensor) -> tuple[Tensor, Tensor]:
    inputs = linear, model.log_scales, model.quaternions
    learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if learns or clip.is_clip(model) or elastic.is_elastic(model):
        cause = "stretches, which only an ordinary model without gradients can follow"
        raise InputError("The transform", cause, "Pass a rotation, one scale and a translation")
    scales = model.log_scales.detach().cpu().double().exp()
    axes = quaternion_to_matrix(model.quaternions.detach().cpu().double()) * scales[:, None]
    is_finite = axes.isfinite().flatten(1).all(1, keepdim=True)
    rotations, scales, _ = torch.linalg.svd(linear @ axes.where(is_finite[..., None], 0.0))
    rotations = rotations * rotations.det().sign()[:, None, None]
    log_scales = scales.log().clamp_min(SMALLEST_LOG_SCALE).where(is_finite, torch.nan)
    return log_scales.to(model.log_scales), matrix_to_quaternion(rotations).to(model.quaternions)


def _placed(model: Model, means: Tensor, offset: Tensor) -> Model:
    # Other programs ignore offsets, so one is kept only where float32 needs it.
    world = means + offset.to(means.device)
    origin = origin_near(world)
    means = (world - origin).to(model.means.dtype)
    moved = dataclasses.replace(model, means=means, offset=tuple(origin.tolist()))
    return dataclasses.replace(moved, crs="", map_comments=())


def _with_further_sets(moved: Model, model: Model, change: Callable[[Model], Model]) -> Model:
    shared = dict(moved.shared)
    for prefix, further in further_sets(model).items():
        further = change(further)
        shift = (_offset(further) - _offset(moved)).to(further.device)
        columns = further.columns() | {"means": (further.means + shift).to(further.means)}
        shared |= {prefix + name: column for name, column in columns.items()}
    return dataclasses.replace(moved, shared=shared)


def _offset(model: Model) -> Tensor:
    return torch.tensor(model.offset, dtype=torch.float64)


def _numbers(name: str, value: Tensor | ArrayLike, *shapes: tuple[int, ...]) -> Tensor:
    remedy = f"Pass finite numbers of shape {' or '.join(map(str, shapes))}"
    try:
        array = np.array(value.tolist() if isinstance(value, Tensor) else value, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        remedy += "; for gradients, join them with torch.stack"
        raise InputError(name, "is not an array of numbers", remedy) from error
    if array.shape not in shapes or not np.isfinite(array).all():
        raise InputError(name, f"is {array.tolist()}", remedy)
    return value.cpu().double() if isinstance(value, Tensor) else torch.from_numpy(array)
