"""The small files of a run folder, as version 1 wrote them."""

from pathlib import Path

from splatkit.placements.paged.pointer import Pointer
from splatkit.training.run_folder import TrainedCameras

TESTS = Path(__file__).parent


def test_trained_cameras():
    cameras = TrainedCameras.read(TESTS / "training/data/cameras-v1.json")
    assert list(cameras.positions["a.jpg"]) == [1, 2, 3]


def test_the_checkpoint_of_a_paged_run():
    found = Pointer.read(TESTS / "offload/pointer-v1.safetensors")
    assert (found.run, found.store) == ("0123456789abcdef", Path("/ssd/city"))
