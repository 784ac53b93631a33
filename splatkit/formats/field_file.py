"""A neural field's model.safetensors, at its true size: halves, and a few bits for each probe."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.core.limits import check_fields
from splatkit.core.reading import damaged
from splatkit.core.seen import Seen
from splatkit.fields.field import Domain, FittedField, NeuralField, as_stored
from splatkit.fields.grid import Grid
from splatkit.fields.network import Network
from splatkit.fields.radiance import RadianceField
from splatkit.fields.rays import Space
from splatkit.fields.samplers import OccupancySampler, ProposalSampler
from splatkit.fields.specs import GridSpec, NetworkSpec
from splatkit.fields.tiles import TiledField
from splatkit.formats.tensor_file import read_tensor_file, write_tensor_file

Field = RadianceField | FittedField
_KIND, _VERSION = "field", 1


def write_field(model: Field, path: Path) -> None:
    tensors, notes = _stored_tiles(model) if isinstance(model, TiledField) else _stored(model)
    if isinstance(model, RadianceField) and model.seen:  # It may be too long for the header.
        text = "\n".join(model.seen.to_lines()).encode()
        tensors["seen"] = torch.tensor(np.frombuffer(text, np.uint8))
    write_tensor_file(path, _KIND, _VERSION, tensors, notes)


def _stored_tiles(model: TiledField) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, notes = zip(*map(_stored, model.tiles), strict=True)
    named = {f"tile{i}.{name}": t for i, own in enumerate(tensors) for name, t in own.items()}
    return named | {"boxes": model.boxes}, notes[0] | {"tiles": len(tensors)}


def _stored(model: Field) -> tuple[dict[str, Tensor], dict[str, Any]]:
    import zstandard

    tensors: dict[str, Tensor] = {}

    def network(name: str, network: Network) -> dict[str, Any]:
        tensors[f"{name}.weights"] = as_stored(network.weights).half()
        return dataclasses.asdict(network.spec)

    def field(name: str, field: NeuralField) -> dict[str, Any]:
        grid = field.grid
        tensors[f"{name}.table"] = as_stored(grid.table).half()
        if grid.offsets is not None:
            tensors[f"{name}.offsets"] = _packed(grid.offsets, grid.spec.probes.bit_length() - 1)
        return {"grid": dataclasses.asdict(grid.spec), "network": network(name, field.network)}

    notes: dict[str, Any] = {"method": model.method}
    if isinstance(model, FittedField):
        notes |= {"field": field("field", model.field), "domain": dataclasses.asdict(model.domain)}
        return tensors, notes

    notes |= {"geometry": field("geometry", model.geometry), "color": network("color", model.color)}
    notes |= {"space": dataclasses.asdict(model.space), "background": list(model.background)}
    tensors["code"] = as_stored(model.code).half()
    rows = [_viewpoint_row(camera, model.space) for camera in model.viewpoints]
    tensors["viewpoints"] = torch.tensor(rows, dtype=torch.float32).reshape(-1, 18)
    if isinstance(sampler := model.sampler, ProposalSampler):
        notes["proposals"] = [field(f"proposal{i}", each) for i, each in enumerate(sampler.fields)]
        notes["counts"] = sampler.counts
    else:
        bits = _packed(sampler.clearance.flatten() == 0, 1).numpy().tobytes()
        tensors["occupied"] = torch.tensor(np.frombuffer(zstandard.compress(bits, 15), np.uint8))
        notes |= {"cells": len(sampler.clearance), "step": sampler.step}
    return tensors, notes


def read_field_file(path: Path) -> Field:
    """Kernels trust the shapes that they are told, so every one is checked."""
    import zstandard

    tensors, notes, _ = read_tensor_file(path, _KIND, _VERSION)
    try:
        text = tensors["seen"].numpy().tobytes().decode() if "seen" in tensors else ""
        seen = Seen.from_lines(text.splitlines())
        if "tiles" in notes:
            prefixes = (f"tile{number}." for number in range(len(tensors["boxes"])))
            parts = ({n.removeprefix(prefix): t for n, t in tensors.items()} for prefix in prefixes)
            tiles = [_radiance_field(own, notes) for own in parts]
            return dataclasses.replace(TiledField.of(tiles, tensors["boxes"].float()), seen=seen)
        if notes["method"] == RadianceField.method:
            return dataclasses.replace(_radiance_field(tensors, notes), seen=seen)
        domain = notes["domain"] | {n: tuple(notes["domain"][n]) for n in ("origin", "shape")}
        return FittedField(
            notes["method"], _field("field", tensors, notes["field"]), Domain(**domain)
        )
    except (LookupError, TypeError, ValueError, RuntimeError, zstandard.ZstdError) as error:
        reason = f"{error.subject} {error.cause}" if isinstance(error, InputError) else error
        raise damaged(path, f"the field in it does not fit its description ({reason})") from error


def _network(name: str, tensors: dict[str, Tensor], notes: dict[str, Any]) -> Network:
    spec = NetworkSpec(**notes)
    return Network(spec, tensors[f"{name}.weights"].view(spec.weights).float())


def _field(name: str, tensors: dict[str, Tensor], notes: dict[str, Any]) -> NeuralField:
    spec, offsets = GridSpec(**notes["grid"]), None
    if spec.slots:
        offsets = _unpacked(
            tensors[f"{name}.offsets"].numpy(), spec.slots, spec.probes.bit_length() - 1
        )
    grid = Grid(spec, tensors[f"{name}.table"].view(spec.rows, spec.features).float(), offsets)
    return NeuralField(grid, _network(name, tensors, notes["network"]))


def _radiance_field(tensors: dict[str, Tensor], notes: dict[str, Any]) -> RadianceField:
    import zstandard

    sampler: OccupancySampler | ProposalSampler
    if "proposals" in notes:
        fields = (
            _field(f"proposal{i}", tensors, each) for i, each in enumerate(notes["proposals"])
        )
        sampler = ProposalSampler(tuple(fields), tuple(notes["counts"]))
    else:
        cells = notes["cells"]
        with zstandard.ZstdDecompressor().stream_reader(
            tensors["occupied"].numpy().tobytes()
        ) as reader:
            bits = np.frombuffer(reader.read(min(cells, 512) ** 3 // 8 + 1), np.uint8)
        occupied = _unpacked(bits, cells**3, 1).view(cells, cells, cells).bool()
        sampler = OccupancySampler.of(occupied, notes["step"])
        check_fields(sampler, step=(1e-5, 4))
    space = Space(
        **notes["space"]
        | {name: tuple(notes["space"].get(name, ())) for name in ("centre", "slab")}
    )
    return RadianceField(
        _field("geometry", tensors, notes["geometry"]),
        _network("color", tensors, notes["color"]),
        tensors["code"].flatten().float(),
        sampler,
        space,
        tuple(notes["background"]),
        tuple(_viewpoint(row, space) for row in tensors["viewpoints"].double()),
    )


def _packed(values: Tensor, bits: int) -> Tensor:
    planes = np.unpackbits(values.cpu().byte().numpy()[:, None], 1, bits, "little")
    return torch.from_numpy(np.packbits(planes, bitorder="little"))


def _unpacked(data: np.ndarray, count: int, bits: int) -> Tensor:
    planes = np.unpackbits(data, bitorder="little")[: count * bits].reshape(count, bits)
    return torch.from_numpy(np.packbits(planes, 1, "little")[:, 0])


def _viewpoint_row(camera: Camera, space: Space) -> list[float]:
    """The pose is about the field's centre, where float32 is enough."""
    (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
    pose = camera.with_origin(space.centre).world_to_camera[:3].flatten().tolist()
    return [*pose, fx, fy, cx, cy, camera.width, camera.height]


def _viewpoint(row: Tensor, space: Space) -> Camera:
    fx, fy, cx, cy, width, height = row[12:].tolist()
    camera = Camera(row[:12].view(3, 4), [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], width, height)
    return camera.replace(near=1e-3 * space.radius).with_origin(np.negative(space.centre))


def describe_field(model: Field) -> dict[str, Any]:
    field = model.field if isinstance(model, FittedField) else model.geometry
    grid = field.grid.spec
    facts = {
        "method": model.method,
        "levels": grid.levels,
        "features": grid.features,
        "resolution": grid.layout[-1].resolution,
        "rows": grid.rows,
        "probes": grid.probes if grid.slots else None,
    }
    if isinstance(model, FittedField):
        return facts | {"shape": list(model.domain.shape) or None}
    centre, radius = np.array(model.space.centre), model.space.radius
    return facts | {
        "tiles": len(model.tiles) if isinstance(model, TiledField) else 1,
        "space": "unbounded" if model.is_contracted else "bounded",
        "bounds": [(centre - radius).tolist(), (centre + radius).tolist()],
        "background": list(model.background),
    }
