"""One posed photo, read on demand."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.photo import Photo
from splatkit.scenes.capture import Split
from splatkit.scenes.source import PhotoSource


@dataclass(frozen=True, eq=False)
class View:
    """A photo and the pinhole camera that took it.

    Attributes:
        name: A relative path with forward slashes, unique in the scene.
        camera: At the size that the photo trains at, in the coordinates of the list that holds it.
        split: `val` views neither train nor test when views are held out.
        time: When it was taken, where the layout says.
        capture: Counts the captures of a scene that joins several.
        reduced: How much of a downscale the photo's file has had already.
    """

    name: str
    camera: Camera
    source: PhotoSource = field(repr=False)
    split: Split = "train"
    time: float | None = None
    capture: int = 0
    reduced: float = 1.0

    @property
    def path(self) -> Path:
        return self.source.photo.path

    @property
    def image(self) -> Tensor:
        """[H, W, 3] from 0 to 1, over black where it is transparent. Each use reads it anew."""
        return self.read().rgb / 255

    @property
    def nbytes(self) -> int:
        """The size of what `read` returns."""
        return self.source.bytes_per_pixel * self.camera.width * self.camera.height

    def read(self) -> Photo:
        """Decode the photo at the camera's size. Raises InputError where that fails."""
        return self.source.read((self.camera.width, self.camera.height))
