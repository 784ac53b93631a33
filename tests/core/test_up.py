"""Which way is up in a file that does not say. Python and the page guess on the same cases."""

import functools
import json
import math
import shutil
import subprocess

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import splatkit
from splatkit.core.framing import frame_model
from splatkit.core.resources import resource_folder
from splatkit.core.transforms import merge, move, rotate, scale
from splatkit.scenes.up import up_of
from tests.exporting.worlds import ball, floor
from tests.shared_data import shared_path

IN_THE_PAGE = """
import { openAsBlob } from "node:fs";
import { frameSample, sampleOf } from "./src/core/framing.js";
import { pack } from "./src/formats/pack.js";
import { readTable } from "./src/formats/read.js";
const name = process.argv[1];
const packed = await pack(await readTable({ name, blob: await openAsBlob(name) }), () => {});
console.log(JSON.stringify(frameSample(sampleOf(packed)).up));
"""
TURNS = {
    "z": np.eye(3),
    "y": Rotation.from_euler("x", -90, degrees=True).as_matrix(),
    "roughly -y": Rotation.from_euler("xz", [70, 10], degrees=True).as_matrix(),
    "any": Rotation.from_euler("xyz", [140, 25, 60], degrees=True).as_matrix(),
}


def in_python(path):
    return frame_model(splatkit.load(path)).up


def in_the_page(path):
    node = shutil.which("node")
    if not node or not (resource_folder("viewer") / "node_modules").is_dir():
        pytest.skip("needs Node.js, and `npm ci` in viewer/")
    command = [node, "--input-type=module", "--eval", IN_THE_PAGE, str(path)]
    return np.array(json.loads(subprocess.check_output(command, cwd=resource_folder("viewer"))))


@functools.cache
def world(name):
    wall = rotate(floor(3, 24), [[0, 0, 1], [0, 1, 0], [-1, 0, 0]])
    parts = {
        "object": [ball(1500), floor(6, 40)],
        "corner": [ball(1500), floor(6, 40), move(wall, [6, 0, 3])],
        "town": [
            floor(20, 50),
            *(move(ball(200), [x, x % 7 * 4 - 12, 0]) for x in range(-15, 16, 5)),
        ],
    }
    return scale(merge(parts[name]), 0.1)


@pytest.fixture(params=[in_python, in_the_page])
def guess(request):
    return request.param


@pytest.mark.parametrize(
    ("name", "turn"), [*(("object", turn) for turn in TURNS), ("corner", "y"), ("town", "any")]
)
def test_the_ground_is_found(guess, name, turn, tmp_path):
    splatkit.save(rotate(world(name), TURNS[turn]), tmp_path / "a.ply")
    assert guess(tmp_path / "a.ply") @ TURNS[turn][:, 2] > math.cos(math.radians(2))


@pytest.mark.parametrize("suffix", [".ply", ".spz", ".skz"])
def test_a_file_that_says_is_believed(guess, suffix, tmp_path):
    model = world("object")[::20]
    model.up = (0.6, 0.0, -0.8)
    splatkit.save(model, tmp_path / f"a{suffix}")
    assert guess(tmp_path / f"a{suffix}") == pytest.approx(model.up)


@pytest.mark.parametrize(("suffix", "up"), [(".ply", [0, -1, 0]), (".spz", [0, 1, 0])])
def test_without_ground_the_formats_custom_holds(guess, suffix, up, tmp_path):
    """A flat side is no ground."""
    side = rotate(floor(0.7, 16), Rotation.from_euler("y", 80, degrees=True).as_matrix())
    splatkit.save(merge([ball(2000), move(side, [-1, 0, 1])]), tmp_path / f"a{suffix}")
    assert guess(tmp_path / f"a{suffix}").tolist() == up


@pytest.mark.parametrize(
    ("name", "up"),
    [
        ("formats/samples/scaniverse-camera.v2.spz", (0, 1, 0)),
        ("formats/samples/guitar.compressed.ply", (0, -1, 0)),
        ("formats/playbot/playbot.v4.spz", (0, -1, 0)),
        ("models/bonsai-120k.ply", None),
    ],
)
def test_real_models(guess, name, up):
    """Both SPZ are unmarked. Only the first has y up, as the specification asks."""
    if up is None:
        up = up_of(splatkit.load_scene(shared_path("data/bonsai")))
    assert guess(shared_path(name).resolve()) @ up > math.cos(math.radians(6))
