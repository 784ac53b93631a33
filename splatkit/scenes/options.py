"""What a user may say about a capture. Every layout loads with the defaults."""

import math
import re
from dataclasses import dataclass
from typing import Literal, get_args

from splatkit.core.errors import InputError

Meaning = Literal["ignore", "empty", "off"]
LensKind = Literal["auto", "pinhole", "fisheye", "equirectangular"]


@dataclass(frozen=True)
class SceneOptions:
    """How a capture is read. Folders and files are relative to the scene, or absolute."""

    sparse_model: str = ""
    """The COLMAP model to use, such as sparse/1. Empty: the one with the most photos."""

    images: str = ""
    """The folder of photos, such as images_4. Empty: the one that belongs to the cameras."""

    lens: LensKind = "auto"
    """What photos or a video without cameras were taken with. With pinhole, posed fisheye photos
    too are cut to the middle that one pinhole sees."""

    masks: str = ""
    """The folder of masks. Empty: the masks that the layout names, or masks/."""

    mask_meaning: Meaning = "ignore"
    """What black in a mask means: pixels to ignore, empty space, or nothing at all."""

    invert_masks: bool = False
    """Swap black and white in masks."""

    mask_solve: bool = True
    """Solve cameras from the white of the masks alone."""

    mask_still: bool = True
    """Find and leave out what stands still in the picture: the tripod or operator under a
    panorama, the black around a fisheye's circle, the backdrop of a turntable."""

    alpha_meaning: Meaning = "empty"
    """What transparency in a photo means: pixels to ignore, empty space, or nothing at all."""

    depths: str = "checked"
    """The folder of depth maps. checked: the capture's own, in the unit that fits its cameras, if
    one does. auto: its own as they are. off, or empty: no depth."""

    depth_scale: float = 0.0
    """Scene units per stored depth value. 0: the layout's, else 0.001 (1 for floats)."""

    points: str = ""
    """A PLY point cloud to seed from. Empty: the capture's own points."""

    max_points: int = 0
    """Thin the seed points to this many. 0: keep a solve's points, and 2,000,000 of a PLY's."""

    test_every: int = 0
    """Where the layout has no split of its own, hold out every Nth photo by name. 0: every 8th."""

    test_by: Literal["camera", "photo"] = "camera"
    """Whether a rig of standing cameras holds out whole cameras, or single photos like any other
    capture."""

    test_camera: str = ""
    """Which of a rig's standing cameras --eval holds out, by the name of its video or folder, such
    as cam05. Empty: the layout's choice, or the first."""

    clip: bool = False
    """Read a video as a clip: all its frames, up to 600, with their times. --method dynamic turns
    this on. Otherwise a video is a still scene, of which sharp frames are picked."""

    frames: str = ""
    """The frames of a video or a clip to use, counted from 0: 30:90 is from 30 to 89, and 30:90:2
    every second of those. Empty: all."""

    seed_from_test: bool = False
    """Let held-out photos help to make the seed points, which flatters the scores."""

    downscale_from: Literal["photo", "camera"] = "photo"
    """The size that --downscale divides: the photo's, or the one that its camera was solved at.
    By the camera's, photos that are reduced already are not reduced twice."""

    solve: bool = False
    """Solve the cameras anew, though the capture brings poses."""

    control_points: str = ""
    """A file of ground control points in OpenDroneMap's form, or off. Empty: any gcp_list.txt."""

    reader_version: int = 2
    """1 keeps the photos, cameras and split that release 0.1 found, as its runs need."""

    @property
    def reads_depth(self) -> bool:
        return self.depths not in ("", "off")

    @property
    def frame_range(self) -> slice:
        """`frames`, with a start."""
        match = re.fullmatch(
            r"([0-9]{0,9}):([0-9]{0,9})(?::([1-9][0-9]{0,8}))?", self.frames or ":"
        )
        first, stop, step = (int(n) if n else None for n in (match.groups() if match else "000"))
        if stop is not None and stop <= (first or 0):
            raise InputError(
                "frames", f"is {self.frames!r}", "Use a range such as 30:90 or 30:90:2"
            )
        return slice(first or 0, stop, step)

    def __post_init__(self) -> None:
        _ = self.frame_range
        if self.reader_version not in (1, 2):
            raise InputError("reader_version", f"is {self.reader_version}", "Use 1 or 2")
        for name in ("mask_meaning", "alpha_meaning"):
            if getattr(self, name) not in get_args(Meaning):
                raise InputError(name, f"is {getattr(self, name)!r}", "Use ignore, empty or off")
        if self.lens not in get_args(LensKind):
            raise InputError("lens", f"is {self.lens!r}", f"Use {', '.join(get_args(LensKind))}")
        for name in ("test_by", "downscale_from"):
            if getattr(self, name) not in ("camera", "photo"):
                raise InputError(name, f"is {getattr(self, name)!r}", "Use camera or photo")
        for name in ("depth_scale", "max_points", "test_every"):
            if not 0 <= getattr(self, name) < math.inf:
                raise InputError(name, f"is {getattr(self, name)}", "Use a positive number, or 0")
