"""The recipe of splat training. The defaults are the default recipe; presets are in `configs/`."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from splatkit.core.errors import InputError
from splatkit.core.limits import check_fields

NormalAxes = Literal["right-up-back", "left-up-back", "right-down-forward"]


@dataclass(frozen=True)
class SurfaceSettings:
    """The losses that shape 2D Gaussians, in the methods surface and reflective."""

    normal_weight: float = 0.04
    """The weight of the disagreement between the surfels' normals and those of their depth map."""
    distortion_weight: float = 0.0
    """The weight of the spread of relative depth along each ray."""
    start: float = 0.05
    """The share of the run after which those two count."""
    normals: str = ""
    """A folder of normal maps that are named as the photos are, relative to the scene or absolute.
    Empty: no normal priors."""
    normal_axes: NormalAxes = "right-up-back"
    """Where the red, green and blue of those maps point, as the camera sees it."""
    prior_weight: float = 0.01
    """The weight of the disagreement with those maps."""

    def __post_init__(self) -> None:
        check_fields(self, start=(0, 1))


@dataclass(frozen=True)
class ReflectionSettings:
    """The environment and the highlights of the method reflective, and their schedule."""

    start: float = 0.075
    """The share of the run after which reflections are traced."""
    initial_blend: float = 0.2
    """Every surfel's blend weight at that point. From a much lower one, the weights die out before
    the environment has learned anything to reflect."""
    environment_share: float = 0.25
    """The environment's final count of Gaussians, as a share of the base's budget."""
    propagation_interval: int = 300
    """Steps between rounds that spread reflective surfels over their neighbours; 0 for none."""
    propagation_end: float = 0.45
    """The share of the run after which those stop, and the surface losses fall to a tenth."""
    lights: int = 32
    """How many distant lights are learned for the highlights of rough surfaces; 0 for none."""
    dilation: float = 0.1
    """The variance of the low-pass filter, in square pixels. A pixel's own is about 0.1. Standard
    renderers have 0.3, which is too wide for a glint."""
    detach_rays: bool = False
    """Pass no gradient from reflections to depth and normals. This is for comparison only."""

    def __post_init__(self) -> None:
        shares = dict.fromkeys(("start", "propagation_end"), (0, 1))
        check_fields(
            self,
            environment_share=(0.001, 100),
            initial_blend=(0.001, 0.9),
            lights=(0, 256),
            dilation=(0.01, 0.3),
            **shares,
        )


# What a resumed run of release 0.1 has, whatever its method.
RELEASE_REFLECTIONS: dict[str, Any] = {"initial_blend": 0.01, "lights": 0, "dilation": 0.3}
_SHARE = (0, 1)
_POSITIVE_COUNT = (1, math.inf)


@dataclass(frozen=True)
class Rates:
    """Adam's learning rates at the start of the run, how they fall, and its betas."""

    means: float = 7e-4
    """In units of the scene's extent."""
    means_reach: float = 5.0
    """That extent counts for at most this many times the usual distance from a point to the nearest
    camera, or a long walk would shake what it passes. 0: no limit."""
    log_scales: float = 4e-2
    """Of the logarithms of the sizes."""
    quaternions: float = 7e-3
    """Of the rotations."""
    opacity_logits: float = 5e-2
    """Of the opacities, as logits."""
    sh0: float = 5e-3
    """Of the base colours."""
    sh_rest: float = 2e-3
    """Of the view-dependent colour."""
    sh_rest_photos: int = 50
    """With fewer photos than this, the rate of sh_rest falls in proportion, or it would overfit."""
    means_decay: float = 0.03
    """The share of the means' rate that is left at the end. It falls exponentially."""
    final_share: float = 0.015
    """The share of the other rates that is left at the end."""
    cool_from: float = 0.62
    """The share of the run after which those fall, evenly."""
    beta1: float = 0.87
    """The decay of Adam's first moment."""
    beta2: float = 0.988
    """Well below the usual 0.999, under which new Gaussians overshoot for a thousand steps."""

    def __post_init__(self) -> None:
        # The closed forms for rows out of view need momentum to die out within these betas.
        betas = {"beta1": (0.5, 0.9), "beta2": (0.97, 0.9999)}
        check_fields(self, means_decay=_SHARE, final_share=_SHARE, cool_from=(0, 0.99), **betas)

    @property
    def betas(self) -> tuple[float, float]:
        return self.beta1, self.beta2


@dataclass(frozen=True)
class GrowthSettings:
    """Densification and pruning: how Gaussians are added and removed."""

    strategy: Literal["budget", "classic", "mcmc", "none"] = "budget"
    """budget splits the Gaussians that fit worst, up to a count; classic clones and splits above a
    threshold; mcmc moves dead Gaussians onto live ones."""
    density: float = 58.0
    """budget: the final count, divided by the square root of the training photos' pixels. Past
    4,000 steps, the count also grows with the square root of the run's length."""
    catch_up: bool = True
    """budget: let a round add more than 40%, where the seeds are too few to reach it otherwise."""
    views_power: float = 0.5
    """budget: a Gaussian's summed gradient is divided by its count of views to this power."""
    opacity_power: float = 0.55
    """budget: and multiplied by its opacity to this power."""
    split_offset: float = 0.88
    """budget: how far the halves of a Gaussian stand from its centre, in standard deviations."""
    split_opacity: float = 0.65
    """budget: the share of its opacity that each half has."""
    warm_up: int = 0
    """Steps before densification begins."""
    interval: int = 70
    """Steps between rounds of densification."""
    end: float = 0.48
    """The share of the run after which the Gaussians stay as they are."""
    min_opacity: float = 0.01
    """Gaussians that are fainter are removed, or moved."""
    clearance: float = 5.0
    """Each round limits scales to the distance to the nearest camera over this. 0, the default with
    --init, sets no limit. Surfels and clips have none."""
    absolute_gradients: bool = True
    """Judge Gaussians by the sum of each pixel's absolute gradient (AbsGS)."""
    gradient_threshold: float = 2e-4
    """classic: the mean screen-space gradient from which a Gaussian grows."""
    reset_interval: int = 3000
    """classic: steps between resets of the opacities; 0 for none."""
    noise: float = 5e5
    """mcmc: the strength of the random walk of faint Gaussians."""

    def __post_init__(self) -> None:
        shares = dict.fromkeys(("end", "views_power", "opacity_power"), _SHARE)
        split = {"split_offset": (0, 3), "split_opacity": (0.1, 0.99)}
        check_fields(self, interval=_POSITIVE_COUNT, min_opacity=(1e-6, 0.5), **shares, **split)


@dataclass(frozen=True)
class SplatSettings:
    """What is learned, and how."""

    sh_degree: int = 3
    """The highest degree of view-dependent colour, 0 to 3."""
    sh_interval: int = 25
    """Steps between rises of the degree in use; 0 uses all from the start."""
    antialiased: bool = False
    """Compensate opacity for the screen-space blur. Viewers must then draw the scene likewise."""
    background: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """Red, green and blue, 0 to 1."""
    solid: bool = True
    """Train against random backgrounds, so that surfaces end opaque. A --splats.background other
    than black turns this off."""
    ssim_weight: float = 0.4
    """The share of 1 - SSIM in the loss; the rest is L1."""
    squared_weight: float = 2.0
    """The weight of the mean squared error, which is added to those two."""
    initial_opacity: float = 0.2
    """That of the capture's points as seeds."""
    initial_scale: float = 0.43
    """A seed's size, in units of the distance to its neighbours."""
    opacity_penalty: float = 0.002
    """The weight of the mean opacity in the loss."""
    scale_penalty: float = 0.0
    """The weight of the mean scale, in units of the scene's extent, in the loss."""
    penalize_unseen: bool = False
    """Apply both penalties to Gaussians out of view too. In a large scene, they then fade before
    their first photo. --offload turns this off."""
    safe_visits: float = 6.0
    """A run may visit each photo this many times the number of photos. A longer one would overfit
    them, so it gets fewer Gaussians, a higher opacity penalty and a lower sh_rest. 0: no limit."""
    dropout: float = 0.22
    """Such a run also leaves random Gaussians out of each step: up to this share of them."""
    exposure: bool = True
    """Learn each photo's appearance (exposure and colour balance), and leave the scene neutral."""
    local_tone: bool = True
    """With exposure, also learn a coarse bilateral grid for photos that a phone has tone-mapped."""
    vignette: bool = True
    """Learn how each lens darkens towards the corners, and leave that out of the scene."""
    refine_poses: bool = True
    """Learn a correction to each camera's pose. The run folder gets poses.json."""
    bundle_adjust: bool = True
    """With refine_poses, first adjust poses and focal length where the photos contradict them."""
    correction_rate: float = 1.0
    """The share of a photo's fitted error that one visit corrects, at the start of the run."""
    correction_caution: float = 1.0
    """Scales the evidence that a photo's corrections need. 0 makes even the smallest, and also
    takes out of the scene the exposure that follows the viewpoint."""
    ignore_passers: bool = True
    """Find people, cars and shadows that only some photos show, and leave them out."""
    sky: bool = False
    """Start with a distant dome of Gaussians, so that the sky is not painted by floaters."""
    find_sky: bool = True
    """Look for a sky in the photos, and start with such a dome if there is one."""
    stereo_seeds: float = 9.0
    """Seeds on the surfaces that stereo or depth maps show, as a count divided by the square root
    of the training photos' pixels. 0 starts from the capture's points alone."""
    clear_floaters: bool = True
    """Each round removes wide Gaussians from space that stereo shows to be empty, and keeps those
    of a survey from growing past its rim. A --splats.growth.clearance of 0 turns this off too."""
    depth_weight: float = 0.5
    """The weight of the relative depth error, where --capture.depths gives depth maps."""
    smoothness: float = 0.0
    """0 to 1: how strongly neighbours are made alike after growth, for smaller SOG files."""
    rates: Rates = field(default_factory=Rates)
    growth: GrowthSettings = field(default_factory=GrowthSettings)
    surface: SurfaceSettings = field(default_factory=SurfaceSettings)
    reflections: ReflectionSettings = field(default_factory=ReflectionSettings)

    def __post_init__(self) -> None:
        check_fields(
            self,
            sh_degree=(0, 3),
            background=_SHARE,
            ssim_weight=_SHARE,
            dropout=(0, 0.9),
            correction_rate=_SHARE,
            smoothness=_SHARE,
            initial_opacity=(0.004, 0.999),
            initial_scale=(1e-3, 1e3),
        )

    def caution(self, photos: int, steps: int) -> float:
        """How many times longer a run is than its photos bear, and at least 1."""
        safe_steps = self.safe_visits * photos**2
        return max(1.0, steps / safe_steps) if safe_steps else 1.0

    def refuse_unread(self, read: tuple[str, ...], method: str) -> None:
        """Refuse settings of other methods, which this one would ignore."""
        for group, owners in (("surface", "surface or reflective"), ("reflections", "reflective")):
            own = getattr(self, group)
            untouched = type(own)(), ReflectionSettings(**RELEASE_REFLECTIONS)
            if group not in read and own not in untouched:
                cause = f"are not settings of the method {method}"
                raise InputError(f"--splats.{group}.*", cause, f"Use --method {owners}")


# The changes to SplatSettings that train on the photos and poses as they are.
WITHOUT_CORRECTIONS = {
    "exposure": False,
    "vignette": False,
    "refine_poses": False,
    "ignore_passers": False,
}


@dataclass(frozen=True)
class DynamicSettings:
    """For scenes that move."""

    model: Literal["lite", "full"] = "lite"
    """lite blends colours; full blends features, which a small network turns into colours that
    change with the view and the time. Other viewers draw only a full model's base colours."""
    guided: bool = True
    """Add Gaussians where the training views' error is large."""
    prune: float = 0.8
    """The share of the Gaussians that is removed after growth: those of least worth."""
    prune_limit: float = 0.35
    """Fewer are removed where they would hold more than this share of all that the Gaussians do
    for the pictures, as in one camera's clip. 1: no limit."""
    prune_from: float = 0.17
    """The share of the run after growth in which their worth is measured before the first go."""
    masks: bool = True
    """Record which Gaussians show in each stretch of frames, and draw only those."""

    def __post_init__(self) -> None:
        check_fields(self, prune=(0, 0.99), prune_limit=_SHARE, prune_from=(0, 0.5))
