"""Writing SOG 2, the version that the most viewers read, in the order that makes it small."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.formats import packing
from splatkit.formats.comments import to_comments
from splatkit.formats.sog.bundle import META, encode_image, write_bundle, write_folder
from splatkit.formats.sog.kmeans import kmeans
from splatkit.formats.sog.layout import encode_images, smallest_images
from splatkit.formats.sog.palette import PaletteProblem, guess_importance
from splatkit.formats.sog.reader import PALETTE_COLUMNS

# Each of these steps changes the picture about as much as the format's fixed ones do.
_LOG_SCALE_STEP, _SH0_STEP, _SH_REST_STEP = 1 / 16, 1 / 25, 1 / 64
# Flatter than this, a Gaussian looks no different and only uses up the codebook.
_THINNEST_LOG_RATIO = -6.0
_SH0_LIMIT, _SH_REST_LIMIT = 1e12, 1000.0  # These keep squared distances finite.
_LEAST_WEIGHT = 1e-3  # Of the mean, so that what no view shows is still roughly right.
_MOST_COUNTED_STEPS = 1 << 16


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
    images |= encode_images(pixels, rows)
    return write_folder(folder, _files(meta, images))


def _quantise(
    model: Gaussians, rows: Tensor, path: Path, importance: Tensor | None, viewpoints: Tensor | None
) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, bytes]]:
    """The description; the images' bytes [rows, channels]; and the palette's image, as WebP."""
    tidy, device = packing.tidy_rows(model, rows), model.device
    colours, harmonics = _clip(tidy.sh0, _SH0_LIMIT), _clip(tidy.sh_rest, _SH_REST_LIMIT)
    packing.warn_clipped(path, len(rows), colours=colours, harmonics=harmonics)
    meta: dict[str, Any] = {"version": 2, "asset": {"generator": "splatkit"}, "count": len(rows)}
    pixels, images, sh0 = {}, {}, tidy.sh0
    if model.sh_degree:
        kept = None if importance is None else importance.detach()[rows]
        problem = _palette_problem(tidy.to(device), kept, viewpoints)
        entries, hints = problem.fit()
        codes, codebook = _coded(entries.cpu(), _SH_REST_STEP, device)
        entries = torch.tensor(codebook)[codes].to(device)
        labels, sh0 = (result.cpu() for result in problem.assign(entries, hints))
        pixels["shN_labels"] = torch.stack([labels & 255, labels >> 8, torch.zeros_like(labels)], 1)
        images["shN_centroids"] = _palette_image(codes)
        meta["shN"] = {"count": len(codes), "bands": model.sh_degree, "codebook": codebook}

    positions, meta["means"] = _positions(tidy, path)
    pixels["means_l"], pixels["means_u"] = positions & 255, positions >> 8
    thinnest = tidy.log_scales.median(1, keepdim=True).values + _THINNEST_LOG_RATIO
    log_scales = tidy.log_scales.maximum(thinnest)
    pixels["scales"], scale_codebook = _coded(log_scales, _LOG_SCALE_STEP, device)
    largest, others = packing.smallest_three(tidy.quaternions)
    pixels["quats"] = torch.cat([(others + 1) * 127.5, 252 + largest[:, None]], 1)
    codes, colour_codebook = _coded(sh0, _SH0_STEP, device)
    pixels["sh0"] = torch.cat([codes, tidy.opacities[:, None] * 255], 1)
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


def _clip(values: Tensor, limit: float) -> int:
    """Clips in place, and returns how many rows that changed."""
    count = packing.count_outside(values, -limit, limit)
    values.clamp_(-limit, limit)
    return count


def _palette_problem(
    model: Gaussians, importance: Tensor | None, viewpoints: Tensor | None
) -> PaletteProblem:
    importance = guess_importance(model) if importance is None else importance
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


def _coded(values: Tensor, step: float, device: torch.device) -> tuple[Tensor, list[float]]:
    """Bytes in the shape of `values`, and the rising codebook of 256 floats that they index.

    Under an entropy coder, even steps beat a clustered codebook. Only the steps in use take an
    entry, so no range is clipped; where more than 256 are, the rarest are clustered together.
    """
    steps, codes, uses = _distinct((values.double() / step).round_())
    levels = (steps[:, None] * step).to(device)
    levels, labels = (each.cpu() for each in kmeans(levels, 256, uses.to(device)))
    levels, order = levels[:, 0].sort()
    codebook = [float(f"{level:.6g}") for level in levels.tolist()]
    codebook += codebook[-1:] * (256 - len(codebook))
    return order.argsort()[labels].take(codes), codebook


def _distinct(numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `unique` with its inverse and counts, for whole numbers. Counting beats sorting."""
    low, high = numbers.aminmax()
    if high - low > _MOST_COUNTED_STEPS:
        return numbers.unique(return_inverse=True, return_counts=True)
    bins = (numbers - low).int().flatten()
    counts = torch.bincount(bins)
    used = counts.nonzero()[:, 0]
    inverse = ((counts > 0).cumsum(0) - 1).index_select(0, bins)
    return used + low, inverse.view(numbers.shape), counts[used]
