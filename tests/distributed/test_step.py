"""One step over ranks against the same step in one process."""

import dataclasses
import runpy
from pathlib import Path

import pytest
import torch

import splatkit
from splatkit.kernels.backend import backend_for
from splatkit.methods.context import Sample, Setup
from splatkit.methods.settings import SplatSettings
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.sharded.partition import Partition
from splatkit.placements.sharded.whole_frames import WholeFrames
from splatkit.raster.blend import substitute_blending
from splatkit.raster.checks import sample_camera, sample_model
from splatkit.raster.project import project
from splatkit.raster.render import render_view
from splatkit.scenes import load_scene
from splatkit.training.checks import UnfusedMethod
from splatkit.training.config import with_changes
from splatkit.training.sharded.checks import step_errors
from tests.distributed.threads import CPU, on_ranks
from tests.shared_data import shared_path

EXAMPLE = Path(__file__).parents[2] / "examples" / "02_new_method.py"
PENALTIES = {"opacity_penalty": 0.01, "scale_penalty": 0.01}


@pytest.fixture(scope="module")
def trained(tiny_run, tiny_scene):
    return splatkit.load(tiny_run), load_scene(tiny_scene)


def samples(scene, sizes, device, flawed=False):
    """With `flawed`, photos have a mask, transparency and depths."""
    generator, batch = torch.Generator().manual_seed(0), []
    for index, size in enumerate(sizes):
        view = scene.views[3 * index % len(scene.views)]
        photo = view.source.read(size)
        if flawed:
            alpha, mask = torch.randint(256, (2, *size[::-1]), generator=generator).byte()
            depth = 9 * torch.rand(size[::-1], generator=generator) - 2
            photo = dataclasses.replace(photo, alpha=alpha, mask=mask, depth=depth.relu())
        batch.append(Sample(index, view.camera.resized(*size), photo.to(device)))
    return batch


def assert_alike(size, trained, batch, device=CPU, kind=SplatMethod, owners=None, **settings):
    model, scene = trained
    chosen = with_changes(SplatSettings(sh_interval=0), settings)
    # A method remembers its latest table, so threads must not share one.
    methods = [kind(Setup(scene, chosen, device, initial=model)) for _ in range(size)]
    table, *_ = [method.initial_table() for method in methods]
    generator = torch.Generator().manual_seed(1)
    for tensor in table.shared.values():
        tensor += 0.01 * torch.randn(tensor.shape, generator=generator).to(device)
    dealt = torch.arange(len(table), device=device) % size if owners is None else owners(table)
    errors = on_ranks(
        size, lambda ranks: step_errors(ranks, methods[ranks.rank], table, dealt, batch), device
    )
    assert {"images", "loss", "means", "sh_rest", *table.columns, *table.shared} <= set(errors[0])
    for each in errors:
        # One needle can magnify the rounding of its rotation's gradient: distributed/rounding.py.
        most = dict.fromkeys(each, 1e-5) | ({"quaternions": 1e-4} if len(model) > 1e5 else {})
        assert not {name: error for name, error in each.items() if not error < most[name]}


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_step_equals_one_ranks(trained, device, size):
    batch = samples(trained[1], [(48, 72)], device)
    assert_alike(size, trained, batch, device, **PENALTIES)


def test_a_batch_of_mixed_sizes_with_everything_on(trained, device):
    batch = samples(trained[1], [(40, 70), (33, 21), (21, 47), (48, 36), (17, 9)], device, True)
    assert_alike(3, trained, batch, device, exposure=True, refine_poses=True, antialiased=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"exposure": True, "refine_poses": True},
        {"depth_weight": 0.0, "growth": {"absolute_gradients": False}},
        {"depth_weight": 0.0, "penalize_unseen": False, **PENALTIES},
    ],
)
def test_masks_transparency_depth_exposure_and_poses(trained, settings):
    assert_alike(4, trained, samples(trained[1], [(60, 130)], CPU, True), **settings)


def test_ranks_that_draw_nothing_or_own_nothing_visible(trained, device):
    batch = samples(trained[1], [(40, 12)], device)

    def owners(table):
        """Rank 1 has no rows, and rank 3 only some that are out of view."""
        seen = project(splatkit.Gaussians.from_columns(table.columns), batch[0].camera).visible
        assert not seen.all()
        return torch.where(seen, torch.arange(len(table), device=device) % 2 * 2, 3)

    def drawers(ranks):
        splats = project(trained[0].to(device), batch[0].camera).rows
        return {share.rank for share in Partition(ranks, splats[None], [(40, 12)], 10).shares}

    assert len(on_ranks(4, drawers, device)[0]) < 4
    assert_alike(4, trained, batch, device, owners=owners)


def test_a_view_that_shows_nothing(trained):
    (sample,) = samples(trained[1], [(30, 60)], CPU)
    blind = dataclasses.replace(sample, camera=sample.camera.replace(far=0.011))
    assert_alike(2, trained, [blind, sample], **PENALTIES)


@pytest.mark.parametrize("absolute", [False, True])
def test_methods_with_a_loss_of_their_own(trained, absolute):
    labelled = runpy.run_path(str(EXAMPLE))["Labelled"]
    batch = samples(trained[1], [(48, 72), (30, 9)], CPU, True)
    settings = {"exposure": True, "refine_poses": True, "growth": {"absolute_gradients": absolute}}

    def uneven(table):
        return (torch.arange(len(table)) % 5 > 0) * 2

    for kind in (UnfusedMethod, labelled):
        assert_alike(3, trained, batch, kind=kind, owners=uneven, **settings | PENALTIES)


def test_median_depth_and_features_over_ranks():
    model, camera = sample_model(200), sample_camera(40, 70)

    def drawn(part):
        frame = render_view(part, camera, depth="median", features=part.means)
        return torch.dstack([frame.depth, frame.features])

    def shared(ranks):
        with substitute_blending(WholeFrames(ranks)):
            return drawn(model[100 * ranks.rank : 100 * (ranks.rank + 1)])

    assert all(torch.allclose(each, drawn(model), atol=1e-5) for each in on_ranks(2, shared))


def test_bytes_sent_follow_the_visible_splats():
    model, camera = sample_model(600), sample_camera(64, 256)
    unseen = sample_model(6000, seed=1)
    unseen.means -= 1000

    def sent(ranks, hidden):
        parts = (model[ranks.rank :: 4], unseen[:hidden])
        splats = torch.cat([project(part, camera).rows for part in parts])
        Partition(ranks, splats[None], [(64, 256)], 10).route.send(splats)
        return ranks.sent_bytes

    small, large = (sum(on_ranks(4, lambda ranks, n=n: sent(ranks, n))) for n in (0, 6000))
    visible = project(model, camera).visible.sum()
    assert small == large and 0 < small < 0.6 * (3 * 32 * visible)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_real_model(size):
    model = splatkit.load(shared_path("models/bonsai-120k.ply"))
    scene = load_scene(shared_path("data/bonsai"))
    assert backend_for(CPU).tile_height >= 16
    assert_alike(size, (model, scene), samples(scene, [(400, 266)], CPU), refine_poses=False)
