"""The distance of a step on each Gaussian's own block from dense algebra on the float64 twin."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from splatkit.core.gaussians import STANDARD_COLUMNS, Gaussians
from splatkit.core.table import CURVATURE
from splatkit.kernels.arguments import constant
from splatkit.kernels.status import Status
from splatkit.methods.context import Clock, Sample
from splatkit.methods.settings import SplatSettings
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.placement import Placement
from splatkit.raster import reference
from splatkit.raster.buffers import Buffers
from splatkit.raster.checks import relative_error, sample_camera, sample_model, sample_photo
from splatkit.raster.jacobian_checks import dense_jacobian
from splatkit.raster.stages import EPSILON
from splatkit.training.checks import sample_setup
from splatkit.training.lm.block_step import BLOCK_REACH, MEAN_BASES, BlockStep
from splatkit.training.lm.system import Canvas, DrawnView, Problem

_GEOMETRY, _COLOR = constant("GEOMETRY_FLOATS"), constant("BLOCK_COLOR")
_SH_0, _CENTERING, _TRUST_RADIUS = 0.28209479177387814, 0.9, 10
# It measures no view, and its moments need no correction.
_CLOCK = Clock(5001, 0.0)


def block_step_errors(device: torch.device, rows: int = 131, degree: int = 3) -> dict[str, float]:
    """Of one view's blocks, and of a step that begins with those and with random moments."""
    model, camera, photo = sample_model(rows, degree), sample_camera(35, 19), sample_photo(35, 19)
    model.sh_rest.zero_()  # The blocks leave out that a mean turns the view direction.
    settings = SplatSettings(
        sh_degree=degree, sh_interval=0, solid=False, squared_weight=0, penalize_unseen=True
    )
    method = SplatMethod(sample_setup(model, settings, device))
    table, sample, black = (
        method.initial_table(),
        Sample(0, camera, photo.to(device)),
        torch.zeros(3),
    )
    step = BlockStep(method, Placement(table))
    start = Gaussians.from_columns({n: table[n].cpu().double() for n in STANDARD_COLUMNS})
    twin = start.map_columns(torch.clone).requires_grad_()
    image = reference.render(twin, camera, black)[0]
    loss = reference.photometric_loss(image, photo, settings.ssim_weight, black)
    (loss + settings.opacity_penalty * twin.opacities.mean()).backward()
    gradient = _side_by_side([column.grad for column in twin.columns().values()])

    problem, columns = Problem(method, table, sample, _CLOCK, 1.0), [*table.columns.values()]
    view = DrawnView(problem, columns, step.placement.divide, Canvas(device))
    weights = view.weights(Status(device), Buffers(device))
    assert weights is not None
    parts = [each.unflatten(1, (rows, -1)) for each in dense_jacobian(start, camera, black)[:5]]
    jacobian = torch.cat(parts, 2)
    dense = torch.einsum("p,pni,pnj->nij", weights.cpu().double().flatten(), jacobian, jacobian)
    dense[:, :_GEOMETRY, _GEOMETRY:] = dense[:, _GEOMETRY:, :_GEOMETRY] = 0
    step.measure(sample, _CLOCK, 1.0)
    step.measure(sample, _CLOCK, 0.3)
    blocks, below = table.state[CURVATURE].cpu().double(), torch.tril_indices(_GEOMETRY, _GEOMETRY)
    errors = {
        "geometry's block": relative_error(blocks[:, :_COLOR], dense[:, below[0], below[1]]),
        "colour's block": relative_error(
            blocks[:, _COLOR:BLOCK_REACH], dense.diagonal(0, 1, 2)[:, _GEOMETRY:]
        ),
    }

    generator = torch.Generator().manual_seed(0)
    *seconds, _, mean_bases = step.adam.state_of(table)
    for state, size in (*((each, 1e-7) for each in seconds), (mean_bases, 0.2)):
        state.copy_(size * (0.5 + torch.rand(state.shape, generator=generator)))
    beta, usual = settings.rates.beta2, mean_bases.cpu().double()
    fresh = (1 - beta) * gradient[:, : _GEOMETRY + 3] ** 2
    second = beta * _side_by_side(seconds) + fresh
    step([sample], _CLOCK)
    while not step.settle().steps:
        step([sample], _CLOCK)

    given = step.adam.begin(method.rates(_CLOCK), _CLOCK, 1).given
    rates = _side_by_side([torch.full_like(table[n], given[n]) for n in STANDARD_COLUMNS[:5]])
    rates[:, :3] *= blocks[:, BLOCK_REACH, None].exp()
    damping = (second.sqrt() + EPSILON) / rates
    matrix = step.adam.curvature_weight * dense + damping.diag_embed()
    change = torch.linalg.solve(matrix, -gradient[:, : _GEOMETRY + 3])
    change = change.clamp(-_TRUST_RADIUS * rates, _TRUST_RADIUS * rates)
    expected = dict(zip(STANDARD_COLUMNS, change.split([3, 3, 4, 1, 3], 1), strict=False))
    if degree:
        color, rest = (gradient[:, _GEOMETRY:].unflatten(1, (-1, 3))).tensor_split([1], 1)
        color = color / _SH_0
        basis = (rest * color).sum(2) / color.square().sum(2).clamp_min(1e-60)
        share = (fresh[:, _GEOMETRY:].sum(1) / second[:, _GEOMETRY:].sum(1))[:, None]
        means = usual.lerp(basis, share)
        centred = basis - _CENTERING * means
        length = given["sh_rest"] / (rates * matrix.diagonal(0, 1, 2))[:, _GEOMETRY:].mean(1)
        expected["sh_rest"] = -length[:, None, None] * centred[..., None] * color
        expected["sh0"] -= _CENTERING / _SH_0 * (means[..., None] * expected["sh_rest"]).sum(1)
        found = table.state[MEAN_BASES]
        errors["mean bases"] = relative_error(found, means)
    errors["second moments"] = relative_error(_side_by_side(seconds), second)
    for name, wanted in expected.items():
        moved = table[name].cpu().double() - getattr(start, name)
        errors[f"{name} change"] = relative_error(moved.flatten(), wanted.flatten())
    return errors


def _side_by_side(columns: Sequence[Tensor | None]) -> Tensor:
    """[N, all their values], on the host in float64. Those without a gradient are left out."""
    rows = [each.reshape(len(each), -1) for each in columns if each is not None and each.numel()]
    return torch.cat(rows, 1).cpu().double()
