import dataclasses
import json
import os
import shlex
import shutil
import signal

import pytest

import splatkit
from splatkit.cli import view
from splatkit.cli.main import main
from splatkit.raster.spacetime_checks import in_motion
from splatkit.viewer import exhibits, streams
from splatkit.viewer.access import address_of
from splatkit.viewer.exhibits import Exhibit, choose_mode, open_exhibit
from splatkit.viewer.site import Site
from tests.methods.elastic.models import made_elastic
from tests.viewer.browser.pages import cloud, saved
from tests.viewer.serving import fetch


@pytest.fixture
def look(monkeypatch, capsys):
    """Runs the command until it is ready, fetches one path, and presses Ctrl-C."""
    monkeypatch.delenv("SSH_CONNECTION", raising=False)

    def look(*arguments, path="/scene.json"):
        responses = []

        def instead_of_a_browser(listener):
            responses.append(fetch(address_of(listener), path))
            signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(view, "open_browser", instead_of_a_browser)
        assert main(["view", *map(str, arguments), "--port", "0"]) == 0
        return responses[0], capsys.readouterr()

    return look


def test_a_run_opens_in_the_browser_with_its_cameras(look, tiny_run):
    response, printed = look(tiny_run)
    assert "Open http://127.0.0.1:" in printed.out
    assert "Drawing in the browser, since it can hold" in printed.err
    assert len(json.loads(response.body)["cameras"]) == 17
    assert len(json.loads(look(tiny_run / "scene.ply")[0].body)["cameras"]) == 17


def test_with_no_model_the_page_waits_for_a_drop(look):
    response, printed = look()
    assert json.loads(response.body)["files"] == []
    assert "no splat model" in printed.err


def test_in_server_mode_no_file_is_served(look, tiny_run):
    response, printed = look(tiny_run, "--mode", "server", path="/files/1/run.ply")
    assert response.status == 404
    assert "Drawing on the server, as --mode asks" in printed.err
    assert "viser" not in printed.out + printed.err


def test_a_run_copied_without_its_photos_still_opens(look, tiny_run, tiny_scene, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    config = run / "config.toml"
    config.write_text(config.read_text().replace(tiny_scene.name, "moved away"))
    assert len(json.loads(look(run)[0].body)["cameras"]) == 17
    shutil.rmtree(run / "kept-capture")
    response, printed = look(run)
    assert "Showing no cameras" in printed.err
    assert json.loads(response.body)["cameras"] == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.ply", None, "does not exist"),
        ("absent.onnx", None, "does not exist"),
        ("empty.onnx", "", "is empty"),
        ("cut.ply", "ply\nformat binary_little_endian 1.0\n", "is damaged"),
        ("cut.glb", "glTF", "is damaged"),
        ("lod-meta.json", "{", "is damaged"),
        ("lod-meta.json", '{"filenames": ["0_0/meta.json"]}', "needs the file 0_0/meta.json"),
        ("lod-meta.json", '{"filenames": ["../meta.json"]}', "outside its own folder"),
        ("lone.gltf", '{"buffers": [{"uri": "lone.bin"}]}', "needs the file lone.bin"),
        ("reaching.gltf", '{"images": [{"uri": "../a.png"}]}', "outside its own folder"),
    ],
)
def test_a_bad_file_is_refused_before_serving(tmp_path, capsys, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    assert main(["view", str(tmp_path / name), "--port", "0"]) == 2
    printed = capsys.readouterr()
    assert name in printed.err and message in printed.err and not printed.out


def test_what_the_page_cannot_read_is_marked_for_conversion(tiny_run, tmp_path):
    model = splatkit.load(tiny_run)[:20]
    for suffix, is_read in ((".SPZ", True), (".glb", False), (".safetensors", False)):
        splatkit.save(model, path := tmp_path / f"model{suffix}")
        exhibit = open_exhibit(path)
        assert (len(exhibit.model), exhibit.file) == (20, path if is_read else None)
    splatkit.save(model, tmp_path / "scene.ply")
    os.utime(tmp_path / "scene.ply", (1e9, 1e9))
    assert open_exhibit(tmp_path).file is None


def test_the_server_draws_what_the_browser_cannot(tiny_run, monkeypatch, caplog):
    plain = open_exhibit(tiny_run)
    other = dataclasses.replace(plain, model=dataclasses.replace(plain.model, method="nerf"))
    graph = Exhibit(tiny_run / "wave.onnx", None, tiny_run / "config.toml")

    def said(exhibits, asked=None, is_remote=False):
        return str(choose_mode(exhibits, asked, is_remote))

    assert "in the browser" in said([plain, graph], is_remote=True)
    assert "on the server, since the browser cannot draw" in said([other, graph])
    assert "Leaving out wave.onnx" in caplog.text
    assert "in the browser, as --mode asks" in said([other], "browser")
    monkeypatch.setattr(exhibits, "_LARGEST_REMOTE_DOWNLOAD", 100)
    assert "in the browser" in said([plain])
    assert "would first download" in said([plain], is_remote=True)
    monkeypatch.setattr(exhibits, "MOST_IN_BROWSER", len(plain.model))
    assert "too many" in said([plain, plain])
    with pytest.raises(splatkit.InputError, match="needs a splat model"):
        said([graph], "server")


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """The indexes of the streamed copies."""
    monkeypatch.setattr(streams, "cache_folder", lambda: tmp_path / "cache")
    return lambda: list(tmp_path.glob("cache/streamed/*/lod-meta.json"))


def names_in(response):
    return [file["name"] for file in json.loads(response.body)["files"]]


@pytest.mark.parametrize("suffix", [".ply", ".spz"])
def test_a_model_too_large_to_send_is_streamed(look, copies, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(exhibits, "MOST_IN_BROWSER", 250)
    large = saved(cloud(300, 0), tmp_path / f"a{suffix}")
    small = saved(cloud(9), tmp_path / "b.ply")
    response, printed = look(large, small)
    assert names_in(response) == [f"a{suffix}/lod-meta.json", "b.ply"]
    assert "Making levels of detail" in printed.err and "which streams" in printed.err

    response, printed = look(large, path="/files/1/lod-meta.json")
    index = json.loads(response.body)
    assert index["counts"][0] == 300 and "Making levels" not in printed.err
    image = index["filenames"][0].replace("meta.json", "sh0.webp")
    assert look(large, path=f"/files/1/{image}")[0].body.startswith(b"RIFF")
    assert look(large, path="/files/1/source.json")[0].status == 404
    assert names_in(look(large, "--mode", "browser")[0]) == [large.name]

    saved(cloud(280, 0), large)
    assert json.loads(look(large, path="/files/1/lod-meta.json")[0].body)["counts"][0] == 280
    large.unlink()
    assert names_in(look(small, "--mode", "stream")[0]) == ["b.ply/lod-meta.json"]
    assert len(copies()) == 1


def test_a_streamed_run_keeps_its_cameras_and_a_clip_is_not_streamed(
    look, copies, tiny_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(exhibits, "MOST_IN_BROWSER", 10)
    assert len(json.loads(look(tiny_run)[0].body)["cameras"]) == 17 and len(copies()) == 1
    assert "Making levels" not in look(tiny_run)[1].err
    clip = saved(in_motion(cloud(50)), tmp_path / "clip.safetensors")
    assert "on the server, since 50 Gaussians are too many" in look(clip)[1].err
    assert main(["view", str(clip), "--mode", "stream", "--port", "0"]) == 2


@pytest.mark.parametrize("placement", ["--offload", "--blocks"])
def test_large_paged_and_block_runs_are_streamed(
    look, copies, tiny_scene, placement, tmp_path, monkeypatch
):
    run, value = tmp_path / "run", tmp_path / "store" if placement == "--offload" else 2
    flags = ["--scene", tiny_scene, "--out", run, "--steps", 2, placement, value]
    assert main(["train", *map(str, flags)]) == 0
    count = len(splatkit.load(run))
    if placement == "--offload":
        (run / "model.safetensors").unlink()
    assert "Drawing on the server" in look(run)[1].err
    monkeypatch.setattr(exhibits, "MOST_IN_BROWSER", count - 1)
    assert names_in(look(run)[0]) == ["run/lod-meta.json"]
    assert "Making levels" not in look(run)[1].err
    assert json.loads(copies()[0].read_text())["counts"][0] == pytest.approx(count, rel=0.05)


def test_a_streamed_scene_opens_by_its_index_its_folder_or_its_url(look, tmp_path):
    splatkit.export(cloud(300, 0), index := tmp_path / "town" / "lod-meta.json", steps=0)
    url = "http://127.0.0.1:9/town/lod-meta.json"
    for given in (index, index.parent, url):
        response, _ = look(given)
        assert names_in(response) == ["town/lod-meta.json"]
        policy = response.headers["Content-Security-Policy"]
        assert policy.endswith("blob: http://127.0.0.1:9" if given == url else "blob:")
    assert main(["view", "https://no host/a.ply", "--port", "0"]) == 2


def test_training_says_where_to_watch_and_ends_with_how_to_view(tiny_scene, tmp_path, capsys):
    out = tmp_path / "my run"
    flags = ["train", "--scene", str(tiny_scene), "--out", str(out), "--steps", "3", "--port", "0"]
    assert main(flags) == 2
    assert "Pass --viewer too" in capsys.readouterr().err
    assert main([*flags, "--viewer"]) == 0
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.startswith("Open http://127.0.0.1:")
    assert shlex.split(last.partition(": ")[2]) == ["splatkit", "view", str(out)]


@pytest.mark.parametrize("make", [made_elastic, in_motion])
def test_elastic_models_and_clips_reach_the_page_whole(make, tmp_path):
    model = make(cloud(50))
    exhibits = [open_exhibit(saved(model, tmp_path / "model.safetensors").parent)]
    assert choose_mode(exhibits, None, False).mode == "browser"
    site = Site(exhibits, None, tmp_path)
    (file,) = json.loads(site.find("/scene.json"))["files"]
    assert file["name"].endswith(".skz")
    assert splatkit.load(site.find("/" + file["url"])).extras.keys() == model.extras.keys()
