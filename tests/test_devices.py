"""The whole product on a pretend GPU, where a tensor on the wrong device is a fault."""

import functools
import pickle
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import tifffile
import torch
import trimesh

import splatkit
from splatkit.api.inputs import open_viewable
from splatkit.cli.main import main
from splatkit.core.rays import camera_rays
from splatkit.kernels.backend import backend_for
from splatkit.methods.drawing import renderer_for
from splatkit.raster.checks import sample_camera, sample_model, sample_real_camera
from splatkit.raster.structs import blend_arguments
from splatkit.scenes.synth.clip import generate_clip
from splatkit.training.checks import step_errors
from splatkit.viewer.tab import draw
from tests.distributed.threads import ranks_as_threads  # noqa: F401
from tests.pretend_gpu import GPU, pretend_gpu
from tests.scene_fixtures import metrics_of

SPLATS = "--steps 8 --max-gaussians 300 --splats.growth.warm-up 2 --splats.growth.interval 2"
FIELD = "--method nerf --steps 4 --nerf.batch 256 --nerf.grid.log2-rows 8 --nerf.steps-across 16"
FIELD += " --nerf.proposals 8 8 --nerf.samples 4"
PAGED = "--offload STORE --paging.block-rows 64 --paging.cache 10MB --paging.no-model-files"
RUNS = {
    "splats": f"{SPLATS} --splats.sky --capture.depths depths --splats.smoothness 0.1",
    "mcmc": f"{SPLATS} --splats.growth.strategy mcmc --batch 2",
    "lm": f"{SPLATS} --optimizer lm",
    "joint": f"{SPLATS} --optimizer lm --lm.views 2",
    "elastic": f"{SPLATS} --method elastic --ranks 2",
    "dynamic": f"{SPLATS} --dynamic.model full",
    "reflective": f"{SPLATS} --method reflective --splats.reflections.propagation-interval 2",
    "ranks": f"{SPLATS} --ranks 2 --batch 4 --splats.growth.strategy classic",
    "paged": f"{SPLATS} {PAGED} --paging.working-set 300KB",
    "pooled": f"{SPLATS} {PAGED} --ranks 2",
    "nerf": f"{FIELD} --nerf.appearance",
    "tiles": f"{FIELD} --nerf.space bounded --ranks 2",
}
OUTPUTS = [
    ("splats", "export RUN OUT.skz --steps 2 --keep 50% --drop-floaters"),
    ("splats", "export RUN OUT.sog --rotate 10 20 30 --scale 2"),
    ("splats", "export RUN OUT.tif --map.min-views 1 --map.up 0 0 1"),
    ("splats", "mesh RUN OUT.ply --min-views 1 --min-fragment 1 --voxel-size 0.3"),
    ("splats", "render RUN --out OUT --path orbit --frames 1 --width 16 --median-depth"),
    ("elastic", "export RUN OUT.skz"),
    ("dynamic", "export RUN OUT.skz"),
    ("reflective", "export RUN OUT.spz"),
    ("paged", "export RUN OUT.ply --keep 50%"),
    ("paged", "eval RUN"),
    ("nerf", "eval RUN"),
]


def run(words, device="cuda", **paths):
    given = [word.partition(".") if word[0] != "-" else (word, "", "") for word in words.split()]
    arguments = [f"{paths.get(stem, stem)}{dot}{suffix}" for stem, dot, suffix in given]
    assert main([*arguments, "--device", device]) == 0


def empty_frame(background):
    empty = functools.partial(torch.empty, device=GPU)
    return blend_arguments(empty(0, 8), empty(0, 3), background, empty(1, 1, 3), empty(1, 1))


def on_a_thread(host, gpu):
    thread = threading.Thread(target=lambda: host + gpu)
    thread.start()
    thread.join()


def upload_aside(host):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        return side, host.pin_memory().to(GPU, non_blocking=True)


def read_too_early(host, gpu):
    _, uploaded = upload_aside(host)
    uploaded.record_stream(torch.cuda.current_stream())
    uploaded + gpu


def freed_too_early(host, gpu):
    side, uploaded = upload_aside(host)
    side.synchronize()
    uploaded + gpu


def refilled_too_early(host, gpu):
    gpu.copy_(pinned := host.pin_memory(), non_blocking=True)
    pinned.numpy().fill(7)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda host, gpu: host + gpu,
        lambda host, gpu: host[0].add_(gpu[0]),
        lambda host, gpu: torch.stack([host[0], gpu[0]]),
        lambda host, gpu: torch.arange(gpu.sum()) + gpu,
        lambda host, gpu: host[gpu > 0],
        lambda host, gpu: gpu.index_select(0, host.long()),
        lambda host, gpu: np.asarray(gpu),
        lambda host, gpu: pickle.dumps(gpu),
        lambda host, gpu: gpu.long() @ gpu.long(),
        lambda host, gpu: gpu.normal_(generator=torch.Generator()),
        lambda host, gpu: torch.rand(3, generator=torch.Generator(GPU)),
        lambda host, gpu: torch.autograd.grad(gpu.requires_grad_().sum(), gpu)[0].numpy(),
        lambda host, gpu: torch.autograd.grad(host.requires_grad_().to(gpu).sum(), host)[0] + gpu,
        lambda host, gpu: backend_for(GPU).blender().blend(empty_frame(host)),
        on_a_thread,
        read_too_early,
        freed_too_early,
        refilled_too_early,
    ],
)
def test_the_pretence_catches(mistake):
    with pytest.raises(AssertionError, match="would refuse"), pretend_gpu():
        mistake(torch.ones(3), torch.ones(3, device=GPU))


def test_a_copy_to_the_host_arrives_only_when_it_is_waited_for():
    with pretend_gpu():
        copy = torch.ones(3, device=GPU).to("cpu", non_blocking=True)
        event = torch.cuda.current_stream().record_event()
        assert copy.isnan().all()
        event.synchronize()
        assert copy.tolist() == [1, 1, 1]


@pytest.fixture(scope="module")
def trained(make_scene, tmp_path_factory, ranks_as_threads):  # noqa: F811
    @functools.cache
    def train(name, device="cuda"):
        folder = tmp_path_factory.mktemp(name)
        scene = make_scene(views=9, width=24, cut_out="mask", depths=True, shift=(5e5, 5e6, 0))
        if name == "dynamic":
            generate_clip(scene := folder / "clip", views=4, width=24, frames=3)
        paths = {"SCENE": scene, "RUN": folder / "run", "STORE": folder / "store"}
        with on(device):
            run(f"train --scene SCENE --out RUN --eval {RUNS[name]}", device, **paths)
            if name in ("ranks", "paged", "nerf"):
                run("train --out RUN --resume --steps 12", device, **paths)
        return folder / "run"

    return train


def on(device):
    return pretend_gpu() if device == "cuda" else nullcontext()


@pytest.mark.parametrize("name", RUNS)
def test_training_scores_as_on_the_cpu(trained, name):
    found, expected = metrics_of(trained(name)), metrics_of(trained(name, "cpu"))
    assert found["device"] == "cuda" and found["gaussians"] == expected["gaussians"]
    assert found["psnr"] == pytest.approx(expected["psnr"], abs=0.01)


@pytest.mark.parametrize(("name", "words"), OUTPUTS)
def test_an_output_is_the_cpus(trained, tmp_path, capsys, name, words):
    def output(device):
        (out := tmp_path / device).mkdir()
        capsys.readouterr()
        with on(device):
            run(words, device, RUN=folder, OUT=out / "out")
        written = {path.relative_to(out): path.read_bytes() for path in out.rglob("*.*")}
        return written or capsys.readouterr().out

    folder = trained(name)
    found, expected = output("cuda"), output("cpu")
    if words.startswith("mesh"):  # Open3D's threads decide the order of vertices, and so of sums.
        found, expected = (trimesh.load(tmp_path / each / "out.ply") for each in ("cuda", "cpu"))
        assert len(found.faces) == len(expected.faces) > 0
        assert expected.kdtree.query(found.vertices)[0].max() < 1e-5
    else:
        assert found and found == expected


@pytest.mark.parametrize("name", ["dynamic", "reflective", "paged", "nerf"])
def test_the_server_view_is_the_cpus(trained, name):
    def pictures(device):
        renderer = renderer_for(open_viewable(folder, device))
        camera, layers = renderer.framing([]).camera(0.3, 16, 12), renderer.extra_views()
        return [vars(draw(renderer, camera, layer)) for layer in ("Colour", *layers)]

    folder = trained(name)
    with pretend_gpu():
        found = pictures("cuda")
    np.testing.assert_equal(found, pictures("cpu"))


@pytest.mark.parametrize(("kind", "shape"), [("image", (12, 16, 3)), ("volume", (6, 7, 8))])
def test_fitting(tmp_path, monkeypatch, kind, shape):
    monkeypatch.setattr("splatkit.fitting.pictures._VOLUME_SIDE", 8)
    values = np.random.default_rng(0).integers(255, size=shape, dtype=np.uint8)
    tifffile.imwrite(tmp_path / "in.tif", values)
    small = "--steps 4 --batch 256 --grid.kind probes --grid.log2-rows 8"
    with pretend_gpu():
        run(f"fit {kind} IN.tif --out OUT {small}", IN=tmp_path / "in", OUT=tmp_path / "out")


def test_the_api_takes_what_is_small_from_the_host():
    with pretend_gpu():
        model, camera = sample_model(40).to(GPU), sample_camera(lens="fisheye")
        pose = camera.world_to_camera.clone().requires_grad_()
        color, features = torch.ones(3).requires_grad_(), torch.ones(40, 2).requires_grad_()
        origin = camera.position.requires_grad_()
        camera = camera.replace(world_to_camera=pose)
        frame = splatkit.render(model, camera, background=color, features=features)
        traced = splatkit.trace(model, origin, model.means.cpu() - origin, background=color)
        (frame.rgb.sum() + frame.features.sum() + traced.rgb.sum()).backward()
        assert frame.rgb.is_cuda and traced.rgb.is_cuda
        assert all(each.grad.numpy().any() for each in (pose, color, features, origin))


@pytest.mark.parametrize("lens", ["pinhole", "fisheye", "equirectangular"])
def test_real_cameras_and_batches_are_the_cpus(lens):
    camera = (
        sample_camera(lens=lens) if lens == "equirectangular" else sample_real_camera(lens=lens)
    )
    model = sample_model(40)
    expected = splatkit.render(model, camera).rgb
    with pretend_gpu():
        model, pose = model.to(GPU), camera.world_to_camera.clone().requires_grad_()
        frame = splatkit.render(model, [camera.replace(world_to_camera=pose)] * 2, stack=True)
        frame.rgb.sum().backward()
        assert pose.grad.numpy().any()
        for rgb in (frame.rgb, splatkit.Player(model).draw([camera] * 2)):
            assert rgb.is_cuda and (rgb[1].cpu() - expected).abs().max() < 0.02
        assert all(each.is_cuda for each in camera_rays(camera, model.device))


def test_the_cuda_back_end_keeps_its_own_buffers_on_the_gpu():
    with pretend_gpu("emulated"):
        assert max(step_errors(True, GPU).values()) < 1e-2
