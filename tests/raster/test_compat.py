import inspect

import pytest
import torch

import splatkit
from splatkit.compat import rasterization
from splatkit.core.geometry import quaternion_to_matrix
from splatkit.methods.splats.mcmc import share_opacity
from splatkit.raster.checks import relative_error, sample_camera, sample_model, sample_real_camera

gsplat = pytest.importorskip("gsplat")
CAMERA = sample_camera()


def inputs(count=80, cameras=2, **changes):
    model, poses = sample_model(count), CAMERA.world_to_camera.repeat(cameras, 1, 1)
    poses[:, 0, 3] += torch.arange(cameras)
    return {
        "means": model.means,
        "quats": model.quaternions,
        "scales": model.scales,
        "opacities": model.opacities,
        "colors": torch.cat([model.sh0[:, None], model.sh_rest], 1),
        "viewmats": poses,
        "Ks": CAMERA.K.repeat(cameras, 1, 1),
        "width": 45,
        "height": 37,
        "sh_degree": 3,
        "near_plane": 0.2,
    } | changes


def test_the_signature_is_gsplats():
    ours, theirs = (inspect.signature(f).parameters for f in (rasterization, gsplat.rasterization))
    assert list(ours) == list(theirs)
    assert [name for name in ours if ours[name].default != theirs[name].default] == [
        "rolling_shutter"
    ]
    rasterization(**inputs(rolling_shutter=theirs["rolling_shutter"].default))


@pytest.mark.parametrize("mode", ["RGB", "D", "ED", "RGB+D", "RGB+ED"])
def test_render_modes(mode):
    background = torch.tensor([0.1, 0.2, 0.3])
    image, alpha, _ = rasterization(**inputs(render_mode=mode, backgrounds=background.repeat(2, 1)))
    depth = "expected" if "ED" in mode else "accumulated"
    frame = splatkit.render(sample_model(80), CAMERA, background=background, depth=depth)
    planes = [frame.rgb] * mode.startswith("RGB") + [frame.depth] * mode.endswith("D")
    assert alpha.shape == (2, 37, 45, 1)
    assert relative_error(image[0], torch.dstack(planes)) < 1e-5


@pytest.mark.parametrize("camera_model", ["pinhole", "ortho", "fisheye"])
def test_meta_matches_gsplats_own_projection(camera_model):
    from gsplat.cuda._torch_impl import _fully_fused_projection, _quat_scale_to_covar_preci

    given = inputs(packed=False, camera_model=camera_model, eps2d=0.2)
    meta = rasterization(**given)[2]
    covariances = _quat_scale_to_covar_preci(given["quats"], given["scales"])[0]
    _, means2d, depths, conics, _ = _fully_fused_projection(
        given["means"],
        covariances,
        given["viewmats"],
        given["Ks"],
        45,
        37,
        0.2,
        camera_model=camera_model,
    )
    seen = (meta["radii"] > 0).all(-1)
    assert 10 < seen.sum() < 160
    for name, expected in {"means2d": means2d, "depths": depths, "conics": conics}.items():
        assert relative_error(meta[name][seen], expected[seen]) < 1e-4
    a, b, c = conics[seen].unbind(-1)
    reach2 = 2 * (255 * meta["opacities"][seen]).log()
    radii = (torch.stack([c, a], -1) * (reach2 / (a * c - b * b))[:, None]).sqrt().ceil()
    assert (meta["radii"][seen] == radii).float().mean() > 0.98


def test_packed_lists_what_unpacked_shows():
    results = {}
    for packed in (True, False):
        given = inputs(packed=packed, absgrad=True)
        given["means"].requires_grad_()
        image, _, meta = rasterization(**given)
        meta["means2d"].retain_grad()
        image.square().sum().backward()
        results[packed] = image, meta, given["means"].grad
    (image, listed, gradient), (same_image, full, same_gradient) = results[True], results[False]
    where = listed["camera_ids"], listed["gaussian_ids"]
    assert torch.equal(image, same_image) and torch.equal(gradient, same_gradient)
    assert torch.equal(listed["radii"], full["radii"][where])
    assert torch.equal(listed["means2d"].grad, full["means2d"].grad[where])
    assert torch.equal(listed["means2d"].absgrad, full["means2d"].absgrad[where])


def test_batches_and_colours_per_camera():
    colors = torch.rand(3, 2, 80, 7)
    given = inputs(sh_degree=None)
    stacked = {n: v.expand(3, *v.shape) if torch.is_tensor(v) else v for n, v in given.items()}
    images, _, meta = rasterization(**stacked | {"colors": colors})
    assert images.shape == (3, 2, 37, 45, 7) and meta["batch_ids"].max() == 2
    assert torch.equal(images[2, 1], rasterization(**given | {"colors": colors[2, 1]})[0][1])


def test_radius_clip_drops_small_splats():
    radii = rasterization(**inputs(packed=False))[2]["radii"]
    clipped = rasterization(**inputs(packed=False, radius_clip=4.5))[2]["radii"]
    assert torch.equal(clipped, radii * (radii.amax(-1, keepdim=True) > 4.5))


@pytest.mark.parametrize(
    "change",
    [
        *({name: True} for name in ("sparse_grad", "distributed", "with_eval3d")),
        *({name: torch.zeros(2)} for name in ("covars", "radial_coeffs", "tangential_coeffs")),
        *({name: torch.zeros(2)} for name in ("thin_prism_coeffs", "ftheta_coeffs")),
        {"viewmats_rs": torch.eye(4).repeat(2, 1, 1)},
        {"rolling_shutter": gsplat.RollingShutterType.ROLLING_TOP_TO_BOTTOM},
        {"camera_model": "ftheta"},
        {"sh_degree": 4},
        {"render_mode": "N"},
        {"opacities": torch.ones(80, 1)},
        {"colors": torch.ones(80, 4, 3)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_is_not_honoured_is_refused_by_name(change):
    with pytest.raises(splatkit.InputError, match=f"^{next(iter(change))}:"):
        rasterization(**inputs(**change))


@pytest.mark.parametrize("lens", ["pinhole", "fisheye"])
def test_distortion_and_a_rolling_shutter_are_those_of_render(lens):
    camera = sample_real_camera().replace(shutter="left_to_right")
    terms = camera.distortion.float().requires_grad_()
    given = {"radial_coeffs": terms[None, [0, 1, 4, 5, 6, 7]]}
    given |= {"tangential_coeffs": terms[None, 2:4], "thin_prism_coeffs": terms[None, 8:]}
    model = sample_model(80)
    if lens == "fisheye":  # Here gsplat's own Jacobian is kept, which differs for large splats.
        camera, given = (
            camera.replace(lens=lens, distortion=terms[:4]),
            {"radial_coeffs": terms[None, :4]},
        )
        model.log_scales -= 1.5
    image, _, _ = rasterization(
        **inputs(cameras=1, scales=model.scales, camera_model=lens, with_ut=True, **given),
        rolling_shutter=gsplat.RollingShutterType.ROLLING_LEFT_TO_RIGHT,
        viewmats_rs=camera.end_pose[None],
    )
    error = relative_error(image[0], splatkit.render(model, camera).rgb)
    assert error < (1e-5 if lens == "pinhole" else 0.02)
    image.sum().backward()
    assert terms.grad[:4].all()


def fit_with(strategy, state, **step_options):
    """Train as gsplat's own example does. Returns the first and last loss, and the count."""
    torch.manual_seed(0)
    packed = step_options.get("packed", False)
    given = inputs(packed=packed, absgrad=getattr(strategy, "absgrad", False))
    target = rasterization(**given)[0]
    start = sample_model(30, seed=9)
    values = {"means": start.means, "scales": start.log_scales, "quats": start.quaternions}
    values |= {"opacities": start.opacity_logits, "colors": torch.zeros(30, 16, 3)}
    splats = torch.nn.ParameterDict(values)
    optimizers = {name: torch.optim.Adam([splats[name]], 0.03) for name in splats}
    strategy.check_sanity(splats, optimizers)
    losses = []
    for step in range(60):
        activated = {"scales": splats["scales"].exp(), "opacities": splats["opacities"].sigmoid()}
        image, _, meta = rasterization(**given | dict(splats) | activated)
        strategy.step_pre_backward(splats, optimizers, state, step, meta)
        losses.append((image - target).abs().mean())
        losses[-1].backward()
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        strategy.step_post_backward(splats, optimizers, state, step, meta, **step_options)
    return losses[0].item(), losses[-1].item(), len(splats["means"])


@pytest.mark.parametrize(("packed", "absgrad"), [(False, False), (True, True)])
def test_gsplats_default_strategy(packed, absgrad):
    strategy = gsplat.DefaultStrategy(refine_start_iter=5, refine_every=15, absgrad=absgrad)
    first, last, count = fit_with(strategy, strategy.initialize_state(3.0), packed=packed)
    assert count > 60 and last < 0.7 * first


def test_gsplats_mcmc_strategy(monkeypatch):
    """It calls two CUDA kernels of gsplat's own, which stand-ins replace here."""

    def relocation(opacities, scales, ratios, binoms):
        thinned, shrink = share_opacity(opacities, ratios)
        return thinned, scales * shrink[:, None]

    def covariances(quats, scales, **_):
        axes = quaternion_to_matrix(quats) * scales[:, None]
        return axes @ axes.mT, None

    monkeypatch.setattr("gsplat.strategy.ops.compute_relocation", relocation)
    monkeypatch.setattr("gsplat.strategy.ops.quat_scale_to_covar_preci", covariances)
    strategy = gsplat.MCMCStrategy(cap_max=36, refine_start_iter=1, refine_every=5)
    first, last, count = fit_with(strategy, strategy.initialize_state(), lr=1e-7)
    assert count == 36 and last < 0.8 * first
