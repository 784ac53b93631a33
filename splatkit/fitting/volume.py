"""A grid of densities as a field."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.core.files import atomic_path
from splatkit.core.images import psnr
from splatkit.core.reading import reading
from splatkit.fields.field import Domain, FittedField
from splatkit.fitting.pictures import lit_volume
from splatkit.fitting.target import Advice, Sweep

_VOXELS_PER_ROW = 64


class VolumeTarget:
    decoded_name, channels = "decoded.npy", 1

    def __init__(self, path: Path, device: torch.device, scratch: Path) -> None:
        values = _read(path)
        low, high = float(values.min()), float(values.max())
        if not math.isfinite(high - low):
            raise InputError(path, "holds NaN or infinity", "Replace those with numbers")
        self.domain = Domain((0, 0, 0), max(values.shape), values.shape, low, high - low or 1.0)
        self._sweep = Sweep(values.size)
        self._values = torch.from_numpy(values).to(device).sub_(low).div_(self.domain.span)

    def advice(self, on_gpu: bool) -> Advice:
        voxels = self._values.numel()
        log2_rows = min(max(round(math.log2(voxels / _VOXELS_PER_ROW)), 12), 22)
        samples = max(2**29, 8 * voxels) if on_gpu else max(min(32 * voxels, 2**25), voxels)
        return Advice(int(self.domain.side), log2_rows, samples)

    def draw(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        z, y, x = torch.unravel_index(self._sweep.take(count, generator), self.domain.shape)
        return (torch.stack([x, y, z], 1) + 0.5) / self.domain.side, self._values[z, y, x, None]

    def loss(self, found: Tensor, wanted: Tensor) -> Tensor:
        return torch.nn.functional.mse_loss(found, wanted)

    def assess(self, model: FittedField, decoded: Path) -> tuple[dict[str, Any], Tensor]:
        """The peak of the PSNR is the range of the values."""
        errors: list[float] = []

        def look(z: int, values: Tensor) -> None:
            errors.append(float((values - self._values[z]).square().mean()))

        write_volume(model, decoded, look)
        facts = {"psnr": psnr(float(np.mean(errors))), "raw_bytes": self._values.nbytes}
        return facts, lit_volume(model)

    def close(self) -> None:
        self._values = torch.zeros(0)


def write_volume(
    model: FittedField, path: Path, look: Callable[[int, Tensor], None] | None = None
) -> None:
    """As float32, a slice at a time. `look` sees each slice, scaled from 0 to 1, and its number."""
    if path.suffix.lower() != ".npy":
        raise InputError(
            path, "is not a format that a fitted volume is decoded to", "End it in .npy"
        )
    domain = model.domain
    with atomic_path(path) as partial, partial.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": domain.shape}
        np.lib.format.write_array_header_1_0(file, header)
        for z, values in enumerate(_slices(model)):
            file.write((domain.low + domain.span * values).cpu().numpy().data)
            if look:
                look(z, values)


@torch.no_grad()
def _slices(model: FittedField) -> Iterator[Tensor]:
    depths, y, x = (
        (torch.arange(n, device=model.device) + 0.5) / model.domain.side for n in model.domain.shape
    )
    for z in depths:
        points = torch.cartesian_prod(z[None], y, x).flip(1)
        yield model.field(points).clamp_(0, 1).view(len(y), len(x))


def _read(path: Path) -> np.ndarray:
    remedy = "Pass one array of three dimensions, as .npy, .npz or a TIFF stack"
    with reading(path), path.open("rb") as file:
        try:
            if path.suffix.lower() in (".tif", ".tiff"):
                import tifffile

                with tifffile.TiffFile(file) as stack:
                    is_color = stack.pages.first.samplesperpixel > 1
                    # Only its description tells channels from slices, or finds those past 4 GB.
                    pages = None if len(stack.series) == 1 else slice(None)
                    arrays = [] if is_color else [stack.asarray(key=pages)]
            else:
                stored = np.load(file, allow_pickle=False)
                arrays = [stored] if isinstance(stored, np.ndarray) else [*stored.values()]
        except MemoryError:
            raise
        except Exception as error:  # Each reader has errors of its own for a damaged file.
            raise InputError(path, "is damaged, or in no format of volumes", remedy) from error
    arrays = [each.squeeze() if each.ndim > 3 else each for each in map(np.asarray, arrays)]
    grids = [each for each in arrays if each.ndim == 3 and each.size and each.dtype.kind in "biuf"]
    if len(grids) != 1:
        found = (
            ", ".join(f"{each.dtype} {each.shape}" for each in arrays)
            or "no grid of single numbers"
        )
        raise InputError(path, f"holds {found}", remedy)
    return np.ascontiguousarray(grids[0], np.float32)
