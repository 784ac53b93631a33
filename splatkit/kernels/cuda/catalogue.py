"""The rasterizer's CUDA kernels, and how each is specialised."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from splatkit.core.harmonics import MAX_SH_DEGREE
from splatkit.kernels.arguments import constant
from splatkit.kernels.cuda.driver import Kernel
from splatkit.kernels.cuda.families import families
from splatkit.kernels.cuda.grids import pixels_per_lane, projection_variants, specialised

ADAM = Kernel("adam.cu", "adam")
FIND_SPANS = Kernel("spans.cu", "find_spans")
PERTURB = Kernel("perturb.cu", "perturb")
MEASURE_LOSS = Kernel("loss.cu", "measure_loss")
DIFFERENTIATE_LOSS = Kernel("loss.cu", "differentiate_loss")
PLAY = Kernel("playback.cu", "play")

# What splats are sorted into, as a width and a height: for `blend`, and for `play`.
TILE = constant("TILE_SIZE"), constant("TILE_SIZE")
REGION = constant("REGION_WIDTH"), constant("REGION_HEIGHT")


class Binning(NamedTuple):
    count_pairs: Kernel
    allocate_lists: Kernel
    emit_pairs: Kernel
    sort_runs: Kernel
    merge_long_lists: Kernel
    merge_runs: Kernel


@cache
def binning(tile: tuple[int, int], is_batched: bool = False) -> Binning:
    defines = ("BIN_WIDTH", tile[0]), ("BIN_HEIGHT", tile[1])
    sources = 3 * ["binning.cu"] + 3 * ["sorting.cu"]
    kernels = [Kernel(*each, defines) for each in zip(sources, Binning._fields, strict=True)]
    return Binning(*(specialised(kernel, is_batched) for kernel in kernels))


def project(sh_degree: int) -> Kernel:
    return Kernel("projection.cu", "project", (("SH_DEGREE", sh_degree),))


def project_backward(sh_degree: int) -> Kernel:
    return Kernel("projection.cu", "project_backward", (("SH_DEGREE", sh_degree),))


def project_tangent(sh_degree: int) -> Kernel:
    return Kernel("project_jacobian.cu", "project_tangent", (("SH_DEGREE", sh_degree),))


def project_curvature(sh_degree: int) -> Kernel:
    return Kernel("project_jacobian.cu", "project_curvature", (("SH_DEGREE", sh_degree),))


def update(sh_degree: int) -> Kernel:
    return Kernel("update.cu", "update", (("SH_DEGREE", sh_degree),))


def blend(features: int, with_depth: bool, median: bool) -> Kernel:
    defines = (*_channel_defines(features, with_depth), ("MEDIAN", int(median)))
    return Kernel("blend.cu", "blend", defines)


def blend_backward(features: int, with_depth: bool, absolute: bool) -> Kernel:
    defines = (*_channel_defines(features, with_depth), ("WITH_ABSOLUTE", int(absolute)))
    return Kernel("blend_backward.cu", "blend_backward", defines)


def clear_gradients(features: int, with_depth: bool, absolute: bool) -> Kernel:
    return replace(blend_backward(features, with_depth, absolute), name="clear_gradients")


def blend_tangent() -> Kernel:
    return Kernel("blend_jacobian.cu", "blend_tangent", _channel_defines(3, False))


def blend_curvature() -> Kernel:
    return Kernel("blend_jacobian.cu", "blend_curvature", _channel_defines(3, False))


def representative_kernels() -> list[Kernel]:
    """Every kernel, in the specialisations that training and rendering use and a few others."""
    kernels = [value for value in globals().values() if isinstance(value, Kernel)]
    kernels += [blend_tangent(), blend_curvature()]
    kernels += [*binning(TILE), *binning(REGION)]
    for degree in (0, MAX_SH_DEGREE):
        kernels += [project_tangent(degree), project_curvature(degree)]
    for degree in range(MAX_SH_DEGREE + 1):
        kernels += [project(degree), project_backward(degree), update(degree)]
    for channels in (
        (3, False, False),
        (3, False, True),
        (3, True, True),
        (0, True, False),
        (32, True, False),
    ):
        kernels += [blend(*channels), blend_backward(*channels), clear_gradients(*channels)]
    kernels += projection_variants(project(MAX_SH_DEGREE))
    kernels += projection_variants(project_backward(MAX_SH_DEGREE))
    kernels += [*binning(TILE, True), *binning(REGION, True)]
    for kernel in (blend(3, True, False), blend_backward(3, True, False), PLAY):
        kernels.append(specialised(kernel, True))
    return kernels + [each for family in families() for each in family.representative_kernels()]


def _channel_defines(features: int, with_depth: bool) -> tuple[tuple[str, int], ...]:
    return (
        ("FEATURES", features),
        ("WITH_DEPTH", int(with_depth)),
        ("PIXELS_PER_LANE", pixels_per_lane(features + with_depth)),
    )
