"""Whole runs with --blocks and --update."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import splatkit
from splatkit.blocks import merging, training
from splatkit.blocks.manifest import Manifest
from splatkit.blocks.model import BlockedModel
from splatkit.blocks.trimming import own_part
from splatkit.cli.main import main
from splatkit.raster.checks import relative_error
from splatkit.scenes import load_scene
from splatkit.scenes.scene import world_cameras
from splatkit.scenes.sfm.registering import Anchors, write_placed
from splatkit.scenes.synth import generate_scene
from splatkit.training.signals import Interrupted
from tests.distributed.threads import CPU, train_on
from tests.scene_fixtures import QUICK, metrics_of

SETTINGS = {
    "blocks": "4",
    "eval": True,
    "steps": 60,
    "device": "cpu",
    "splats": QUICK,
    "max_gaussians": 3000,
}


@pytest.fixture(scope="module")
def city(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks") / "city"
    generate_scene("city", folder, views=81, width=32, layout="nerfstudio")
    return folder


@pytest.fixture(scope="module")
def finished(city):
    splatkit.train(city, out=city.parent / "run", **SETTINGS)
    return city.parent / "run"


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture(scope="module")
def reddened(city):
    """The photos of one corner, taken again after it has turned red."""
    folder, content = city.parent / "again", json.loads((city / "transforms.json").read_text())
    frames = sorted(content["frames"], key=lambda frame: frame["file_path"])
    content["frames"] = [frames[index] for index in (0, 1, 2, 15, 16, 17, 18, 19, 20)]
    del content["ply_file_path"]
    for frame in content["frames"]:
        (folder / frame["file_path"]).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.array(Image.open(city / frame["file_path"]).convert("RGB"))
        pixels[..., 0] = 255
        Image.fromarray(pixels).save(folder / frame["file_path"])
    shutil.copy(next(city.glob("*.ply")), folder)
    (folder / "transforms.json").write_text(json.dumps(content))
    return folder


def files(folder, pattern="**/*"):
    found = (path for path in folder.glob(pattern) if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in found}


def stop_at_block(monkeypatch, number):
    run, trained = training._run, []

    def stopping(request, scene):
        if len(trained) == number:
            raise Interrupted
        trained.append(request.folder.path.name)
        run(request, scene)

    monkeypatch.setattr(training, "_run", stopping)
    return trained


def test_the_blended_blocks_and_the_merged_model_look_alike(finished, city, tmp_path, capsys):
    whole, model = splatkit.load(finished / "scene.ply"), BlockedModel(finished, CPU)
    metrics, one = metrics_of(finished), tmp_path / "one"
    splatkit.train(city, out=one, **SETTINGS | {"blocks": ""})
    assert len(whole) == metrics["gaussians"] and metrics["psnr"] > metrics_of(one)["psnr"] - 0.2
    assert metrics["ply_psnr"] > metrics_of(one)["psnr"] - 0.2
    capsys.readouterr()
    assert main(["eval", str(finished / "scene.ply"), "--scene", str(city), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["psnr"] == metrics["ply_psnr"]
    for camera in world_cameras(load_scene(city))[::9]:
        assert relative_error(model.draw(camera).rgb, splatkit.render(whole, camera).rgb) < 0.01
    assert main(["eval", str(finished), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["psnr"] == metrics_of(finished)["psnr"]
    assert main(["info", str(finished), "--json"]) == 0
    assert (
        json.loads(capsys.readouterr().out).items()
        >= {"blocks": 4, "gaussians": len(whole)}.items()
    )
    assert (
        main(
            [
                "render",
                str(finished),
                f"--out={tmp_path}/f",
                "--path=orbit",
                "--frames=2",
                "--width=32",
            ]
        )
        == 0
    )
    assert main(["export", str(finished), str(tmp_path / "all.spz")]) == 0
    assert len(splatkit.load(tmp_path / "all.spz")) == len(whole)
    in_parts = {"steps": 2, "sh_degree": 0, "lod": {"memory": len(whole) // 2}}
    assert splatkit.export(finished, tmp_path / "lod-meta.json", **in_parts)["fitted_levels"]
    assert len(splatkit.load(tmp_path)) == len(whole)


def test_a_finished_block_keeps_only_what_the_model_needs(finished, city, tmp_path, monkeypatch):
    """Also where the run was killed before a block was trimmed."""
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(training, "trim", lambda *_: (_ for _ in ()).throw(Interrupted))
        splatkit.train(city, out=tmp_path, **SETTINGS)
    whole, manifest = splatkit.load(tmp_path / "blocks/000"), Manifest.read(finished)
    kept = splatkit.load(finished / "blocks/000")
    assert len(kept) < 0.8 * len(whole)
    assert torch.equal(own_part(whole, manifest, 0).means, own_part(kept, manifest, 0).means)
    with pytest.raises(splatkit.InputError, match="with --trim-blocks"):
        splatkit.train(out=tmp_path, resume=True, trim_blocks=False)
    with pytest.raises(Interrupted):
        stop_at_block(monkeypatch, 0)
        splatkit.train(out=tmp_path, resume=True)
    assert files(tmp_path, "blocks/000/*.safetensors") == files(
        finished, "blocks/000/*.safetensors"
    )
    stored = sum(map(len, files(finished / "blocks").values()))
    assert stored < 1.5 * (finished / "model.safetensors").stat().st_size


def test_a_view_of_no_block_shows_the_background(finished, city):
    camera = world_cameras(load_scene(city))[40]
    upward = torch.diag(torch.tensor([1.0, -1, -1, 1])).double() @ camera.world_to_camera
    drawn = BlockedModel(finished, CPU).draw(camera.replace(world_to_camera=upward), (0, 1, 0))
    assert not drawn.alpha.any() and drawn.rgb[..., 1].eq(1).all()


def test_threads_share_a_blocked_model(finished, city):
    model, cameras = BlockedModel(finished, CPU), world_cameras(load_scene(city))[::10] * 2
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(model.draw, cameras))
    assert all(
        torch.equal(d.rgb, model.draw(c).rgb) for d, c in zip(together, cameras, strict=True)
    )


def test_held_out_photos_train_no_block(finished, city):
    held_out = {view.name for view in load_scene(city).split(True)[1]}
    trained = [
        set(json.loads(c)["positions"]) for c in files(finished, "blocks/*/cameras.json").values()
    ]
    assert len(set.union(*trained)) == 81 - len(held_out) and not held_out & set.union(*trained)
    assert all(len(each) < 50 for each in trained) and trained[0] & set.union(*trained[1:])


def test_finished_blocks_survive_and_ranks_train_the_rest_alike(
    finished, city, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="--resume"):
        stop_at_block(patch, 2)
        splatkit.train(city, out=tmp_path, **SETTINGS)
    before = files(tmp_path)
    for change in ({"blocks": "3"}, {"method": "nerf"}, {"splats": {"sh_degree": 2}}):
        with pytest.raises(splatkit.InputError, match="was trained with --"):
            splatkit.train(out=tmp_path, resume=True, **change)
    assert files(tmp_path) == before
    cameras = tmp_path / "blocks/000/cameras.json"
    cameras.write_text(cameras.read_text().replace('"positions": {"', '"positions": {"x'))
    with pytest.raises(splatkit.InputError, match="other photos"):
        splatkit.train(out=tmp_path, resume=True)
    cameras.write_bytes(before[cameras.relative_to(tmp_path)])
    trained = stop_at_block(monkeypatch, 9)
    train_on(2, {"blocks": "4"}, out=tmp_path, resume=True)
    assert sorted(trained) == ["002", "003"]
    assert files(tmp_path, "scene.ply") == files(finished, "scene.ply")


def test_an_update_changes_its_blocks_alone_and_all_at_once(copied, reddened, city, monkeypatch):
    before, cameras = files(copied), world_cameras(load_scene(city))

    def redness(camera):
        return BlockedModel(copied, CPU).draw(camera).rgb[8:16, 12:20, 0].mean().item()

    near, far = redness(cameras[16]), redness(cameras[-1])
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="as it was"):
        patch.setattr(
            merging, "write_ply_parts", lambda *_: (_ for _ in ()).throw(Interrupted("as it was"))
        )
        splatkit.train(reddened, update=copied, steps=200)
    assert files(copied).items() >= before.items()

    trained = stop_at_block(monkeypatch, 0)
    splatkit.train(reddened, update=copied, steps=200)
    assert not trained
    assert near < 0.7 and redness(cameras[16]) > 0.85
    assert redness(cameras[-1]) == pytest.approx(far, abs=0.02)
    manifest, after = Manifest.read(copied), files(copied)
    kept = [name for name in manifest.folders if "update" not in name]
    assert 0 < len(kept) < 4 and len(list(copied.glob("blocks/0*"))) == 4
    for name in kept:
        assert all(after[path] == data for path, data in before.items() if name in path.parts)
    assert main(["eval", str(copied)]) == 0


def test_an_update_with_the_same_photos_scores_as_its_model(
    finished, copied, city, tmp_path, capsys
):
    original = files(finished)
    splatkit.train(shutil.copytree(city, tmp_path / "same"), update=copied)
    capsys.readouterr()
    assert main(["eval", str(copied), "--scene", str(city), "--json"]) == 0
    assert metrics_of(copied)["psnr"] == pytest.approx(json.loads(capsys.readouterr().out)["psnr"])
    assert metrics_of(copied)["test_images"] == 11 and files(finished) == original


def test_an_update_from_another_place_leaves_the_model_alone(copied, tmp_path):
    generate_scene("city", tmp_path / "far", views=4, width=32, shift=(5000, 0, 0))
    before = files(copied)
    with pytest.raises(splatkit.InputError, match="do not look at its site"):
        splatkit.train(tmp_path / "far", update=copied)
    assert files(copied) == before


def test_an_update_scores_no_photo_that_the_model_had_seen(copied, city, tmp_path):
    """The update's first photo is its test photo, and a smaller copy of one that trained."""
    folder, content = tmp_path / "again", json.loads((city / "transforms.json").read_text())
    content["frames"] = sorted(content["frames"], key=lambda frame: frame["file_path"])[1:4]
    content["ply_file_path"] = str(city / content["ply_file_path"])
    folder.mkdir()
    for number, frame in enumerate(content["frames"]):
        Image.open(city / frame["file_path"]).resize((24, 18)).save(folder / f"{number}.png")
        frame["file_path"] = f"{number}.png"
    (folder / "transforms.json").write_text(json.dumps(content))
    before = splatkit.load(copied / "scene.ply").seen
    splatkit.train(folder, update=copied, steps=1)
    assert metrics_of(copied)["trained_on"] == 1
    assert len(before) == 70 and len(splatkit.load(copied / "scene.ply").seen) == 72


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"eval": False}, "with --eval"),
        ({"blocks": "8"}, "with --blocks 4"),
        ({"splats": {"antialiased": True}}, "without --splats.antialiased"),
    ],
)
def test_an_update_keeps_what_all_blocks_share(finished, reddened, change, named):
    with pytest.raises(splatkit.InputError, match=named):
        splatkit.train(reddened, update=finished, **change)


def test_a_loaded_scene_and_a_users_loss_train_every_block(finished, city, tmp_path):
    def dark(frame, view):
        return frame.rgb.mean()

    scene = splatkit.load_scene(city, eval=True)
    settings = {name: value for name, value in SETTINGS.items() if name != "eval"}
    splatkit.train(scene, out=tmp_path / "same", **settings)
    assert files(tmp_path / "same", "scene.ply") == files(finished, "scene.ply")
    splatkit.train(scene, out=tmp_path / "dark", losses=[dark], **settings)
    for block in Manifest.read(finished).folders:
        plain, dimmed = (
            splatkit.load(run / "blocks" / block) for run in (finished, tmp_path / "dark")
        )
        assert dimmed.sh0.mean() < plain.sh0.mean() - 0.03
    with pytest.raises(splatkit.InputError, match="not from a loaded scene"):
        splatkit.train(scene, update=tmp_path / "same")


def test_blocks_do_not_resume_over_a_single_model(city, tmp_path):
    splatkit.train(city, out=tmp_path, **SETTINGS | {"blocks": "", "steps": 1})
    with pytest.raises(splatkit.InputError, match="without --blocks"):
        splatkit.train(out=tmp_path, resume=True, blocks="2")


def test_fields_train_in_blocks(city, tmp_path, capsys):
    nerf = {"batch": 2048, "grid": {"log2_rows": 10}}
    flags = {
        "method": "nerf",
        "blocks": 2,
        "eval": True,
        "steps": 40,
        "device": "cpu",
        "nerf": nerf,
    }
    model = splatkit.train(city, out=tmp_path, **flags)
    assert not (tmp_path / "scene.ply").exists()
    splatkit.train(city, out=tmp_path / "one", **flags | {"blocks": ""})
    assert metrics_of(tmp_path)["psnr"] > metrics_of(tmp_path / "one")["psnr"] - 0.5
    camera = world_cameras(load_scene(city))[40]
    frame = splatkit.render(model, camera)
    assert frame.rgb.shape == (24, 32, 3) and frame.alpha.mean() > 0.7
    with pytest.raises(splatkit.InputError, match="camera that is distorted pinhole"):
        splatkit.render(model, camera.replace(distortion=(0.1, 0, 0, 0)))
    assert main(["export", str(tmp_path), str(tmp_path / "a.ply")]) == 2
    assert "in blocks" in capsys.readouterr().err


def test_overwriting_keeps_the_old_blocks_until_the_new_are_whole(copied, city, monkeypatch):
    before = files(copied)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        stop_at_block(patch, 1)
        splatkit.train(city, out=copied, overwrite=True, **SETTINGS | {"blocks": "2", "steps": 2})
    assert files(copied).items() >= before.items()
    splatkit.train(out=copied, resume=True)
    assert metrics_of(copied)["blocks"] == len(list(copied.glob("blocks/*"))) == 2
    assert main(["eval", str(copied)]) == 0


def test_overwriting_leaves_no_block_behind(copied, city):
    (copied / "blocks/notes.txt").write_text("mine")
    splatkit.train(city, out=copied, overwrite=True, steps=1)
    assert not (copied / "blocks.json").exists() and list(files(copied / "blocks")) == [
        Path("notes.txt")
    ]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--blocks=0"], "or auto"),
        (["--blocks=40"], "too many for 81 photos"),
        (["--blocks=2", "--method=reflective"], "its own environment"),
        (["--blocks=2", "--offload=store"], "--offload"),
        (["--blocks=2", "--viewer", "--port=0"], "--viewer"),
        (["--update=nowhere"], "not a finished run of --blocks"),
    ],
)
def test_what_cannot_work_is_refused_by_name(city, tmp_path, capsys, monkeypatch, flags, named):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--scene", str(city), *flags]) == 2
    assert named in capsys.readouterr().err and not list(tmp_path.rglob("config.toml"))


def test_a_damaged_manifest_or_a_lost_block_is_named(copied, capsys):
    shutil.rmtree(copied / "blocks/002")
    assert main(["eval", str(copied)]) == 2 and "002" in capsys.readouterr().err
    text = (copied / "blocks.json").read_text()
    lost = json.dumps(json.loads(text) | {"offset": [float("nan"), 0, 0]})
    for damaged in (
        lost,
        text[:99],
        text.replace('"001"', '"../x"'),
        text.replace('n": 1', 'n": 2'),
    ):
        (copied / "blocks.json").write_text(damaged)
        assert main(["info", str(copied)]) == 2 and "blocks.json" in capsys.readouterr().err


def test_a_manifest_of_version_1_is_read():
    manifest = Manifest.read(Path(__file__).parent / "version-1")
    assert manifest.folders == ("000", "001-update-1") and len(manifest.updates) == 1
    assert manifest.cells.owners(np.array([[-3.0, 0], [3, 0]])).tolist() == [0, 1]


def test_new_photos_are_placed_in_the_models_frame(tmp_path):
    pytest.importorskip("pycolmap")
    generate_scene("city", tmp_path / "city", views=4, width=240, layout="nerfstudio")
    scene = load_scene(tmp_path / "city")
    Image.new("RGB", (240, 180)).save(blank := tmp_path / "blank.png")
    turned = Image.open(scene.views[2].path).rotate(180)
    turned.save(tmp_path / "turned.png")
    photos = [tmp_path / "turned.png", blank]
    with Anchors(scene, lambda camera: torch.full((camera.height, camera.width), 120.0)) as anchors:
        placed = anchors.place(photos)
    write_placed(tmp_path, photos, placed, tmp_path / "transforms.json")
    assert placed[1] is None
    found, true = load_scene(tmp_path / "transforms.json"), world_cameras(scene)[2]
    (camera,) = world_cameras(found)
    assert (camera.position - true.position).norm() < 3
    assert camera.world_to_camera[0, :3] @ true.world_to_camera[0, :3] < -0.999
    with pytest.raises(splatkit.InputError, match="no photo that matches"):
        write_placed(tmp_path, [blank], [None], tmp_path / "none.json")
