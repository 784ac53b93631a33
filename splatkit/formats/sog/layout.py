"""Laying the Gaussians out in a SOG's images, in the order that makes those small."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from splatkit.core.geometry import morton_order
from splatkit.formats.sog.bundle import encode_image
from splatkit.formats.sog.grid_sort import grid_sort

# Each image's name, and its bytes [N, channels].
Pixels = Mapping[str, Tensor]

# What a step of each byte counts for in the grid sort, against a step of the position's high byte.
_KEY_WEIGHTS = {"sh0": 0.1, "scales": 0.03, "quats": 0.01}
# A stretch of the curve foretells which order wins, with a slight bias against the sort.
_TRIAL_ROWS, _TRIAL_MARGIN = 1 << 14, 1.025


def smallest_images(pixels: Pixels, device: torch.device) -> dict[str, bytes]:
    """The images as WebP, in one order that all share.

    The grid sort wins where attributes vary smoothly over surfaces. Where they are noisy, as in
    most trained models, only positions can be predicted, and a curve through space serves those
    better. So a large model is sorted only if a trial on a part of it gives the sort a chance.
    """
    curve = _curve_order(pixels)
    images = encode_images(pixels, curve)
    if len(curve) > 2 * _TRIAL_ROWS:
        rows = curve[(len(curve) - _TRIAL_ROWS) // 2 :][:_TRIAL_ROWS]
        trial = _sorted_images({name: values[rows] for name, values in pixels.items()}, device)
        if _size(trial) > _TRIAL_MARGIN * _size(encode_images(pixels, rows)):
            return images
    return min(images, _sorted_images(pixels, device), key=_size)


def encode_images(pixels: Pixels, order: Tensor, smooth: bool = False) -> dict[str, bytes]:
    """The rows `order` as WebP images, filled line by line. `smooth` is `encode_image`'s."""
    width = _width(len(order))
    # Spare pixels repeat the last Gaussian.
    order = torch.cat([order, order[-1:].expand(-len(order) % (4 * width))])

    def encode(values: Tensor) -> bytes:
        return encode_image(values.index_select(0, order).unflatten(0, (-1, width)).numpy(), smooth)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return dict(zip(pixels, pool.map(encode, pixels.values()), strict=True))


def _width(count: int) -> int:
    """GPUs want sides that are multiples of 4."""
    return 4 * math.ceil(math.sqrt(count) / 4)


def _size(images: Mapping[str, bytes]) -> int:
    return sum(map(len, images.values()))


def _sorted_images(pixels: Pixels, device: torch.device) -> dict[str, bytes]:
    keys = [pixels["means_u"] + pixels["means_l"] / 256]
    keys += [pixels[name] * weight for name, weight in _KEY_WEIGHTS.items()]
    order = grid_sort(torch.cat(keys, 1).to(device), _width(len(keys[0])))
    return encode_images(pixels, order.cpu(), smooth=True)


def _curve_order(pixels: Pixels) -> Tensor:
    """Z-order by the positions' high bytes, which makes that image nearly free; then by low x."""
    order = pixels["means_l"][:, 0].argsort(stable=True)
    # Two corners pin the curve to a cube of side 256, so that its cells are those of the bytes.
    corners = torch.tensor([[0.0] * 3, [256.0] * 3])
    along_curve = morton_order(torch.cat([pixels["means_u"][order] + 0.5, corners]))
    return order[along_curve[along_curve < len(order)]]
