"""Reflections in a model that is built by hand, and short runs of both surfel methods."""

import dataclasses
import json
import logging
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import splatkit
from splatkit.cli.main import main
from splatkit.core import transforms
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.core.harmonics import rgb_to_sh0
from splatkit.core.rays import camera_rays
from splatkit.methods.context import Clock, Sample, Setup
from splatkit.methods.drawing import renderer_for
from splatkit.methods.reflective import highlights
from splatkit.methods.reflective.parts import (
    BLEND,
    DILATION,
    GLOSS,
    LIGHT_COLORS,
    LIGHT_SHARPNESS,
    as_shared,
    environment_of,
)
from splatkit.methods.settings import SplatSettings, SurfaceSettings
from splatkit.methods.surface.method import SurfaceMethod
from splatkit.methods.surface.shapes import normals_of, turned_over
from splatkit.raster.checks import relative_error
from splatkit.scenes import SceneOptions, load_scene
from splatkit.scenes.identity import seen_in
from splatkit.scenes.synth import generate_scene
from splatkit.scenes.synth.rays import facing
from splatkit.training.baking import baked_for
from splatkit.training.loop import Trainer
from tests.scene_fixtures import QUICK, metrics_of

RECIPE = QUICK | {"reflections": {"propagation_interval": 20}}
RUN = {"eval": True, "steps": 60, "device": "cpu", "max_gaussians": 1500}


def discs(means, size, colors):
    """Level and nearly opaque."""
    count = len(means)
    return splatkit.Gaussians(
        torch.tensor(means),
        torch.tensor([size, size, size / 100]).log().repeat(count, 1),
        torch.tensor([1.0, 0, 0, 0]).repeat(count, 1),
        torch.full((count,), 5.0),
        rgb_to_sh0(torch.tensor(colors)),
        torch.zeros(count, 15, 3),
    )


def mirror(lamp_size=0.15):
    """A dark floor that reflects 0.8 of a red lamp at (0, 1, 1)."""
    lamp = discs([[0.0, 1, 1]], lamp_size, [[1.0, 0, 0]])
    floor = discs([[0.0, 0, 0]], 6.0, [[0.0, 0.5, 0]])
    extras = {BLEND: torch.tensor([0.8]).logit()}
    return dataclasses.replace(
        floor, extras=extras, shared=as_shared(lamp.columns()), method="reflective"
    )


def metal(sizes=(60.0, 60.0)):
    """A brown floor that mirrors nothing. A light from (0, 1, 1) doubles its colour."""
    floor = mirror()
    floor.sh0 = rgb_to_sh0(torch.tensor([[0.4, 0.3, 0.1]]))
    floor.log_scales[0, :2] = torch.tensor(sizes).log()
    floor.extras = {BLEND: torch.tensor([-9.0]), GLOSS: torch.ones(1)}
    floor.shared |= {
        transforms.LIGHT_DIRECTIONS: torch.tensor([[0.0, 1, 1]]),
        LIGHT_SHARPNESS: torch.tensor([200.0]).log(),
        LIGHT_COLORS: torch.full((1, 3), 2.0).log(),
    }
    return floor


def gains_of(model, camera):
    matte = dataclasses.replace(model, extras={BLEND: model.extras[BLEND]})
    return (splatkit.render(model, camera).rgb / splatkit.render(matte, camera).rgb).cpu()


def world_sights(camera):
    sights = camera_rays(camera, torch.device("cpu"))[1].permute(1, 2, 0).double()
    return sights @ camera.world_to_camera[:3, :3]


def camera_at(position, lens="pinhole"):
    rotation = facing(-np.array(position))
    pose = np.column_stack([rotation, -rotation @ position])
    return splatkit.Camera(pose, [[50, 0, 24], [0, 50, 20], [0, 0, 1]], 48, 40, lens=lens)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirror") / "scene"
    generate_scene("mirror", folder, views=10, width=48)
    return folder


@pytest.fixture(scope="module")
def run(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("mirror") / "run"
    splatkit.train(scene, out=out, method="reflective", splats=RECIPE, **RUN)
    return out


@pytest.mark.parametrize("position", [(0.0, -3, 3), (0.7, -2, 2.6)])
def test_a_reflection_lies_where_the_mirror_image_does(device, position):
    camera = camera_at(position)
    red = splatkit.render(mirror().to(device), camera).rgb[..., 0].cpu()
    image = dataclasses.replace(discs([[0.0, 1, -1]], 0.15, [[0.8, 0, 0]]), method="surface")
    expected = splatkit.render(image, camera).rgb[..., 0]
    places = torch.stack(torch.meshgrid(torch.arange(40), torch.arange(48), indexing="ij"))
    found, wanted = ((places * w).sum((1, 2)) / w.sum() for w in (red, expected))
    assert (found - wanted).abs().max() < 0.2 and 0.6 < red.max() < 0.8


@pytest.mark.parametrize("lens", ["fisheye", "orthographic"])
def test_other_lenses_reflect_too(lens):
    model, position = mirror(lamp_size=1.0), (0.0, -3, 3)
    found, expected = (
        splatkit.render(model, camera_at(position, each)) for each in (lens, "pinhole")
    )
    assert expected.rgb[20, 24, 0] > 0.7
    assert (found.rgb[20, 24] - expected.rgb[20, 24]).abs().max() < 0.02


def test_reflections_pass_gradients_to_normals_depth_and_the_environment(device):
    camera, model = camera_at((0.3, -3, 3)), mirror(lamp_size=3.0).to(device)
    weights = torch.linspace(0, 1, 40, device=device)[:, None] ** 2
    for tensor, index in (
        (model.quaternions, (0, 1)),
        (model.means, (0, 2)),
        (model.extras[BLEND], (0,)),
        (model.shared["environment.means"], (0, 1)),
    ):

        def loss():
            return (splatkit.render(model, camera).rgb[..., 0] * weights).double().sum()

        (gradient,) = torch.autograd.grad((tensor.requires_grad_(), loss())[1], tensor)
        tensor.requires_grad_(False)
        tensor[index] += 2e-3
        ahead = loss()
        tensor[index] -= 4e-3
        difference = (ahead - loss()).item() / 4e-3
        tensor[index] += 2e-3
        assert abs(difference) > 1 and gradient[index].item() == pytest.approx(difference, rel=0.02)


def test_traced_rays_see_reflections_too():
    camera = camera_at((0.3, -3, 3))
    seen = splatkit.trace(mirror(), camera.position, world_sights(camera))
    assert (seen.rgb - splatkit.render(mirror(), camera).rgb).abs().max() < 0.01


def test_traced_rays_turn_each_normal_toward_themselves():
    """Two veils with different tilts, of which one is turned over, seen from both sides at once."""
    veils = discs([[0.0, 0, 0], [0, 0, 0]], 6.0, [[0.0, 0.5, 0]] * 2)
    lamps = discs([[0.0, 1, 1], [0, 1, -1]], 0.6, [[1.0, 0, 0], [0, 0, 1]])
    model = dataclasses.replace(
        mirror(),
        **veils.columns() | {"opacity_logits": torch.zeros(2)},
        extras={BLEND: torch.full((2,), 2.0)},
        shared=as_shared(lamps.columns()),
    )
    model.means[1, 2] = -0.3
    model.quaternions = torch.tensor([[1, 0.02, 0, 0], [1, -0.02, 0.02, 0]])
    model.quaternions[1] = turned_over(model.quaternions)[1]
    cameras = [camera_at((0.3, -3, height)) for height in (3, -3)]
    sights = [world_sights(each) for each in cameras]
    origins = torch.stack([each.position for each in cameras])[:, None, None]
    seen = splatkit.trace(model, origins, torch.stack(sights)).rgb
    drawn = torch.stack([splatkit.render(model, each).rgb for each in cameras])
    assert min(drawn[0, ..., 0].max(), drawn[1, ..., 2].max()) > 0.5
    assert (seen - drawn).abs().max() < 0.01


def test_a_highlight_lies_in_the_mirror_direction_and_stretches_across_a_ridge(device):
    camera = camera_at((0.0, -3, 3))
    spot, line = (gains_of(metal(s).to(device), camera) for s in ((60.0, 60.0), (300.0, 30.0)))
    assert spot[20, 24].tolist() == pytest.approx([2, 2, 2], abs=0.03)
    assert max(spot[0, 24].max(), spot[20, 0].max()) < 1.02
    assert line[0, 24].min() > 1.9 and line[20, 0].max() < 1.02


def test_highlights_follow_their_formula_in_parts_too(monkeypatch):
    torch.manual_seed(0)
    lights = highlights.dark_lights(5, torch.device("cpu")) | {LIGHT_COLORS: torch.randn(5, 3)}
    lights[LIGHT_SHARPNESS] = torch.rand(5).requires_grad_()
    model = metal((1.0, 0.7))[[0] * 9]
    model.quaternions, model.extras[GLOSS] = torch.randn(9, 4), torch.randn(9)
    sights = torch.nn.functional.normalize(torch.randn(9, 3))
    halves = lights[transforms.LIGHT_DIRECTIONS] - sights[:, None]
    along = halves @ quaternion_to_matrix(model.quaternions) * torch.tensor([1, 0.49, 0])
    misses = along.square().sum(2) / (halves.square().sum(2) + 0.05)
    lobes = (-lights[LIGHT_SHARPNESS].exp() * misses).exp()
    expected = model.extras[GLOSS][:, None] * lobes @ lights[LIGHT_COLORS]
    monkeypatch.setattr(highlights, "_RAYS_AT_ONCE", 4)
    found = highlights.log_gains(lights, highlights.finishes(model).T, 3 * sights.T).T
    slopes = [torch.autograd.grad(x.sum(), lights[LIGHT_SHARPNESS])[0] for x in (found, expected)]
    assert relative_error(found, expected) < 1e-4 and relative_error(*slopes) < 1e-4


def test_traced_rays_see_highlights_and_features_pass_them_by():
    model, camera = metal((60.0, 6.0)), camera_at((0.3, -3, 3))
    model = transforms.rotate(model, [1, 0, 0, -0.05])  # Its covariance has a negative entry.
    frame = splatkit.render(model, camera, features=torch.tensor([[2.0, 3]]))
    seen = splatkit.trace(model, camera.position, world_sights(camera))
    assert frame.rgb.max() > 0.7 and (seen.rgb - frame.rgb).abs().max() < 0.01
    assert relative_error(frame.features, frame.alpha[..., None] * torch.tensor([2, 3])) < 1e-5


@pytest.mark.parametrize("lens", ["pinhole", "fisheye"])
def test_a_model_is_drawn_through_the_filter_that_it_stores(lens):
    dot, camera = metal((1e-4, 1e-4)), camera_at((0.0, -3, 3), lens)
    wide = splatkit.render(dot, camera).alpha[20, 24]  # Half a pixel off in x and in y.
    dot.shared[DILATION] = torch.tensor([0.1])
    narrow = splatkit.render(dot, camera).alpha[20, 24]
    assert [wide, narrow] == pytest.approx(np.exp([-0.25 / 0.3, -0.25 / 0.1]), rel=0.02)


@pytest.mark.parametrize("mirror", [mirror, metal])
def test_the_environment_and_the_lights_move_with_their_model(mirror):
    matrix = torch.tensor([[0, -2, 0, 4e5], [0, 0, -2, 1e6], [2, 0, 0, 9], [0, 0, 0, 1]]).double()
    camera = camera_at((0.3, -3, 3))
    pose = 2 * (camera.world_to_camera @ matrix.inverse())[:3]
    moved = splatkit.render(
        transforms.transform(mirror(), matrix), camera.replace(world_to_camera=pose)
    )
    assert relative_error(moved.rgb, splatkit.render(mirror(), camera).rgb) < 1e-3


def test_the_viewers_parts_add_up_to_the_picture():
    renderer, camera = renderer_for(mirror()), camera_at((0.3, -3, 3))
    views = {name: view(camera).rgb for name, view in renderer.extra_views().items()}
    assert relative_error(views["Base"] + views["Reflections"], renderer.draw(camera).rgb) < 1e-5
    assert views["Base"][..., 0].max() < 1e-5 and views["Reflections"][..., 1].max() < 1e-5
    assert views["Normals"][20, 24].tolist() == pytest.approx([0.5, 0.854, 0.853], abs=0.01)


def test_a_plain_format_gets_blurred_reflections_and_says_so(tmp_path, caplog):
    model = mirror(lamp_size=1.0)
    model.log_scales -= 4
    with caplog.at_level(logging.WARNING):
        splatkit.save(model, tmp_path / "a.ply")
    assert "environment is left out" in caplog.text
    plain = splatkit.load(tmp_path / "a.ply")
    for position in (0.0, -3, 3), (0.0, 3, 3):
        found, expected = (splatkit.render(m, camera_at(position)).rgb for m in (plain, model))
        assert (found - expected).abs().max() < 0.1
    assert not plain.extras and not plain.shared


@pytest.mark.parametrize("cast", [torch.Tensor.half, torch.Tensor.double])
def test_a_model_of_another_precision_is_traced_and_baked(cast):
    model, camera = mirror(), camera_at((0.0, -3, 3))
    shared = {name: cast(tensor) for name, tensor in model.shared.items()}
    other = dataclasses.replace(model.map_columns(cast), shared=shared)
    for result in (
        lambda each: splatkit.render(each, camera).rgb,
        lambda each: splatkit.trace(each, [0, -3, 3], [0, 1, -1]).rgb,
        lambda each: renderer_for(each).plain().sh_rest.float(),
    ):
        torch.testing.assert_close(result(other), result(model), atol=5e-3, rtol=0)


def test_the_scene_has_true_masks_and_normals(scene):
    view = load_scene(scene, SceneOptions()).views[0]
    assert view.read().mask is None
    reflective = np.array(Image.open(scene / "reflective/000000.png")) > 0
    normals = np.array(Image.open(scene / "normals/000000.png")) / 127.5 - 1
    assert 0.15 < reflective.mean() < 0.4
    assert np.abs(np.linalg.norm(normals, axis=-1) - 1).max() < 0.02
    up = view.camera.world_to_camera[:3, 2].numpy() * [1, -1, -1]
    level = (normals @ up > 0.99)[reflective]
    assert 0.15 < level.mean() < 0.7, "some reflectors are flat, and some curved"


def test_a_run_learns_both_sets_and_scores_as_it_renders(run, scene, capsys):
    model = splatkit.load(run)
    assert model.method == "reflective" and 100 < len(environment_of(model)) <= 375
    assert environment_of(model).sh_rest.any() and model.extras[BLEND].std() > 0.1
    assert main(["eval", str(run), "--scene", str(scene), "--json"]) == 0
    psnr = json.loads(capsys.readouterr().out)["psnr"]
    assert psnr == pytest.approx(metrics_of(run)["psnr"], abs=1e-3) and psnr > 15.7
    assert main(["eval", str(run / "scene.ply"), "--scene", str(scene), "--json"]) == 0
    of_ply = json.loads(capsys.readouterr().out)["psnr"]
    assert of_ply == pytest.approx(metrics_of(run)["ply_psnr"], abs=1e-3) and of_ply != psnr
    board = (model.means[:, 2].abs() < 0.02) & (model.means[:, :2].norm(dim=1) < 1.3)
    assert normals_of(model.quaternions[board])[:, 2].median() > 0.9


def test_a_run_learns_its_lights(run):
    model = splatkit.load(run)
    assert model.shared[LIGHT_COLORS].abs().max() > 0.02 and model.extras[GLOSS].std() > 0.02
    assert model.shared[DILATION].item() == pytest.approx(0.1)


def test_fitting_brings_plain_splats_nearer_to_the_model(run, scene, tmp_path):
    model, capture = splatkit.load(run), load_scene(scene, SceneOptions())
    before = {name: column.clone() for name, column in model.columns().items()}

    def error(plain):
        frames = [[splatkit.render(m, v.camera).rgb for v in capture.views] for m in (plain, model)]
        return (torch.stack(frames[0]) - torch.stack(frames[1])).square().mean()

    fitted = baked_for(tmp_path / "a.ply", model, capture, 60)
    assert fitted.method == "splats" and not (fitted.extras or fitted.shared)
    assert error(fitted) < 0.5 * error(renderer_for(model).plain())
    assert all(column.equal(before[name]) for name, column in model.columns().items())


def test_an_export_of_a_run_is_fitted_too(run, scene, tmp_path, monkeypatch):
    monkeypatch.setattr("splatkit.training.baking._USUAL_STEPS", 40)
    out = tmp_path / "a.ply"
    assert main(["export", str(run), str(out), "--up=keep"]) == 0
    model, camera = splatkit.load(run), load_scene(scene, SceneOptions()).views[1].camera
    wanted, fitted, unfitted = (
        splatkit.render(each, camera).rgb
        for each in (model, splatkit.load(out), renderer_for(model).plain())
    )
    assert (fitted - wanted).square().mean() < 0.7 * (unfitted - wanted).square().mean()


@pytest.mark.parametrize("has_seen_all", [False, True])
def test_an_export_is_not_fitted_at_the_cameras_that_score_it(
    run, scene, tmp_path, monkeypatch, has_seen_all
):
    capture, fitted = load_scene(scene, SceneOptions()), []
    trained = capture.views if has_seen_all else capture.train

    def note(path, model, scene):
        fitted.extend(view.name for view in scene.views)
        return baked_for(path, model, scene, 0)

    monkeypatch.setattr("splatkit.exporting.export.baked_for", note)
    model = dataclasses.replace(splatkit.load(run), seen=seen_in(trained))
    splatkit.export(model, tmp_path / "a.ply", scene=capture)
    assert capture.test and fitted == [view.name for view in trained]


def test_a_resumed_run_ends_in_the_same_bits(run, scene, tmp_path, monkeypatch):
    train = Trainer.run
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run", lambda self, _: train(self, lambda: self.schedule.done >= 27))
        with pytest.raises(BaseException, match="Stopped and saved at step 27"):
            splatkit.train(scene, out=tmp_path, method="reflective", splats=RECIPE, **RUN)
    resumed, whole = splatkit.train(out=tmp_path, resume=True), splatkit.load(run)
    tensors = whole.columns() | whole.shared
    assert all(t.equal(tensors[name]) for name, t in (resumed.columns() | resumed.shared).items())


def test_skz_keeps_the_reflections_and_a_page_bakes_them(run, scene, tmp_path, caplog):
    camera = load_scene(scene, SceneOptions()).views[0].camera
    model = splatkit.load(run)
    model.extras[BLEND].zero_()
    splatkit.save(model, source := tmp_path / "a.safetensors")
    for name in ("a.skz", "a.html"):
        assert (
            main(["export", str(source), str(tmp_path / name), *["--steps=0"] * (name == "a.html")])
            == 0
        )
        assert ("environment is left out" in caplog.text) == (name == "a.html")
    found, expected = (
        renderer_for(splatkit.load(path)).extra_views()["Reflections"](camera).rgb
        for path in (tmp_path / "a.skz", source)
    )
    assert expected.any() and relative_error(found, expected) < 0.2


@pytest.mark.parametrize("method", ["reflective"])
@pytest.mark.parametrize("flag", ["--offload=store", "--optimizer=lm"])
def test_what_cannot_train_them_is_refused_by_name(
    scene, tmp_path, capfd, monkeypatch, method, flag
):
    monkeypatch.chdir(tmp_path)
    assert (
        main(["train", f"--scene={scene}", "--out=run", "--steps=5", f"--method={method}", flag])
        == 2
    )
    message = capfd.readouterr().err
    assert flag.split("=")[0] in message and method in message
    assert not (tmp_path / "run/config.toml").exists()


def test_another_method_refuses_their_settings(scene, tmp_path):
    with pytest.raises(splatkit.InputError, match=r"splats.surface.*surface or reflective"):
        splatkit.train(scene, out=tmp_path, splats={"surface": {"normals": "normals"}}, **RUN)


def test_batches_poses_exposure_and_another_growth_go_with_it(scene, run, tmp_path):
    growth = QUICK["growth"] | {"strategy": "mcmc"}
    splats = RECIPE | {"refine_poses": True, "exposure": True, "growth": growth}
    model = splatkit.train(
        scene, out=tmp_path, method="reflective", splats=splats, batch=2, init=run, **RUN
    )
    assert (
        len(environment_of(model)) and metrics_of(tmp_path)["psnr"] > metrics_of(run)["psnr"] + 1.5
    )
    assert (model.log_scales.argmin(1) == 2).all()


def test_normal_priors_pull_the_normals_towards_them(scene, tmp_path):
    def error(**surface):
        settings = RUN | {"config": "surface", "splats": QUICK | {"surface": surface}}
        model = splatkit.train(scene, out=tmp_path / "run", overwrite=True, **settings)
        camera = load_scene(scene, SceneOptions()).views[0].camera
        frame = renderer_for(model).extra_views()["Normals"](camera)
        true = torch.tensor(np.array(Image.open(scene / "normals/000000.png"))) / 255
        return (frame.rgb - true * frame.alpha[..., None]).abs().mean()

    # As another estimator writes them: larger, JPEG, named in full, with red to the left.
    (folder := tmp_path / "maps").mkdir()
    for path in sorted((scene / "normals").iterdir())[:-1]:
        flipped = np.array(Image.open(path)) ^ np.uint8([255, 0, 0])
        Image.fromarray(flipped).resize((96, 72)).save(folder / f"{path.name}.JPG", quality=95)
    priors = {"normals": str(folder), "normal_axes": "left-up-back", "prior_weight": 0.2}
    assert error(**priors) < 0.8 * error()


@pytest.mark.parametrize(("fault", "message"), [("none", "no normal map"), ("square", "is 9x9")])
def test_unusable_priors_are_refused(scene, tmp_path, fault, message):
    if fault == "square":
        shutil.copytree(scene / "normals", tmp_path / "maps")
        Image.new("RGB", (9, 9)).save(tmp_path / "maps/000003.png")
    splats = {"surface": {"normals": str(tmp_path / "maps")}}
    with pytest.raises(splatkit.InputError, match=message):
        splatkit.train(scene, out=tmp_path / "run", method="surface", splats=splats, **RUN)


def test_a_silhouette_pulls_far_less_than_its_distortion(scene):
    """Or the background would be dragged up to the subject, and stand in other views' way."""
    capture, clock = load_scene(scene, SceneOptions()), Clock(1, 0.5)
    settings = SplatSettings(surface=SurfaceSettings(distortion_weight=5))
    method = SurfaceMethod(Setup(capture, settings, torch.device("cpu")))
    table, sample = (
        method.initial_table(),
        Sample(0, capture.views[0].camera, capture.views[0].read()),
    )
    frame = dataclasses.replace(method.render(table, sample, clock), depth=torch.ones(36, 48))
    distortion = torch.full((36, 48), 1e-6)
    distortion[0, 0] = 0.05
    frame = dataclasses.replace(frame, distortion=distortion.requires_grad_())
    method.loss(table, frame, sample, clock).backward()
    assert 0 < distortion.grad[0, 0] < 0.01 * distortion.grad[1, 1]
