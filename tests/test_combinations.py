"""Runs every cell of the tables in docs/reference/combinations.md."""

import base64
import functools
import json
import re
import shutil
import signal
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial import KDTree

import splatkit
from splatkit.cli import view
from splatkit.cli.main import main
from splatkit.methods.splats import corrections
from splatkit.scenes import load_scene
from splatkit.scenes.scene import world_camera
from splatkit.scenes.synth.clip import generate_clip
from splatkit.training.request import BUILT_IN
from splatkit.viewer.access import address_of
from tests.distributed.threads import ranks_as_threads  # noqa: F401
from tests.scene_fixtures import metrics_of
from tests.viewer.serving import fetch

pytestmark = pytest.mark.usefixtures("ranks_as_threads")
PAGE = (Path(__file__).parents[1] / "docs/reference/combinations.md").read_text()
SPLATS = "--max-gaussians 2500 --splats.sh-interval 20 --splats.growth.interval 20"
FIELD = "--nerf.batch 2048 --nerf.grid.log2-rows 10"
STEPS, BRIEF = 80, 16
WITHIN = "Within, dB"


def rows_of(heading):
    section = PAGE.split(f"## {heading}")[1].split("##")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def cells(heading):
    return [
        (row, column, cell == "yes")
        for row, own in rows_of(heading).items()
        for column, cell in own.items()
        if row != WITHIN
    ]


@pytest.fixture(scope="module")
def train(tiny_scene, tmp_path_factory):
    clip = tmp_path_factory.mktemp("clip") / "scene"
    generate_clip(clip, views=6, width=32, frames=3)

    @functools.cache
    def train(flags, scene=None, steps=STEPS):
        folder = tmp_path_factory.mktemp("pair")
        # So small a clip has too few Gaussians to lose four in five.
        own = FIELD if "nerf" in flags else SPLATS + " --dynamic.prune 0.3" * ("dynamic" in flags)
        words = f"--steps {steps} --device cpu --eval {own} {flags}".split()
        words = [folder / "store" if word == "DIR" else word for word in words]
        scene = scene or (clip if "dynamic" in flags else tiny_scene)
        status = main(["train", *map(str, ["--scene", scene, "--out", folder / "run", *words])])
        return status, folder / "run"

    return train


def psnr_of(trained):
    status, run = trained
    assert status == 0
    return metrics_of(run)["psnr"]


def comparable(flags):
    """So short a run has time for one joint iteration, and its score hangs on the photos' order."""
    flags += " --lm.iterations 4" * ("--optimizer lm" in flags)
    return flags + " --paging.order shuffled" * ("--offload" in flags)


def turns_of(run, scene):
    """What a run has added to the rotations of its cameras."""
    refined = json.loads((run / "poses.json").read_text())["world_to_camera"]
    given = {view.name: view.camera.world_to_camera for view in load_scene(scene).views}
    return torch.cat([(torch.tensor(refined[n]) - given[n])[:3, :3].flatten() for n in refined])


def test_the_tables_have_every_method():
    for heading in ("Training", "Output"):
        listed = {row for row, _, _ in cells(heading)}
        assert {f"--method {name}" for name in {*BUILT_IN, "nerf"}} <= listed


@pytest.mark.parametrize("row", dict.fromkeys(row for row, _, _ in cells("Training")))
def test_a_plain_run_is_far_better_than_an_untrained_one(train, row):
    assert psnr_of(train(row)) > psnr_of(train(row, steps=1)) + 2.5


@pytest.mark.parametrize(("row", "column", "works"), cells("Training"))
def test_a_pair_scores_as_the_plain_run_or_is_refused_by_name(
    train, tiny_scene, capsys, row, column, works
):
    status, run = train(comparable(row if row == column else f"{row} {column}"))
    error = capsys.readouterr().err
    if works:
        assert status == 0, error
        plain = train(comparable("--method splats" if row == column else row))
        within = float(rows_of("Training")[WITHIN][column])
        assert metrics_of(run)["psnr"] == pytest.approx(psnr_of(plain), abs=within)
        if "caution" in row:
            turns = turns_of(run, tiny_scene), turns_of(plain[1], tiny_scene)
            assert torch.cosine_similarity(*turns, 0) > 0.3
    else:
        refusal = error.strip().splitlines()[-1]
        assert status == 2 and not list(run.glob("**/*.safetensors"))
        assert row.split()[-1] in refusal
        assert any(word in refusal for word in column.split() if word.startswith("--"))


@pytest.mark.parametrize("flags", ["--splats.growth.strategy mcmc", "--batch 2", "--blocks 2"])
def test_lms_default_solver_is_no_worse_than_adam(train, flags):
    assert psnr_of(train(f"--optimizer lm {flags}")) > psnr_of(train(flags))


def test_the_joint_solver_chooses_enough_iterations_in_a_longer_run(train):
    lm, adam = (
        psnr_of(train(f"--optimizer {name}", steps=300)) for name in ("lm --lm.joint", "adam")
    )
    assert lm > adam - 0.4


@pytest.mark.parametrize("row", ["--method dynamic", "--splats.correction-caution 0"])
def test_pagings_own_order_scores_alike_over_seeds(train, row):
    paged, plain = (
        np.mean([psnr_of(train(f"{flags} --seed {seed}")) for seed in range(3)])
        for flags in (f"{row} --offload DIR", row)
    )
    assert paged == pytest.approx(plain, abs=0.4)


@pytest.fixture(scope="module")
def masked(make_scene, tmp_path_factory):
    """A capture with masks, and a copy whose ignored pixels are inverted."""
    clean = make_scene(cut_out="mask")
    spoiled = shutil.copytree(clean, tmp_path_factory.mktemp("spoiled") / "scene")
    for each in load_scene(spoiled).views:
        photo = each.read()
        photo.rgb[photo.mask == 0] = 255 - photo.rgb[photo.mask == 0]
        Image.fromarray(photo.rgb.numpy()).save(each.path)
    return clean, spoiled


@pytest.mark.parametrize("column", dict.fromkeys(column for _, column, _ in cells("Training")))
def test_masked_pixels_change_nothing_and_exposure_does(train, masked, column, monkeypatch):
    monkeypatch.setattr(corrections, "_WARM_UP", 0)
    column += " --splats.correction-caution 0"
    clean, spoiled = (splatkit.load(train(column, scene, BRIEF)[1]) for scene in masked)
    assert torch.equal(clean.sh0, spoiled.sh0)
    exposed = splatkit.load(train(f"{column} --splats.no-exposure", masked[0], BRIEF)[1])
    assert not torch.equal(clean.sh0, exposed.sh0)


@pytest.mark.parametrize(("row", "column", "works"), cells("Output"))
def test_an_output_is_made_or_refused(train, tmp_path, monkeypatch, capsys, row, column, works):
    command, *name = column.split()
    out, pages = tmp_path / (name[0] if name else "a.ply" if command == "mesh" else "frames"), []
    flags = {
        "export": [
            out,
            *["--steps", 2] * (out.suffix in (".skz", ".html") and "dynamic" not in row),
        ],
        "render": ["--out", out, "--path", "photos"],
        "mesh": [out, "--min-views", 1, "--min-fragment", 1],
        "view": ["--port", 0],
    }[command]

    def instead_of_a_browser(listener):
        pages.append(fetch(address_of(listener), "/").status)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.delenv("SSH_CONNECTION", raising=False)
    monkeypatch.setattr(view, "open_browser", instead_of_a_browser)
    run = train(row)[1]
    status = main([command, *map(str, [run, *flags])])
    error = capsys.readouterr().err
    assert status == (0 if works else 2), error
    if not works:
        assert "field" in error and not out.exists()
    elif command == "view":
        assert pages in ([200], [302])  # The server's own view has another address.
    elif command == "mesh":
        assert_lies_on_the_surfaces(out, run, 0.25 if "nerf" in row else 0.1)
    else:
        assert_shows_the_photo(out, run)


def scene_of(run):
    return Path(tomllib.loads((run / "config.toml").read_text())["scene"])


def assert_shows_the_photo(out, run):
    """An output must show a training photo nearly as well as its run does."""
    scene = load_scene(scene_of(run))
    shown = next(each for each in scene.split(True)[0] if not each.camera.time)
    camera, photo = world_camera(scene, shown), shown.read().rgb / 255
    if out.suffix == ".html":
        pieces = re.findall(r'class="model">([^<]*)<', out.read_text())
        (out := out.with_suffix(".model")).write_bytes(b"".join(map(base64.b64decode, pieces)))
    if out.is_dir():
        picture = (
            torch.tensor(np.array(Image.open(out / Path(shown.name).with_suffix(".png")))) / 255
        )
    else:
        picture = splatkit.render(splatkit.load(out), camera).rgb
    own = splatkit.render(splatkit.load(run), camera).rgb
    scores = [-10 * (each.clamp(0, 1) - photo).square().mean().log10() for each in (picture, own)]
    assert scores[0] > scores[1] - 1


def assert_lies_on_the_surfaces(out, run, most):
    import open3d

    vertices = np.asarray(open3d.io.read_triangle_mesh(str(out)).vertices)
    scene = load_scene(scene_of(run))
    misses = KDTree(scene.points).query(vertices)[0] / scene.extent
    assert len(vertices) > 100 and np.median(misses) < most
