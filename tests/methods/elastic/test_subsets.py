"""Taking subsets of an elastic model, and storing it."""

import dataclasses
import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch

import splatkit
from splatkit.cli.main import main
from splatkit.core import elastic
from splatkit.core.transforms import quaternion_product
from tests.formats.skz import by_the_page
from tests.methods.elastic.models import made_elastic
from tests.viewer.browser.pages import cloud, rendered, saved
from tests.viewer.serving import psnr

MODEL = made_elastic(cloud(3000))
VERSION_2 = Path(__file__).parents[2] / "formats" / "data" / "model-v2.skz"


def assert_same(found, expected):
    for name, column in expected.columns().items():
        assert torch.equal(found.columns()[name], column), name


@pytest.mark.parametrize(
    ("budget", "count"),
    [(0.1, 300), ("10%", 300), (1.0, 3000), (2, 2), (np.int64(77), 77), ("2k", 2000), (9**9, 3000)],
)
def test_a_budget_gives_an_ordinary_model_of_that_count_every_time(budget, count):
    subset = MODEL.at(budget)
    assert (len(subset), subset.method, subset.extras, subset.shared) == (count, "splats", {}, {})
    assert_same(MODEL.at(budget), subset)


def test_a_size_is_that_of_the_ply(tmp_path):
    assert 98_000 < saved(MODEL.at("100kB"), tmp_path / "a.ply").stat().st_size <= 100_000


@pytest.mark.parametrize("budget", [0, 0.0, -1, 1.5, "150%", "0%", "10B", np.nan, None, True, "x"])
def test_a_senseless_budget_is_refused(budget):
    with pytest.raises(splatkit.InputError, match=r"^budget: is "):
        MODEL.at(budget)


def test_subsets_are_nested_and_the_whole_is_unchanged():
    model = dataclasses.replace(MODEL, extras=MODEL.extras | {"id": torch.arange(len(MODEL))})
    whole = model.at(1.0)
    assert_same(whole, elastic.ordinary(model)[whole.extras["id"]])
    for count in (5, 60, 299, 1500):
        assert torch.equal(model.at(count).extras["id"], whole.extras["id"][:count])


def test_a_level_applies_in_full_at_its_length_and_by_the_logarithm_above_it():
    rows, steps = MODEL.at(1.0), MODEL.shared[elastic.STEPS]
    first, second = (
        torch.cat([MODEL.shared[n].float() for n in elastic.level_names(k)], 1)[:300] * steps[k]
        for k in (0, 1)
    )
    for count, change in (1200, first), (600, first + second / 2), (300, first + second):
        found = MODEL.at(count)[:300]
        turn = torch.nn.functional.pad(change[:, elastic.TURN], (1, 0), value=1)
        expected = {
            "means": rows.means[:300] + change[:, elastic.POSITION],
            "log_scales": rows.log_scales[:300] + change[:, elastic.SCALES],
            "quaternions": quaternion_product(rows.quaternions[:300], turn),
            "opacity_logits": rows.opacity_logits[:300].clamp(-3, 3) + change[:, elastic.OPACITY],
            "sh0": rows.sh0[:300] + change[:, elastic.COLOR],
        }
        torch.testing.assert_close({name: getattr(found, name) for name in expected}, expected)


def test_the_gradient_of_a_change_is_that_of_finite_differences():
    generator = torch.Generator().manual_seed(0)
    rows = cloud(5).map_columns(torch.Tensor.double)
    weights = {
        n: torch.randn(c.shape, generator=generator).to(c) for n, c in rows.columns().items()
    }

    def loss(change):
        changed = rows.map_columns(torch.clone)
        elastic.adjust(changed, change, 0.5)
        return sum((weights[name] * column).sum() for name, column in changed.columns().items())

    # The columns are linear in the change.
    units = torch.eye(5 * elastic.WIDTH).double().view(-1, 5, elastic.WIDTH)
    expected = torch.stack([loss(unit) - loss(0 * unit) for unit in units]).view(5, -1)
    torch.testing.assert_close(elastic.change_gradient(rows.quaternions, weights), expected)


def test_an_ordinary_model_is_pruned_and_says_so(caplog):
    assert len(cloud().at(0.1)) == 60
    assert "no elastic training" in caplog.text


def test_files_keep_a_cropped_model_elastic(tmp_path):
    cropped = MODEL[MODEL.means[:, 0] > 0]
    lengths = [len(cropped.shared[name]) for name in elastic.level_tensors(cropped)]
    count = int((cropped.extras[elastic.RANK] < lengths[2]).sum())
    expected = rendered(cropped.at(count))
    for suffix, least in (".safetensors", 50), (".skz", 36):
        loaded = splatkit.load(saved(cropped, tmp_path / f"a{suffix}"))
        assert psnr(rendered(loaded.at(count)), expected) > least


def test_version_2_is_read_as_its_page_says():
    model, loaded = made_elastic(cloud(50, degree=1)), splatkit.load(VERSION_2)
    _, rows, shared = by_the_page.decode(VERSION_2.read_bytes())
    assert shared.keys() == model.shared.keys()
    for name, tensor in model.shared.items():
        assert torch.equal(loaded.shared[name], tensor)
        assert shared[name] == tensor.flatten().tolist()
    means = torch.tensor([row["means"] for row in rows])
    torch.testing.assert_close(means, model.at(1.0).means, atol=0.02, rtol=0)


@pytest.mark.parametrize("name", [elastic.STEPS, elastic.TOTAL, *elastic.level_names(1)])
def test_levels_that_do_not_fit_are_refused(name):
    broken = MODEL.shared[name].flatten().repeat(2)
    with pytest.raises(splatkit.InputError, match="do not fit"):
        dataclasses.replace(MODEL, shared=MODEL.shared | {name: broken}).at(0.1)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved(MODEL, tmp_path_factory.mktemp("elastic") / "model.safetensors")


def export(capsys, source, out, *flags):
    assert main(["export", str(source), str(out), *flags, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("suffix", "least"), [(".ply", 90), (".spz", 33), (".skz", 35)])
def test_an_exported_subset_draws_as_model_at(source, tmp_path, capsys, caplog, suffix, least):
    with caplog.at_level(logging.INFO, "splatkit"):
        facts = export(capsys, source, tmp_path / f"a{suffix}", "--keep", "10%")
    assert (facts["gaussians"], facts["gaussians_before"]) == (300, 3000)
    assert "no elastic training" not in caplog.text
    loaded = splatkit.load(facts["file"])
    assert not loaded.shared
    assert psnr(rendered(loaded) + 1e-4, rendered(MODEL.at(0.1))) > least


def test_a_size_is_met_in_the_format_of_the_file(source, tmp_path, capsys):
    facts = export(capsys, source, tmp_path / "a.spz", "--keep", "20kB")
    assert 19_000 <= facts["bytes"] <= 20_000
    assert psnr(rendered(splatkit.load(facts["file"])), rendered(MODEL.at(facts["gaussians"]))) > 33


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--keep", "10B"], "--keep: is 10 B, and a file of one Gaussian takes"),
        (["--keep", "1MB", "--size", "1MB"], "Pass one of them"),
        (["--merge", "other.ply"], "Choose one size with --keep"),
        (["--keep", "10%", "--steps", "5"], "--steps"),
    ],
)
def test_export_refuses_by_name(source, tmp_path, capsys, flags, words):
    assert main(["export", str(source), str(tmp_path / "a.skz"), *flags]) == 2
    assert words in " ".join(capsys.readouterr().err.split())
    assert not list(tmp_path.iterdir())
