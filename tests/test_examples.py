import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import splatkit

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs an example, and returns the numbers that it prints."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [float(number) for number in re.findall(r"\d+\.?\d*", capsys.readouterr().out)]

    return run


def test_a_disturbed_pose_is_recovered(example, tiny_run):
    *_, before, after = example("01_render.py", tiny_run)
    assert after < before / 4


def test_a_method_from_outside_the_package(example, tiny_scene, tmp_path):
    vivid, count = example("02_new_method.py", tiny_scene, tmp_path)
    model = splatkit.load(tmp_path)
    assert 0 < vivid < count / 2
    assert model.method == "labelled" and model.extras["label"].shape == (count, 1)


def test_a_gsplat_script(example):
    assert example("03_from_gsplat.py")[0] > 25


def test_a_lidar_sweep_meets_the_scene(example, tiny_run, tmp_path):
    returned, beams, distance = example("04_lidar.py", tiny_run, tmp_path / "a.png")
    assert returned > 0.8 * beams and 0.5 < distance < 3 and (tmp_path / "a.png").exists()


def test_a_densification_rule_from_a_paper(example, tiny_scene, tmp_path):
    count, psnr = example("05_densification.py", tiny_scene, tmp_path)
    seeds = splatkit.train(tiny_scene, out=tmp_path / "seeds", eval=True, steps=1)
    assert count < 1.06 * len(seeds) and psnr > 23


def test_a_robot_sees_an_object_slide_by_in_front_of_the_scene(example, tiny_run, tmp_path):
    numbers = example("06_robot_camera.py", tiny_run, tmp_path)
    columns, depths = numbers[::2], numbers[1::2]
    assert columns == sorted(columns) and columns[-1] - columns[0] > 150
    depth, mask = (np.array(Image.open(tmp_path / f"{name}_2.png")) for name in ("depth", "mask"))
    assert np.median(depth[mask]) == pytest.approx(1000 * depths[2], rel=0.01)
    assert np.median(depth[~mask & (depth > 0)]) > 1.5 * np.median(depth[mask])
