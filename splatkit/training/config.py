"""Every setting of a run. The same fields are the flags, the config file and the help."""

import math
import re
from dataclasses import dataclass, field
from typing import Literal

from splatkit.core.errors import InputError
from splatkit.core.limits import check_fields
from splatkit.core.sizes import parse_size
from splatkit.methods.dynamic.settings import DynamicSettings
from splatkit.methods.nerf.settings import NerfSettings
from splatkit.methods.splats.settings import SplatSettings
from splatkit.scenes.options import SceneOptions
from splatkit.training.lm.settings import LmSettings
from splatkit.training.paging import PagingSettings


@dataclass(frozen=True)
class Config:
    scene: str = ""
    """The capture to train on: photos, a video, or any posed layout."""
    eval: bool = False
    """Hold out every 8th photo, or the layout's own test split, and score on those."""
    steps: int = 0
    """The length of the run; the schedule is fitted to it. 0: chosen for the scene and device."""
    effort: float = 1.0
    """Scales the length that is chosen when neither --steps nor --time-limit is given."""
    time_limit: float = 0.0
    """Seconds for seeding and training; the schedule is fitted to them. 0: no limit."""
    downscale: float = 0.0
    """Box-filter photos to round(size / F). 0: chosen for the scene, device and length."""
    max_gaussians: int = 0
    """The most Gaussians to grow. 0: on a CPU 300,000, and on a GPU or with --offload as many as
    the recipe wants and memory holds."""
    seed: int = 0
    """On the CPU, runs with the same seed and --steps repeat bit for bit."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    init: str = ""
    """A model to start from, in place of the scene's points."""
    method: str = "auto"
    """What is learned: splats, elastic, dynamic, surface, reflective, nerf, or
    package.module:Class. auto: dynamic if the frames have times, else splats."""
    optimizer: Literal["adam", "lm"] = "adam"
    """lm grows the scene with Adam and ends with Levenberg-Marquardt; with --init it polishes."""
    batch: int = 1
    """Views in each update. --steps and all intervals count views; rates grow with its root."""
    ranks: int = 1
    """Processes that share the model and the pixels, one a GPU. Leave it out under torchrun."""
    blocks: str = ""
    """Train an aerial survey as this many blocks, or auto, each on its own. --steps and
    --max-gaussians then count for each block."""
    update: str = ""
    """A run of --blocks to change in place: --scene has new photos, which retrain their blocks."""
    rank_timeout: float = 60.0
    """Seconds of silence after which a rank counts as lost, and the others stop."""
    checkpoint_seconds: float = 120.0
    """Seconds between checkpoints, stretched where saving would take over 5% of the run."""
    tensorboard: bool = False
    """Write TensorBoard logs into the run folder."""
    photo_cache: str = ""
    """Memory for decoded photos, such as 4GB. Empty: a quarter of what is free."""
    offload: str = ""
    """A folder on an SSD to keep the Gaussians in, for scenes that memory does not hold."""
    host_memory: str = ""
    """The most memory to use: on the CPU growth stops near it, and --offload pages within it.
    Empty: what is free."""
    gpu_memory: str = ""
    """The same, for a GPU's memory."""
    capture: SceneOptions = field(default_factory=SceneOptions)
    splats: SplatSettings = field(default_factory=SplatSettings)
    lm: LmSettings = field(default_factory=LmSettings)
    nerf: NerfSettings = field(default_factory=NerfSettings)
    dynamic: DynamicSettings = field(default_factory=DynamicSettings)
    paging: PagingSettings = field(default_factory=PagingSettings)

    def __post_init__(self) -> None:
        if self.downscale and not 1 <= self.downscale < math.inf:
            raise InputError("downscale", f"is {self.downscale}", "Choose a factor of 1 or more")
        check_fields(
            self, effort=(0.01, 1000), batch=(1, 1024), ranks=(1, 256), rank_timeout=(1, 1e6)
        )
        if not re.fullmatch(r"(auto|0*[1-9][0-9]{0,4})?", self.blocks):
            raise InputError("blocks", f"is {self.blocks!r}", "Pass a count from 1 up, or auto")
        for name in ("photo_cache", "host_memory", "gpu_memory"):
            self.bytes_of(name)

    def bytes_of(self, name: str) -> int:
        """One of the sizes, or 0 where it is empty."""
        text = getattr(self, name)
        return parse_size(name, text) if text else 0
