"""Writing SOG 2, the version that the most viewers read, in the order that makes it small."""

import json
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.core.geometry import morton_order
from splatkit.formats import packing
from splatkit.formats.comments import to_comments
from splatkit.formats.sog.bundle import META, encode_image, write_bundle, write_folder
from splatkit.formats.sog.grid_sort import grid_sort
from splatkit.formats.sog.palette import PaletteProblem, kmeans
from splatkit.formats.sog.reader import PALETTE_COLUMNS

# Each of these steps changes the picture about as much as the format's fixed ones do.
_LOG_SCALE_STEP, _SH0_STEP, _SH_REST_STEP = 1 / 16, 1 / 25, 1 / 64
# Flatter than this, a Gaussian looks no different and only uses up the codebook.
_THINNEST_LOG_RATIO = -6.0
_SH_REST_LIMIT = 1000.0  # Keeps squared distances finite.
_LEAST_WEIGHT = 1e-3  # Of the mean, so that what no view shows is still roughly right.
# What a step of each byte counts for in the grid sort, against a step of the position's high byte.
_KEY_WEIGHTS = {"sh0": 0.1, "scales": 0.03, "quats": 0.01}


def write_sog(
    model: Gaussians, path: Path, importance: Tensor | None = None, viewpoints: Tensor | None = None
) -> None:
    """Write a bundled SOG. Clustering and sorting run on the model's device.

    Args:
        importance: [N], how much of the picture each Gaussian makes, in any unit; or [N, V], how
            much it makes from each of the `viewpoints`, which is best. Without it, opacity and
            size stand in.
        viewpoints: [V, 3] camera positions, in the coordinates of `model.means`.
    """
    _check_importance(len(model), importance, viewpoints)
    rows = packing.drawable_rows(model, path)
    meta, pixels, images = _quantise(model, rows, path, importance, viewpoints)
    images |= smallest_images(pixels, model.device)
    write_bundle(path, _files(meta, images))


def write_sog_chunk(
    model: Gaussians,
    folder: Path,
    importance: Tensor | None = None,
    viewpoints: Tensor | None = None,
) -> int:
    """Write an unbundled SOG whose pixel i is row i, as streamed scenes need. Returns its bytes.

    No row is moved or left out, so all must be drawable. The other arguments are `write_sog`'s.
    The folder is not written atomically: it is meant to lie within one that is.
    """
    _check_importance(len(model), importance, viewpoints)
    rows = packing.drawable_rows(model, folder)
    if len(rows) < len(model):
        remedy = "Leave them out before the rows are counted"
        raise InputError(folder, "would hold Gaussians with NaN or infinite values", remedy)
    meta, pixels, images = _quantise(model, rows, folder, importance, viewpoints)
    images |= _encode(pixels, rows, 4 * math.ceil(math.sqrt(len(rows)) / 4))
    return write_folder(folder, _files(meta, images))


def _quantise(
    model: Gaussians, rows: Tensor, path: Path, importance: Tensor | None, viewpoints: Tensor | None
) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, bytes]]:
    tidy = packing.tidy_rows(model, rows)
    meta: dict[str, Any] = {"version": 2, "asset": {"generator": "splatkit"}, "count": len(rows)}
    pixels, images, sh0 = {}, {}, tidy.sh0
    if model.sh_degree:
        clipped = packing.count_outside(tidy.sh_rest, -_SH_REST_LIMIT, _SH_REST_LIMIT)
        packing.warn_clipped(path, len(rows), harmonics=clipped)
        tidy.sh_rest.clamp_(-_SH_REST_LIMIT, _SH_REST_LIMIT)
        kept = None if importance is None else importance.detach()[rows]
        problem = _palette_problem(tidy.to(model.device), kept, viewpoints)
        codes, codebook = _coded(problem.fit().cpu(), _SH_REST_STEP)
        entries = torch.tensor(codebook)[codes].to(model.device)
        labels, sh0 = (result.cpu() for result in problem.assign(entries))
        pixels["shN_labels"] = torch.stack([labels & 255, labels >> 8, torch.zeros_like(labels)], 1)
        images["shN_centroids"] = _palette_image(codes)
        meta["shN"] = {"count": len(codes), "bands": model.sh_degree, "codebook": codebook}

    positions, meta["means"] = _positions(tidy, path)
    pixels["means_l"], pixels["means_u"] = positions & 255, positions >> 8
    thinnest = tidy.log_scales.median(1, keepdim=True).values + _THINNEST_LOG_RATIO
    pixels["scales"], scale_codebook = _coded(tidy.log_scales.maximum(thinnest), _LOG_SCALE_STEP)
    largest, others = packing.smallest_three(tidy.quaternions)
    pixels["quats"] = torch.cat([(others + 1) * 127.5, 252 + largest[:, None]], 1)
    colours, colour_codebook = _coded(sh0, _SH0_STEP)
    pixels["sh0"] = torch.cat([colours, tidy.opacities[:, None] * 255], 1)
    meta |= {"scales": {"codebook": scale_codebook}, "sh0": {"codebook": colour_codebook}}

    pixels = {name: packing.to_bytes(values.float()) for name, values in pixels.items()}
    if model.antialiased:
        meta["model"] = "antialiased"
    if comments := to_comments(model):
        meta["comments"] = comments
    return meta, pixels, images


def _files(meta: dict[str, Any], images: Mapping[str, bytes]) -> dict[str, bytes]:
    for name in sorted(images):  # Sorted is the order in which readers expect a section's files.
        section = meta.setdefault(name.partition("_")[0], {})
        section.setdefault("files", []).append(f"{name}.webp")
    description = json.dumps(meta, separators=(",", ":")).encode()
    return {META: description, **{f"{name}.webp": images[name] for name in sorted(images)}}


def _check_importance(count: int, importance: Tensor | None, viewpoints: Tensor | None) -> None:
    if viewpoints is not None and not (
        viewpoints.shape[1:] == (3,) and len(viewpoints) and viewpoints.isfinite().all()
    ):
        raise InputError("viewpoints", "are not points", "Pass finite positions of shape (V, 3)")
    shape = (count,) if viewpoints is None else (count, len(viewpoints))
    found = (count,) if importance is None else tuple(importance.shape)
    if found != shape:
        cause = "is missing" if importance is None else f"has shape {found}"
        raise InputError("importance", cause, f"Pass a tensor of shape {shape}")


def _palette_problem(
    model: Gaussians, importance: Tensor | None, viewpoints: Tensor | None
) -> PaletteProblem:
    if importance is None:
        # Large Gaussians tend to be far ones, so width predicts coverage better than area does.
        widths = model.log_scales.topk(2).values.mean(1).exp()
        importance = model.opacities * widths.clamp_max(100 * widths.median())
    by_view = importance.to(model.means).nan_to_num(0, 0, 0).clamp_min(0).view(len(model), -1)
    totals = by_view.sum(1)
    weights = (totals / totals.double().mean().clamp_min(1e-30)).float() + _LEAST_WEIGHT
    if viewpoints is None:
        return PaletteProblem(model, weights)
    shares = by_view.div_(totals.clamp_min(1e-30)[:, None])
    return PaletteProblem(model, weights, shares, viewpoints.detach().to(model.means))


def _palette_image(codes: Tensor) -> bytes:
    codes = torch.cat([codes, codes[-1:].expand(-len(codes) % PALETTE_COLUMNS, -1, -1)])
    return encode_image(codes.view(len(codes) // PALETTE_COLUMNS, -1, 3).to(torch.uint8).numpy())


def _positions(model: Gaussians, path: Path) -> tuple[Tensor, dict[str, Any]]:
    """16-bit codes [N, 3] of the positions' signed logarithms, and the bounds that they span."""
    logarithms = model.means.sign() * model.means.double().abs().log1p()
    low, high = logarithms.aminmax(dim=0)
    step = (high - low).clamp_min(1e-9) / 65535
    codes = ((logarithms - low) / step).round()
    stored = low + codes * step
    displaced = packing.count_displaced(model, stored.sign() * stored.abs().expm1())
    packing.warn_displaced(path, len(model), displaced)
    return codes.long(), {"mins": low.tolist(), "maxs": (low + 65535 * step).tolist()}


def _coded(values: Tensor, step: float) -> tuple[Tensor, list[float]]:
    """Bytes in the shape of `values`, and the rising codebook of 256 floats that they index.

    Under an entropy coder, even steps beat a clustered codebook. Only the steps in use take an
    entry, so no range is clipped; where more than 256 are, the rarest are clustered together.
    """
    rounded = (values.double() / step).round()
    steps, codes, uses = rounded.unique(return_inverse=True, return_counts=True)
    levels, labels = kmeans(steps[:, None] * step, 256, uses)
    levels, order = levels[:, 0].sort()
    codebook = [float(f"{level:.6g}") for level in levels.tolist()]
    return order.argsort()[labels][codes], codebook + codebook[-1:] * (256 - len(codebook))


def smallest_images(pixels: Mapping[str, Tensor], device: torch.device) -> dict[str, bytes]:
    """Each image's pixels, uint8 [N, channels], as WebP, in one order that all images share.

    The grid sort wins where attributes vary smoothly over surfaces. Where they are noisy, only
    positions can be predicted, and a curve through space serves those better. Both are tried.
    """
    count = len(pixels["means_u"])
    width = 4 * math.ceil(math.sqrt(count) / 4)
    keys = [pixels["means_u"] + pixels["means_l"] / 256]
    keys += [pixels[name] * weight for name, weight in _KEY_WEIGHTS.items()]
    orders = [_curve_order(pixels), grid_sort(torch.cat(keys, 1).to(device), width).cpu()]
    candidates = [_encode(pixels, order, width) for order in orders]
    return min(candidates, key=lambda images: sum(map(len, images.values())))


def _curve_order(pixels: Mapping[str, Tensor]) -> Tensor:
    """Z-order by the positions' high bytes, which makes that image nearly free; then by low x."""
    order = pixels["means_l"][:, 0].argsort(stable=True)
    # Two corners pin the curve to a cube of side 256, so that its cells are those of the bytes.
    corners = torch.tensor([[0.0] * 3, [256.0] * 3])
    along_curve = morton_order(torch.cat([pixels["means_u"][order] + 0.5, corners]))
    return order[along_curve[along_curve < len(order)]]


def _encode(pixels: Mapping[str, Tensor], order: Tensor, width: int) -> dict[str, bytes]:
    # Spare pixels repeat the last Gaussian. GPUs want sides that are multiples of 4.
    order = torch.cat([order, order[-1:].expand(-len(order) % (4 * width))]).view(-1, width)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        images = pool.map(lambda values: encode_image(values[order].numpy()), pixels.values())
        return dict(zip(pixels, images, strict=True))
