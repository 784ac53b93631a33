"""Runs every cell of the tables in docs/combinations.md."""

import functools
import shutil
import signal
from pathlib import Path

import pytest
import torch
from PIL import Image

import splatkit
from splatkit.cli import view
from splatkit.cli.main import main
from splatkit.scenes import load_scene
from splatkit.scenes.synth.clip import generate_clip
from splatkit.training.registry import _BUILT_IN
from splatkit.viewer.ports import address_of
from tests.distributed.threads import ranks_as_threads  # noqa: F401
from tests.scene_fixtures import metrics_of
from tests.viewer.serving import fetch

pytestmark = pytest.mark.usefixtures("ranks_as_threads")
PAGE = (Path(__file__).parents[1] / "docs/combinations.md").read_text()
SHORT = "--steps 16 --device cpu --eval --max-gaussians 1500"
FIELD = "--steps 16 --device cpu --eval --nerf.batch 2048 --nerf.grid.log2-rows 10"


def cells(heading):
    section = PAGE.split(f"## {heading}")[1].split("##")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return [
        (row[0], column, cell == "yes")
        for row in rows
        for column, cell in zip(header[1:], row[1:], strict=True)
    ]


@pytest.fixture(scope="module")
def train(tiny_scene, tmp_path_factory):
    clip = tmp_path_factory.mktemp("clip") / "scene"
    generate_clip(clip, views=4, width=32, frames=3)

    @functools.cache
    def train(flags, scene=None):
        folder = tmp_path_factory.mktemp("pair")
        words = f"{FIELD if 'nerf' in flags else SHORT} {flags}".split()
        words = [folder / "store" if word == "DIR" else word for word in words]
        scene = scene or (clip if "dynamic" in flags else tiny_scene)
        status = main(["train", *map(str, ["--scene", scene, "--out", folder / "run", *words])])
        return status, folder / "run"

    return train


def test_the_tables_have_every_method():
    for heading in ("Training", "Output"):
        listed = {row for row, _, _ in cells(heading)}
        assert {f"--method {name}" for name in {*_BUILT_IN, "nerf"} - {"auto"}} <= listed


@pytest.mark.parametrize(("row", "column", "works"), cells("Training"))
def test_a_pair_trains_or_is_refused_by_name(train, capsys, row, column, works):
    status, run = train(row if row == column else f"{row} {column}")
    error = capsys.readouterr().err
    if works:
        assert status == 0, error
        assert metrics_of(run)["psnr"] > 8
    else:
        refusal = error.strip().splitlines()[-1]
        assert status == 2 and not list(run.glob("**/*.safetensors"))
        assert row.split()[-1] in refusal
        assert any(word in refusal for word in column.split() if word.startswith("--"))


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
def test_masked_pixels_change_nothing_and_exposure_does(train, masked, column):
    clean, spoiled = (splatkit.load(train(column, scene)[1]) for scene in masked)
    assert torch.equal(clean.sh0, spoiled.sh0)
    exposed = splatkit.load(train(f"{column} --splats.exposure", masked[0])[1])
    assert not torch.equal(clean.sh0, exposed.sh0)


@pytest.mark.parametrize(("row", "column", "works"), cells("Output"))
def test_an_output_is_made_or_refused(train, tmp_path, monkeypatch, capsys, row, column, works):
    command, *name = column.split()
    out, pages = tmp_path / (name[0] if name else "a.ply" if command == "mesh" else "frames"), []
    flags = {
        "export": [out, *["--steps", 2] * (out.suffix == ".skz" and "dynamic" not in row)],
        "render": ["--out", out, "--path", "orbit", "--frames", 2, "--width", 32],
        "mesh": [out, "--min-views", 1, "--min-fragment", 1],
        "view": ["--port", 0],
    }[command]

    def instead_of_a_browser(listener):
        pages.append(fetch(address_of(listener), "/").status)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.delenv("SSH_CONNECTION", raising=False)
    monkeypatch.setattr(view, "open_browser", instead_of_a_browser)
    status = main([command, *map(str, [train(row)[1], *flags])])
    error = capsys.readouterr().err
    assert status == (0 if works else 2), error
    if not works:
        assert "field" in error and not out.exists()
    elif command == "view":
        assert pages in ([200], [302])  # The server's own view has another address.
    elif command == "export" and out.suffix != ".html":
        assert len(splatkit.load(out))
    else:
        assert out.exists()
