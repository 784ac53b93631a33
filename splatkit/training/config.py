"""Every setting of a run. The same fields are the flags, the help and the config files."""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from splatkit.core.errors import InputError
from splatkit.core.files import write_text
from splatkit.core.limits import check_fields
from splatkit.core.resources import resource_folder
from splatkit.core.sizes import parse_size
from splatkit.methods.nerf.settings import NerfSettings
from splatkit.methods.settings import RELEASE_REFLECTIONS, DynamicSettings, SplatSettings
from splatkit.placements.paged.settings import PagingSettings
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.text import read_text

_COUNT = (1, math.inf)


@dataclass(frozen=True)
class LmSettings:
    """The joint solver of --optimizer lm. Changing any of these settings selects it."""

    joint: bool = False
    """Solve for all Gaussians at once on many photos, as 3DGS-LM does, once Adam has grown the
    scene. It is slower than the default, which solves each Gaussian on each photo."""
    start: float = 0.0
    """The share of the run that Adam takes, if more than until growth ends."""
    iterations: int = 0
    """These take the place of the remaining steps. 0: as many as take under half of their time."""
    views: int = 32
    """Photos in each subset."""
    subsets: int = 1
    """Subsets in each iteration. Each is solved alone, and the updates are merged."""
    solver_steps: int = 2
    """The most steps of conjugate gradients for one subset."""
    damping: float = 0.5
    """The least, in units of the diagonal. It rises after a step that was too long."""
    momentum: float = 0.5
    """The share of each step that the next one repeats."""
    cache: str = ""
    """Memory for what the products can reuse, such as 2GB. Empty: a sixth of the peak so far."""

    def __post_init__(self) -> None:
        counts = dict.fromkeys(("views", "subsets", "solver_steps"), _COUNT)
        check_fields(self, start=(0, 0.99), damping=(1e-4, 1e4), momentum=(0, 0.99), **counts)
        self.cache_bytes()

    def cache_bytes(self) -> int | None:
        return parse_size("cache", self.cache) if self.cache else None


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
    """Seconds for seeding and training; the schedule is fitted to them. Training gets at least
    half. 0: no limit."""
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
    """lm is Levenberg-Marquardt: curvature shapes each Gaussian's step, which pays with the
    preset classic, and not with the default. It trains plain splats only; --init polishes."""
    batch: int = 1
    """Views in each update. --steps and all intervals count views; rates grow with its root."""
    ranks: int = 1
    """Processes that share the model and the pixels, one a GPU. Leave it out under torchrun."""
    blocks: str = ""
    """Train an aerial survey as this many blocks, or auto, each on its own. --steps and
    --max-gaussians then count for each block."""
    trim_blocks: bool = True
    """Keep of a finished block only what the model needs. Off: each stays a whole run, and
    splats merge without fading at the borders."""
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


VERSION = 1
# Each setting that release 0.1 did not store, with the value under which its runs trained.
RELEASE_VALUES = {
    "trim_blocks": False,
    "lm": {"joint": True},
    "splats": {
        "local_tone": False,
        "bundle_adjust": False,
        "vignette": False,
        "ignore_passers": False,
        "correction_rate": 0.15,
        "correction_caution": 0.0,
        "find_sky": False,
        "clear_floaters": False,
        "stereo_seeds": 0.0,
        "squared_weight": 0.0,
        "safe_visits": 0.0,
        "dropout": 0.0,
        "reflections": RELEASE_REFLECTIONS,
        "rates": {"means_reach": 0.0, "cool_from": 0.5, "beta1": 0.9, "beta2": 0.999},
        "growth": {
            "catch_up": False,
            "views_power": 1.0,
            "opacity_power": 0.0,
            "split_offset": 0.75,
            "split_opacity": 0.8,
        },
    },
    "dynamic": {"prune_limit": 1.0, "prune_from": 0.07},
    "capture": {
        "test_by": "photo",
        "seed_from_test": True,
        "downscale_from": "photo",
        "lens": "pinhole",
        "mask_solve": False,
        "mask_still": False,
        "reader_version": 1,
    },
}
_LARGEST_FILE = 1_000_000
_BARE_VALUE = re.compile(r"^(\s*[\w.-]+\s*=\s*)([\w.+-]+)(?=[ \t]*(?:#|$))", re.MULTILINE)
Settings = TypeVar("Settings")


def preset_names() -> list[str]:
    return sorted(path.stem for path in resource_folder("configs").glob("*.toml"))


def read_config(source: str | os.PathLike[str], base: Config) -> Config:
    """`base` with the settings of a preset or a file laid over it."""
    name = os.fspath(source)
    is_preset = isinstance(source, str) and name in preset_names()
    path = resource_folder("configs") / f"{name}.toml" if is_preset else Path(name)
    if not path.is_file():
        remedy = f"Pass a TOML file or one of {', '.join(preset_names())}"
        raise InputError(name, "is neither a preset nor a file", remedy)
    if path.stat().st_size > _LARGEST_FILE:
        raise InputError(path, "is too large for a config file", "Pass a run's config.toml")
    text = read_text(path)
    try:
        values = _parse(text)
    except (ValueError, RecursionError) as error:
        remedy = "Correct it; text needs quotes, and a Windows path single ones"
        raise InputError(path, f"is not valid TOML: {error}", remedy) from error
    if (version := values.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        cause = f"has version {version!r}, and this splatkit reads version {VERSION}"
        raise InputError(path, cause, "Upgrade splatkit")
    try:
        return with_changes(base, values)
    except InputError as error:
        raise InputError(path, f"{error.subject} {error.cause}", error.remedy) from error


def read_stored_config(path: Path) -> Config:
    """The settings that a run began with, which no later default may change."""
    return read_config(path, with_changes(Config(), RELEASE_VALUES))


def write_config(config: Config, path: Path) -> None:
    import tomli_w

    text = tomli_w.dumps({"version": VERSION} | dataclasses.asdict(config))
    # A path that is not valid Unicode cannot be TOML; --scene then gives it again.
    write_text(path, text.encode("utf-8", "replace").decode())


def with_changes(settings: Settings, changes: Mapping[str, Any], prefix: str = "") -> Settings:
    """A copy of a settings dataclass. A nested one takes a mapping, or a whole new instance."""
    current, changed = vars(settings), {}
    for given, value in changes.items():
        name = given.replace("-", "_")
        if name not in current:
            near = difflib.get_close_matches(name, current, 1)
            remedy = f"Use {near[0]} if that was meant" if near else f"Use {', '.join(current)}"
            raise InputError(prefix + given, "is not a setting", remedy)
        changed[name] = _converted(prefix + name, value, current[name])
    return type(settings)(**(current | changed))


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        # Values such as .5, 5., 007 or True are plain in meaning but not TOML. Quoted, they are.
        return tomllib.loads(_BARE_VALUE.sub(r'\1"\2"', text.replace("\N{NO-BREAK SPACE}", " ")))


def _converted(name: str, value: Any, like: Any) -> Any:
    """`value` in the type of `like`. Numbers may be quoted, and whole ones written as 7e3."""
    if dataclasses.is_dataclass(like):
        if isinstance(value, Mapping):
            return with_changes(like, value, f"{name}.")
        if isinstance(value, type(like)):
            return value
        raise InputError(name, f"is {value!r:.60}", "Give it as a table of settings")
    if isinstance(like, tuple):
        if isinstance(value, list | tuple) and len(value) == len(like):
            return tuple(_converted(name, item, like[0]) for item in value)
        raise InputError(name, f"is {value!r:.60}", f"Give a list of {len(like)} numbers")
    if isinstance(like, bool):
        if str(value).lower() in ("true", "false"):
            return str(value).lower() == "true"
        raise InputError(name, f"is {value!r:.60}", "Use true or false")
    if name == "blocks" and type(value) is int:  # A count, or the word auto.
        return str(value)
    if isinstance(like, str):
        if isinstance(value, str | os.PathLike) and "\0" not in str(value):
            return os.fspath(value)
        raise InputError(name, f"is {value!r:.60}", "Give it as text, in quotes")
    return _number(name, value, whole=isinstance(like, int))


def _number(name: str, value: Any, whole: bool) -> int | float:
    try:
        if isinstance(value, bool) or (whole and not float(value).is_integer()):
            raise ValueError
        return (value if isinstance(value, int) else int(float(value))) if whole else float(value)
    except (TypeError, ValueError, OverflowError):
        remedy = "Use a whole number" if whole else "Use a number, with a point for decimals"
        raise InputError(name, f"is {value!r:.60}", remedy) from None
