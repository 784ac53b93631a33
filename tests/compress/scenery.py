"""A small model with a surface to it, and cameras around it."""

import math

import numpy as np
import torch
from torch.nn.functional import normalize

from splatkit.core.framing import Framing
from splatkit.exporting.views import rendered_views
from splatkit.raster.render import render_view
from tests.formats.models import random_model


def ball(count=1500, degree=2, **attributes):
    """A patterned shell of radius 1. Its last tenth is a core that hardly shows."""
    model = random_model(count, degree, **attributes)
    model.means = normalize(model.means)
    model.means[-count // 10 :] *= 0.2
    model.log_scales = 0.5 * (model.log_scales + 3) + math.log(3.5 / math.sqrt(count))
    model.opacity_logits += 2
    model.sh0 = 0.3 * model.sh0 + (4 * model.means).sin()
    model.sh_rest *= 0.5 * (model.means[:, :1, None] > 0)
    return model


def orbit(model, count=12, start=0.0):
    framing = Framing(np.array([0.0, 0, 1]), np.array(model.offset), 1.3, np.array([0.0, -1, 0]))
    return [framing.camera((index + start) / count, 64, 48) for index in range(count)]


def own_views(model):
    return rendered_views(model, orbit(model), with_alpha=True)


def squared_error(model, reference, cameras):
    differences = [render_view(model, c).rgb - render_view(reference, c).rgb for c in cameras]
    return torch.stack(differences).square().mean().item()


def psnr(model, reference):
    """From cameras between those of `own_views`."""
    return -10 * math.log10(squared_error(model, reference, orbit(reference, 4, 0.17)))
