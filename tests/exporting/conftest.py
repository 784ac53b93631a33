import json
import shutil

import numpy as np
import pytest
from PIL import Image

from splatkit.cli.main import main
from splatkit.core.transforms import merge
from splatkit.formats import read_model, write_model
from splatkit.methods.drawing import SplatRenderer
from splatkit.training.config import Config, write_config
from tests.exporting.worlds import ball, floor, ring
from tests.scenes.captures import OPENGL, ply


@pytest.fixture(scope="session")
def ball_files(tmp_path_factory):
    """The model file of a ball on a floor, and a capture of it with twelve photos."""
    folder = tmp_path_factory.mktemp("ball") / "a ball é"
    model = merge([ball(), floor()])
    write_model(model, folder / "ball.ply")
    (folder / "capture/images").mkdir(parents=True)
    frames = []
    for index, camera in enumerate(ring()):
        name = f"images/photo {index}.png"
        picture = SplatRenderer.of(model).draw(camera).as_bytes().numpy()
        Image.fromarray(picture).save(folder / "capture" / name)
        pose = np.linalg.inv(camera.world_to_camera.numpy()) @ OPENGL
        frames.append({"file_path": name, "transform_matrix": pose.tolist()})
    ply(folder / "capture/points.ply", model.means[::40].double().numpy())
    record = {"fl_x": 110, "w": 96, "h": 72, "ply_file_path": "points.ply", "frames": frames}
    (folder / "capture/transforms.json").write_text(json.dumps(record))
    return folder / "ball.ply", folder / "capture"


@pytest.fixture
def run_folder(ball_files, tmp_path):
    write_model(read_model(ball_files[0]), tmp_path / "run/model.safetensors")
    shutil.copytree(ball_files[1], tmp_path / "capture")
    write_config(Config(scene=str(tmp_path / "capture")), tmp_path / "run/config.toml")
    return tmp_path / "run"


@pytest.fixture
def splatkit(capsys):
    """Runs a command, checks its exit status, and returns what it printed."""

    def run(*arguments, status=0):
        found = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run
