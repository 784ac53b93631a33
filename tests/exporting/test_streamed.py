"""Exports to lod-meta.json, checked against the format's rules and by their pictures."""

import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from splatkit import InputError, evaluate, export, load, load_scene, save
from splatkit.core.seen import Seen
from splatkit.core.survey import Calibration, Survey
from splatkit.core.transforms import calibrated, even_directions, merge, turned_back
from splatkit.formats import dispatch
from splatkit.formats.packing import as_gaussians
from splatkit.formats.sog import streamed
from splatkit.formats.sog.reader import read_sog, read_sog_parts
from tests.compress.scenery import ball, psnr
from tests.exporting.worlds import dots
from tests.formats.models import matching_rows, random_model

SMALL = {"leaf": 200, "file": 700, "coarsest": 150}
IN_MEMORY_OR_NOT = pytest.mark.parametrize("memory", [10_000, 500])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a site é" / "lod-meta.json"


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Writes a model to a PLY, which is read in several parts."""
    monkeypatch.setattr("splatkit.core.ply_file.BLOCK_ROWS", 450)

    def write(model):
        save(model, tmp_path / "model.ply")
        return tmp_path / "model.ply"

    return write


def write(model, out, memory=10_000, **options):
    return export(model, out, **{"steps": 0} | options, lod=SMALL | {"memory": memory})


def level_of(out, level):
    return turned_back(merge([*map(as_gaussians, read_sog_parts(out, level))]))


def leaves_of(node, outer=None):
    low, high = (np.array(node["bound"][end]) for end in ("min", "max"))
    assert outer is None or ((low >= outer["min"]) & (high <= outer["max"])).all()
    if "lods" in node:
        return [node]
    first, second = node["children"]
    return leaves_of(first, node["bound"]) + leaves_of(second, node["bound"])


def assert_same_rows(found, expected):
    rows = matching_rows(found, expected)
    assert sorted(rows.tolist()) == list(range(len(expected)))
    assert found.offset == pytest.approx(expected.offset)
    torch.testing.assert_close(found.means, expected.means[rows], rtol=0, atol=2e-3)
    torch.testing.assert_close(found.sh0, expected.sh0[rows], rtol=0, atol=0.03)


@IN_MEMORY_OR_NOT
def test_the_index_shares_out_every_row_of_every_file_in_order(source, out, memory):
    facts = write(source(model := random_model(2000, 0)), out, memory)
    index, ends, levels = json.loads(out.read_text()), defaultdict(int), {}
    files = [as_gaussians(read_sog(out.parent / name)) for name in index["filenames"]]
    counts = [0] * index["lodLevels"]
    for leaf in leaves_of(index["tree"]):
        assert list(leaf["lods"]) == [str(level) for level in range(len(counts))]
        for level, own in leaf["lods"].items():
            assert own["offset"] == ends[own["file"]] and 0 < own["count"] <= SMALL["leaf"]
            assert levels.setdefault(own["file"], level) == level
            ends[own["file"]] += own["count"]
            counts[int(level)] += own["count"]
            means = files[own["file"]].means[own["offset"] : ends[own["file"]]].numpy()
            assert ((means > leaf["bound"]["min"]) & (means < leaf["bound"]["max"])).all()
    assert [ends[number] for number in range(len(files))] == list(map(len, files))
    assert max(ends.values()) <= SMALL["file"]
    assert counts == index["counts"] == facts["levels"] and sum(counts) == index["count"]
    assert counts[3] == pytest.approx(200, abs=3) and counts[-1] <= 150 < counts[-2]
    assert facts["bytes"] == sum(f.stat().st_size for f in [out, *out.parent.glob("*/*/*")])
    assert_same_rows(load(out.parent), model)


def test_a_large_file_is_never_read_whole(source, out, monkeypatch):
    path = source(ball(2000, 1))
    monkeypatch.setattr(dispatch, "read_ply", None)
    write(path, out, memory=500)
    assert psnr(level_of(out, 2), ball(2000, 1)) > 22
    again = out.parent / "again" / out.name
    monkeypatch.setattr("splatkit.api.exports.read_model", None)
    assert write(out, again, memory=500)["gaussians"] == 2000


@IN_MEMORY_OR_NOT
def test_edits_give_the_rows_that_they_give_a_ply(source, out, memory):
    path = source(random_model(2000, 1))
    edits = {"crop": (-9, -9, 0, 9, 9, 9), "scale": 2, "rotate": (0, 0, 30), "sh_degree": 0}
    write(path, out, memory, **edits, move=(1, 2, 3))
    export(path, path.with_name("edited.ply"), **edits, move=(1, 2, 3))
    assert_same_rows(load(out), load(path.with_name("edited.ply")))
    assert load(out).sh_degree == 0
    assert write(path, out, memory, keep="50%")["gaussians"] == len(load(out)) == 1000


@IN_MEMORY_OR_NOT
@pytest.mark.parametrize(("up", "axis"), [(None, [0, -1, 0]), ("y", [0, 1, 0]), ("z", [0, 0, 1])])
def test_a_survey_stands_upright_and_keeps_its_place(source, out, memory, up, axis):
    place = {"offset": (500_000.25, 4_000_000.5, 30), "crs": "EPSG:32614", "up": (0, 0, 1)}
    model = random_model(800, 0, antialiased=True, **place)
    model.means[:, 2] += 5
    assert write(source(model), out, memory, up=up)["shows_place"]
    assert as_gaussians(read_sog(out)).means.mean(0).tolist() == pytest.approx(
        5 * np.array(axis), abs=0.2
    )
    assert_same_rows(found := load(out), model)
    assert (found.crs, found.antialiased) == ("EPSG:32614", True)


@IN_MEMORY_OR_NOT
def test_a_saved_scale_is_followed(tmp_path, out, memory):
    model = random_model(800, 0, survey=Survey(Calibration(scale=3, scaled=True)))
    save(model, tmp_path / "model.safetensors")
    write(tmp_path / "model.safetensors", out, memory, up="keep")
    assert_same_rows(as_gaussians(read_sog(out)), calibrated(model))
    assert_same_rows(load(out), model)


@IN_MEMORY_OR_NOT
def test_a_far_sky_is_the_environment(source, out, memory):
    model = merge([random_model(2000, 0), dots(100 * even_directions(60), 10, (0.4, 0.6, 1))])
    assert write(source(model), out, memory)["environment"] == 60
    assert max(json.loads(out.read_text())["tree"]["bound"]["max"]) < 10
    assert len(load(out)) == 2060


def test_fitting_without_photos_betters_the_coarse_levels_only(out):
    model, scores = ball(2000, 0), []
    for steps in (0, 40):
        assert write(model, out, steps=steps)["fitted_levels"] == (4 if steps else 0)
        scores.append([psnr(level_of(out, level), model) for level in (0, 3)])
    assert scores[1][0] == scores[0][0] and scores[1][1] > scores[0][1] + 1


@pytest.mark.parametrize("memory", [10_000, 2000])
def test_levels_are_fitted_to_the_training_photos_alone(tiny_run, tiny_scene, source, out, memory):
    scene, scores = load_scene(tiny_scene, eval=True), []
    path = source(replace(load(tiny_run).at(4000).with_sh_degree(0), seen=Seen()))
    for steps in (0, 30):
        export(path, out, steps=steps, scene=scene, lod={"memory": memory})
        scores.append(evaluate(level_of(out, 3), scene))
    assert load(out).seen and len(scores[1].per_view) == len(scene.test)
    assert scores[1].psnr > scores[0].psnr + 0.5


@pytest.mark.parametrize("count", [1, 3, 700])
def test_few_rows_in_one_place_and_broken_rows(source, out, count, caplog):
    model = random_model(count + 2, 0)
    model.means[:], model.opacity_logits[-1] = 1, torch.inf
    model.means[0, 0] = model.sh0[1, 0] = torch.nan
    assert write(source(model), out, memory=500)["gaussians"] == len(load(out)) == count
    assert "2 Gaussians with NaN" in caplog.text


def test_a_failed_export_leaves_the_old_one_and_a_new_one_replaces_it(out, monkeypatch):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in out.parent.rglob("*")}

    def fill_the_disk(model, folder):
        if folder.name.startswith("2"):
            raise OSError(28, "No space left on device")
        return write_chunk(model, folder)

    write(random_model(500, 0), out)
    (out.parent / "notes.txt").write_text("mine")
    before, write_chunk = contents(), streamed.write_sog_chunk
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"json.*No space left"):
        patch.setattr(streamed, "write_sog_chunk", fill_the_disk)
        write(random_model(400, 0), out)
    assert contents() == before
    write(random_model(400, 0), out)
    assert len(load(out)) == 400 and len(list(out.parent.glob("lod-*/"))) == 1
    assert (out.parent / "notes.txt").read_text() == "mine"


def test_a_page_lies_beside_it_unless_another_does(out):
    page = out.with_name("index.html")
    for title in ("First", "Second"):
        write(random_model(100, 0), out, title=title)
        assert f'"title": "{title}"' in page.read_text("utf-8")
    page.write_text("mine")
    write(random_model(100, 0), out)
    assert page.read_text() == "mine"


def test_the_commands_print_the_levels(splatkit, source, out):
    printed = splatkit("export", source(random_model(1000, 0)), out, "--steps", 0).out
    assert "first picture" in printed and "(1,000, 464, 215, 100)" in printed
    facts = json.loads(splatkit("info", out.parent, "--json").out)
    assert (facts["gaussians"], facts["levels"]) == (1000, [1000, 464, 215, 100])
    assert facts["bounds"] == [end.tolist() for end in load(out).means.aminmax(dim=0)]
    next(out.parent.glob("*/3_0/meta.json")).unlink()
    assert "3_0" in splatkit("info", out, status=2).err
    for broken in ("", "[]", out.read_text()[:300]):
        out.write_text(broken)
        assert "lod-meta.json: is damaged" in splatkit("info", out.parent, status=2).err


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("lod-meta.json", "--size 5MB", "cannot limit a streamed scene"),
        ("lod-meta.json", "--lod.leaf 0", "--lod.leaf"),
        ("lod-meta.json", "--crop 50 50 50 60 60 60 --lod.memory 256", "holds no Gaussians"),
        ("lod-meta.json", "--time 0.5 --lod.memory 256", "is for a clip"),
        ("lod-meta.json", "--start-view nowhere", "names no view"),
        ("scene.json", "", "lod-meta.json"),
        ("scene.sog", "--lod.leaf 500", "is no streamed scene"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(splatkit, source, out, name, flags, words):
    path = source(random_model(300, 0))
    assert words in splatkit("export", path, out.with_name(name), *flags.split(), status=2).err
    assert not out.parent.exists()


def test_a_scene_is_not_exported_onto_itself_but_a_run_into_its_folder(splatkit, out, tmp_path):
    save(random_model(100, 0), tmp_path / "run/model.safetensors")
    for _ in range(2):
        write(tmp_path / "run", tmp_path / "run/lod-meta.json")
    write(random_model(100, 0), out)
    for model in (out, out.parent):
        assert "is the model that is being" in splatkit("export", model, out, status=2).err
