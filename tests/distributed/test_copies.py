"""Ranks that read copies of their own, as on several hosts."""

import json
import shutil

import pytest
from PIL import Image

import splatkit
from splatkit.api.launch import run_here
from splatkit.training.request import resolve
from splatkit.training.sharded.start import run_rank
from tests.distributed.threads import outcomes


@pytest.fixture
def hosts(make_scene, tiny_run, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        shutil.copytree(make_scene(layout="nerfstudio", cut_out="mask"), folder / "scene")
        shutil.copy(tiny_run / "model.safetensors", folder / "start.safetensors")
    return folders


def train(hosts, init=False, **settings):
    """On three ranks, of which the last two share the second host."""

    def task(ranks):
        host = hosts[min(ranks.rank, 1)]
        own = {"scene": host / "scene"} | ({"init": host / "start.safetensors"} if init else {})
        common = {"steps": 1, "device": "cpu"}
        return run_rank(run_here, ranks, 0, resolve(common | own | settings, out=hosts[0] / "run"))

    return outcomes(3, task, None)


def one_pixel(path):
    image = Image.open(path)
    image.putpixel((0, 0), 7 if image.mode == "L" else (7,) * len(image.getbands()))
    image.save(path)


def photo(host):
    one_pixel(host / "scene/images/000004.png")


def mask(host):
    one_pixel(host / "scene/masks/000005.png")


def pose(host):
    record = json.loads((path := host / "scene/transforms.json").read_text())
    record["frames"][6]["transform_matrix"][0][3] += 1e-3
    path.write_text(json.dumps(record))


def seeds(host):
    (path,) = host.glob("scene/*.ply")
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 64]))


def start(host):
    model = splatkit.load(host / "start.safetensors")
    model.sh0[5] += 1
    splatkit.save(model, host / "start.safetensors")


def test_equal_copies_train(hosts):
    assert [result.metrics["steps"] for result in train(hosts, init=True)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("change", "settings", "named"),
    [
        (photo, {}, "rank 1, in images/000004.png."),
        (mask, {}, "rank 1, in images/000005.png."),
        (pose, {}, "rank 1, in images/000006.png."),
        (seeds, {}, "other seed points on rank 1"),
        (start, {"init": True}, "start.safetensors: differs between rank 0 and rank 1."),
        (photo, {"method": "nerf"}, "000004.png"),
        (photo, {"blocks": 2}, "000004.png"),
        (photo, {"offload": "store"}, "000004.png"),
    ],
)
def test_a_copy_that_differs_is_refused(hosts, monkeypatch, change, settings, named):
    monkeypatch.chdir(hosts[0])
    change(hosts[1])
    for outcome in train(hosts, **settings):
        assert isinstance(outcome, splatkit.InputError) and named in str(outcome)
    assert not (hosts[0] / "run/config.toml").exists()
