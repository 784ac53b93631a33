import json
import zipfile

import pytest
import torch
from PIL import Image

from splatkit.core.errors import InputError
from splatkit.formats import read_model, write_sog
from splatkit.formats.sog import layout, palette, writer
from tests.formats.models import assert_within, errors, matching_rows, random_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.sog"


def test_the_archive_is_laid_out_as_viewers_expect(path):
    write_sog(random_model(101, 2), path)
    with zipfile.ZipFile(path) as archive:
        assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}
        meta = json.loads(archive.read("meta.json"))
        sizes = {n: Image.open(archive.open(n)).size for n in archive.namelist() if "webp" in n}
    assert (meta["version"], meta["count"], meta["shN"]["bands"]) == (2, 101, 2)
    assert meta["means"]["files"] == ["means_l.webp", "means_u.webp"]
    assert meta["shN"]["files"] == ["shN_centroids.webp", "shN_labels.webp"]
    assert all(len(meta[key]["codebook"]) == 256 for key in ("scales", "sh0", "shN"))
    assert sizes.pop("shN_centroids.webp") == (64 * 8, 2)
    assert list(sizes.values()) == [(12, 12)] * 6


def test_important_gaussians_keep_their_harmonics(path, monkeypatch):
    monkeypatch.setattr(palette, "_SAMPLES_PER_ENTRY", 2)
    model, importance = random_model(3000), torch.zeros(3000)
    importance[:500], importance[-1] = 1, torch.nan
    write_sog(model, path, importance)
    loaded = read_model(path)
    rows = matching_rows(loaded, model)
    assert sorted(rows.tolist()) == list(range(3000))
    assert errors(loaded, model)["sh_rest"][rows < 500].max() < 0.02


def test_extreme_values_are_kept_and_harm_no_others(path):
    model = random_model(2000, 1)
    model.log_scales += torch.linspace(-8, 8, 2000)[:, None]
    model.sh0[0], model.sh_rest[1] = 1e6, 1e30
    write_sog(model, path)
    loaded = read_model(path)
    assert_within(loaded, model, log_scale=0.13, sh0=0.021)
    assert errors(loaded, model)["sh_rest"].amax((1, 2)).sort().values[-2] < 0.5


@pytest.mark.parametrize("trial_rows", [2000, 4096])
def test_the_grid_sort_is_used_where_it_beats_the_curve(path, monkeypatch, trial_rows):
    monkeypatch.setattr(layout, "_TRIAL_ROWS", trial_rows)
    model = random_model(4096, 0)
    model.means[:, 2], model.quaternions[:], model.opacity_logits[:] = 0, 1, 0
    model.sh0, model.log_scales = (3 * model.means).sin(), (2 * model.means).cos() - 4
    write_sog(model, path)
    with_sort = path.stat().st_size
    monkeypatch.setattr(layout, "grid_sort", lambda keys, width: torch.arange(len(keys)))
    write_sog(model, path)
    assert with_sort < path.stat().st_size


def test_a_large_noisy_model_is_sorted_only_on_trial(path, monkeypatch):
    sorted_rows, grid_sort = [], layout.grid_sort
    monkeypatch.setattr(
        layout, "grid_sort", lambda keys, w: sorted_rows.append(len(keys)) or grid_sort(keys, w)
    )
    model = random_model(40_000, 0)
    model.means[0] = 1e4  # As in a capture, many now share the high bytes of their positions.
    write_sog(model, path)
    assert sorted_rows == [16_384]


def test_a_gaussian_is_guessed_to_matter_by_how_it_stands_out_among_its_neighbours():
    model = random_model(2000, 1)
    model.log_scales[:], model.opacity_logits[:] = -4, 0
    model.means[1000:] += 100
    model.log_scales[1000:] = model.log_scales[0] = -2
    guess = palette.guess_importance(model)
    assert guess[0] > 2 * guess[1000:].median() > 4 * guess[1:1000].median()


@pytest.mark.parametrize(
    ("importance", "viewpoints"),
    [(torch.ones(4), None), (None, torch.ones(2, 3)), (torch.ones(5, 2), torch.ones(2, 2))],
)
def test_importance_of_the_wrong_shape_is_refused(path, importance, viewpoints):
    with pytest.raises(InputError, match="shape"):
        write_sog(random_model(5), path, importance, viewpoints)


@pytest.mark.parametrize(("count", "degree"), [(1, 0), (1001, 0), (300, 2)])
def test_a_chunk_keeps_its_rows_in_order(tmp_path, count, degree):
    model = random_model(count, degree)
    size = writer.write_sog_chunk(model, tmp_path / "0_0")
    assert size == sum(file.stat().st_size for file in (tmp_path / "0_0").iterdir())
    loaded = read_model(tmp_path / "0_0" / "meta.json")
    torch.testing.assert_close(loaded.means, model.means, atol=1e-3, rtol=0)
    torch.testing.assert_close(loaded.sh0, model.sh0, atol=0.021, rtol=0)
    torch.testing.assert_close(loaded.sh_rest, model.sh_rest, atol=0.01, rtol=0)


def test_a_chunk_refuses_to_shift_its_rows_by_dropping_one(tmp_path):
    model = random_model(10, 0)
    model.means[3, 0] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        writer.write_sog_chunk(model, tmp_path / "0_0")
    assert not (tmp_path / "0_0").exists()
