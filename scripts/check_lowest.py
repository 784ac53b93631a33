"""Run tests against the lowest version of each package that pyproject.toml allows.

python scripts/check_lowest.py                     the tests that lean on a library
python scripts/check_lowest.py tests/formats -x    or any arguments for pytest

Run it with the oldest Python that we support, since old packages have no wheels for new ones.
The environment is kept in build/lowest. On Linux, PyPI's torch makes that several gigabytes.
"""

import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / "build" / "lowest"
# The extras that have a lower bound and that TESTS use.
EXTRAS = ("exr", "heic", "tensorboard")
TESTS = """
tests/core
tests/formats/test_ply.py tests/formats/test_csv_table.py tests/formats/test_spz.py
tests/formats/test_gltf.py tests/formats/test_tensor_file.py tests/formats/test_dispatch.py
tests/scenes/test_photos.py tests/scenes/test_layouts.py tests/scenes/test_tools.py
tests/scenes/test_damaged_files.py tests/scenes/test_depth.py tests/scenes/test_exposures.py
tests/scenes/sfm/test_video.py tests/scenes/sfm/test_georeference.py tests/scenes/sfm/test_store.py
tests/exporting/test_paths.py tests/exporting/test_survey.py
tests/training/test_config.py tests/training/test_lpips.py
tests/formats/sog/test_reader.py tests/formats/skz tests/scenes/test_lens.py
tests/scenes/sfm/test_triangulation.py tests/training/test_runs.py tests/viewer/test_access.py
"""


def lowest_requirements(project: dict) -> list[str]:
    """The requirements with each `>=` as `==`."""
    extras = (each for name in EXTRAS for each in project["optional-dependencies"][name])
    return [re.sub(r"^([^;>]+)>=", r"\1==", each) for each in (*project["dependencies"], *extras)]


def main() -> int:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    python = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    install = [python, "-m", "pip", "install", "--no-compile", "--editable", ROOT, "pytest"]
    tests = [python, "-m", "pytest", *(sys.argv[1:] or TESTS.split())]
    install += lowest_requirements(project)
    return subprocess.call(install) or subprocess.call(tests, cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
