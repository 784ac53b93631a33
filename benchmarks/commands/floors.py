"""What work cannot cost less than, measured here. Each method gives CPU seconds."""

import os
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import splatkit

# VGG-16's convolutions multiply and add this often for each pixel.
_VGG_PRODUCTS = 305_856
_SIDE = 1024


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(2):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


class Floors:
    def __init__(self, inputs: dict) -> None:
        self._inputs, self._camera, self._written = inputs, splatkit.Camera(*inputs["camera"]), 0
        self._load = cache(splatkit.load)
        self._measure = cache(lambda name, *arguments: _seconds(getattr(self, name)(*arguments)))

    def of(self, formula: str, written: int) -> float:
        self._written = written
        methods = {name: getattr(self, name) for name in vars(Floors) if name[0] != "_"}
        return eval(formula, self._inputs | methods)

    def read(self, path: str) -> float:
        """Every byte of a file or a folder, from the system's cache."""
        return self._measure("_reading", path)

    def write(self) -> float:
        """As many bytes as the case wrote."""
        return self._measure("_writing") * self._written / 2**25

    def fill(self, path: str = "") -> float:
        """A model's rows, once into new memory."""
        return self._measure("_filling", path or self._inputs["ply"])

    def headers(self) -> float:
        return self._inputs["photos"] * self._measure("_opening", False)

    def decode(self, photos: float) -> float:
        return photos * self._measure("_opening", True)

    def draw(self, frames: float, path: str = "", downscale: float = 1) -> float:
        """By the bare rasterizer. Its backward pass counts as two more."""
        return frames * self._measure("_drawing", path or self._inputs["trained"], downscale)

    def vgg(self, photos: int) -> float:
        """Two pictures in two ranges, at the speed of a large float32 matrix product."""
        products = 4 * photos * _VGG_PRODUCTS * self._camera.width * self._camera.height
        return products / _SIDE**3 * self._measure("_multiplying")

    def _reading(self, path: str) -> Callable[[], object]:
        files, block = (
            [*filter(Path.is_file, [Path(path), *Path(path).rglob("*")])],
            bytearray(2**20),
        )

        def read() -> None:
            for name in files:
                with name.open("rb", buffering=0) as file:
                    while file.readinto(block):
                        pass

        return read

    def _writing(self) -> Callable[[], object]:
        content = os.urandom(2**25)

        def write() -> None:
            with tempfile.TemporaryFile() as file:
                file.write(content)

        return write

    def _filling(self, path: str) -> Callable[[], object]:
        columns = self._load(path).columns().values()
        return lambda: [column.numpy().copy() for column in columns]

    def _opening(self, decodes: bool) -> Callable[[], object]:
        def open_photo() -> object:
            with Image.open(self._inputs["photo"]) as image:
                return np.asarray(image) if decodes else image.size

        return open_photo

    def _drawing(self, path: str, downscale: float) -> Callable[[], object]:
        model, camera = self._load(path), self._camera
        camera = camera.resized(round(camera.width / downscale), round(camera.height / downscale))
        return lambda: splatkit.render(model, camera)

    def _multiplying(self) -> Callable[[], object]:
        matrix = torch.rand(1, _SIDE, _SIDE // 32, 32).contiguous(memory_format=torch.channels_last)
        return lambda: torch.conv2d(matrix, torch.ones(_SIDE, _SIDE, 1, 1))
