"""`splatkit info` reads without torch, and must say what loading gives."""

import numpy as np
import pytest
import torch

import splatkit
from splatkit.core.ply_file import BLOCK_ROWS
from splatkit.formats.describe import describe_model
from tests.formats.models import random_model


@pytest.mark.parametrize("suffix", ["ply", "compressed.ply", "spz", "sog", "glb"])
def test_a_file_that_stands_upright_is_described_as_it_loads(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    splatkit.export(random_model(up=(0.6, 0.0, 0.8), offset=(5e5, 0.0, 0.0)), path, up="y")
    facts, model = describe_model(path), splatkit.load(path)
    assert facts["up"] == pytest.approx([0.6, 0, 0.8]) and facts["offset"] == list(model.offset)
    assert np.allclose(facts["bounds"], torch.stack(model.means.aminmax(dim=0)), atol=1e-5)


@pytest.mark.parametrize("suffix", ["ply", "safetensors"])
def test_every_part_is_counted_and_checked(tmp_path, suffix):
    model = random_model(BLOCK_ROWS + 5, degree=1)
    model.means[-1], model.means[-2], model.sh_rest[-2, 1, 2] = 70, 90, torch.inf
    model.sh0[3], model.opacity_logits[4] = 3e38, torch.nan
    splatkit.save(model, path := tmp_path / f"a.{suffix}")
    facts = describe_model(path)
    assert (facts["gaussians"], facts["bounds"][1]) == (len(model), [70, 70, 70])
    assert facts["warnings"] == ["2 Gaussians hold NaN or infinity."]
