"""What does not need torch does not wait for it."""

import subprocess
import sys

import splatkit
from splatkit.cli.main import COMMANDS, main
from splatkit.scenes.synth import generate_scene
from tests.formats.models import random_model

_WITHOUT_TORCH = """
import sys
from splatkit.cli.main import main

for line in sys.stdin:
    try:
        status = main(line.rstrip("\\n").split("|"))
    except SystemExit as end:
        status = end.code
    print("status", status)
    assert "torch" not in sys.modules, line
"""


def without_torch(commands):
    """What each prints, and its status."""
    lines = "".join("|".join(map(str, words)) + "\n" for words in commands)
    done = subprocess.run(
        [sys.executable, "-c", _WITHOUT_TORCH], input=lines, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_info_says_the_same_without_torch(tmp_path, capsys):
    generate_scene("object", tmp_path / "scene", views=4, width=48, depths=True)
    model, paths = random_model(), [tmp_path / name for name in ("scene", "scene/images", "run")]
    model.up = (0.6, 0.0, 0.8)
    splatkit.save(model, tmp_path / "run/model.safetensors")
    for suffix in ("ply", "compressed.ply", "splat", "spz", "sog", "glb", "skz"):
        paths.append(tmp_path / f"a.{suffix}")
        (splatkit.save if suffix == "skz" else splatkit.export)(model, paths[-1])
    capsys.readouterr()
    for path in paths:
        print("status", main(["info", str(path), "--json"]))
    expected = capsys.readouterr().out
    assert expected.count("status 0") == len(paths)
    assert without_torch(["info", path, "--json"] for path in paths) == expected


def test_help_and_unknown_flags():
    assert without_torch([name, "--help"] for name in COMMANDS).count("status 0") == len(COMMANDS)
    assert without_torch([name, "--none"] for name in COMMANDS).count("status 2") == len(COMMANDS)


def test_a_mistyped_input_is_refused_at_once(tmp_path):
    none = tmp_path / "none"
    commands = [["eval", none], ["view", none], ["fit", "image", none]]
    commands += [["export", none, "a.spz"], ["train", "--scene", none]]
    assert without_torch(commands).count("status 2") == len(commands)
