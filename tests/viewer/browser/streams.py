"""A small landscape to stream, and views of it."""

import json

import numpy as np
import torch

import splatkit
from splatkit.core.framing import Framing
from splatkit.core.transforms import merge
from tests.viewer.browser.pages import cloud

SIDE = 8


def landscape(count=12_000, degree=1):
    """Hills with z up, in broad colours and a fine grain that only the finest level has."""
    model = cloud(count, degree, up=(0.0, 0.0, 1.0))
    x, y = SIDE * (torch.rand(2, count, generator=torch.Generator().manual_seed(1)) - 0.5)
    model.means[:] = torch.stack([x, y, 0.3 * x.sin() * y.cos()], 1)
    model.log_scales[:] = 0.2 * (model.log_scales + 3.2) + np.log(0.6 * SIDE / count**0.5)
    model.opacity_logits[:] = 3
    model.sh0[:] = 0.7 * model.sh0 + torch.stack([x.sin(), y.sin(), (x + y).cos()], 1)
    model.sh_rest[:] = 0.4 * model.sh_rest[torch.arange(count) % 8]
    return model


def over(x, y, radius):
    """Looks down, at a slant, on a circle of the landscape."""
    return Framing(np.array([0.0, 0, 1]), np.array([x, y, 0.0]), radius, np.array([0.0, -1, 0]))


def exported(folder):
    """The landscape's index, with many small leaves and files."""
    lod = {"leaf": 256, "file": 1000, "coarsest": 600}
    splatkit.export(landscape(), folder / "lod-meta.json", steps=0, lod=lod, up="keep")
    return folder / "lod-meta.json"


def level_of(index, level):
    """As Python's reader has it, in the coordinates of the files."""
    document = json.loads(index.read_text())
    names = [name for name in document["filenames"] if f"/{level}_" in f"/{name}"]
    names += filter(None, [document.get("environment")])
    return merge([splatkit.load(index.parent / name, device="cpu") for name in names])
