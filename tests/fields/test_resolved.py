"""Learned probes that are resolved for inference give what they gave before, to the bit."""

import pytest
import torch

from splatkit.fields import checks, resolved
from splatkit.fields.field import FieldSpec
from splatkit.fields.specs import GridSpec, NetworkSpec


def probed_field(dimensions=3, features=2):
    grid = GridSpec(dimensions, 4, features, 4, 1.4, log2_rows=4, probes=4, log2_slots=6)
    return checks.sample_field(FieldSpec(grid, NetworkSpec(grid.columns, 3, 16, 1)))


def points(count, dimensions=3):
    """Each near the last, as pixels or samples are. Some lie on the cube's faces."""
    steps = torch.randn(count, dimensions, generator=torch.Generator().manual_seed(0))
    return (0.5 + 0.6 * (0.3 * steps.cumsum(0)).sin()).clamp(0, 1)


def is_resolved(field):
    return field.grid.struct(1).values["resolved_table"] is not None


@pytest.mark.parametrize(("dimensions", "features"), [(2, 1), (3, 2), (3, 4), (4, 8)])
def test_resolving_changes_no_value_inside_the_cube_or_outside(dimensions, features):
    field, inside = probed_field(dimensions, features), points(300, dimensions)
    before = field(inside), field(3 * inside - 1)
    assert dimensions == 2 or not is_resolved(field)
    field.grid.struct(10**6)
    assert is_resolved(field)
    assert torch.equal(field(inside), before[0]) and torch.equal(field(3 * inside - 1), before[1])
    field.grid.struct(1).values["resolved_table"].zero_()
    assert field(inside[:256]).abs().max() == 0


def test_levels_that_do_not_fit_keep_their_probes(monkeypatch):
    monkeypatch.setattr(resolved, "resolved_layout", resolved.resolved_layout.__wrapped__)
    monkeypatch.setattr(resolved, "_MOST_BYTES", 4 * 2 * (5**3 + 7**3))
    field = probed_field()
    assert [level.slots for level in resolved.resolved_layout(field.grid.spec)] == [0, 0, 64, 64]
    assert torch.equal(field(points(5000)), field.unfused(points(5000))) and is_resolved(field)


def test_a_change_to_the_table_or_the_probes_is_seen():
    field, many = probed_field(), points(9000)
    for tensor in (field.grid.table, field.grid.offsets):
        before = field(many)
        tensor.copy_(tensor.flip(0))
        assert torch.equal(field(many), field.unfused(many)) and not torch.equal(
            field(many), before
        )
    field.grid.table.requires_grad_()
    assert not is_resolved(field)


def test_a_marched_picture_stays_the_same():
    field, rays = checks.sample_radiance(False), checks.sample_rays()[:1].repeat(900, 1)
    rays[:, :2] = torch.cartesian_prod(*2 * [torch.linspace(-0.9, 0.9, 30)])
    before = field.trace(rays, 0.5)
    assert not is_resolved(field.geometry)
    field.geometry.grid.struct(10**6)
    assert is_resolved(field.geometry) and torch.equal(field.trace(rays, 0.5), before)
    field.geometry.grid.struct(1).values["resolved_table"].zero_()
    assert not torch.equal(field.trace(rays, 0.5), before)


def test_a_field_made_in_inference_mode_runs():
    with torch.inference_mode():
        found = probed_field()(points(9000))
    assert torch.equal(found, probed_field()(points(9000)))
