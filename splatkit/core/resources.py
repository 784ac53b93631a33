"""Finding what ships with the package: its folders of kernels and presets, and its programs."""

import os
import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def resource_folder(name: str) -> Path:
    """The repository's top-level folder `name`, or its copy inside an installed package."""
    installed = _PACKAGE / "_resources" / name
    return installed if installed.is_dir() else _PACKAGE.parent / name


def own_program(module: str, *words: object) -> tuple[list[str], dict[str, str]]:
    """The command and the environment of a process that imports from where this one does.

    A plain `python -m` would prefer a json.py or a splatkit/ in the current folder.
    """
    places = os.pathsep.join(map(str, sys.path))
    command = [sys.executable, "-P", "-m", module, *map(str, words)]
    return command, os.environ | {"PYTHONPATH": places}
