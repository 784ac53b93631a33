import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from splatkit.core.errors import InputError
from splatkit.kernels.cuda.gpu import GpuDriver
from tests.kernels.cuda.drivers import Work, needs_a_stand_in, needs_gpu


@needs_a_stand_in
@pytest.mark.parametrize("name", ["gpu_scenarios.py", "run_scenarios.py"])
def test_against_a_stand_in_driver_library(name):
    scenarios = Path(__file__).with_name(name)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", scenarios],
        cwd=scenarios.parents[3],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="no NVIDIA GPU"):
        GpuDriver("cuda")


@needs_gpu
@pytest.mark.parametrize("captured", [False, True])
def test_every_gpu_on_a_side_stream_from_a_new_thread(captured):
    def works(driver):
        with torch.cuda.stream(torch.cuda.Stream(driver.device)):
            work = Work(driver, 3_000_000, driver.device)
            (driver.capture(work) if captured else work)()
            return work.is_done()

    for index in range(torch.cuda.device_count()):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(works, GpuDriver(f"cuda:{index}")).result()
