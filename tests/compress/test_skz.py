import pytest
import torch

from splatkit.compress import rate
from splatkit.compress.contribution import measure_sensitivity
from splatkit.compress.rate import Encoder, allocate, largest_within
from splatkit.core.errors import InputError
from splatkit.exporting.skz import compress_skz
from splatkit.formats import read_model
from splatkit.formats.skz.values import with_sorted_axes
from splatkit.formats.skz.writer import storable
from tests.compress.scenery import ball, orbit, own_views, psnr
from tests.formats.models import covariances


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    model = with_sorted_axes(storable(ball(), tmp_path_factory.getbasetemp()))
    return Encoder(model, measure_sensitivity(model, orbit(model)))


def compressed(model, path, **options):
    compress_skz(model, path, own_views(model), **options)
    return read_model(path)


def decoded(encoding, folder):
    (folder / "a.skz").write_bytes(encoding.content)
    return read_model(folder / "a.skz")


def test_sizes_are_met_from_below_and_more_bytes_look_better(tmp_path):
    model, path, scores = ball(), tmp_path / "a.skz", []
    for size, steps in (4000, 20), (12_000, 0), (40_000, 0):
        scores.append(psnr(compressed(model, path, size=size, steps=steps), model))
        assert 0.95 * size <= path.stat().st_size <= size
    assert scores == sorted(scores) and scores[-1] > 40


def test_tuning_makes_up_for_pruning_and_repeats_exactly(tmp_path):
    model = ball(offset=(5e5, 5e6, 0.0), antialiased=True, background=(1.0, 1.0, 1.0))
    plain = compressed(model, tmp_path / "plain.skz", count=300, steps=0)
    tuned, _ = (compressed(model, tmp_path / f"{n}.skz", count=300, steps=80) for n in "ab")
    assert len(plain) == len(tuned) == 300
    assert (tuned.offset, tuned.antialiased) == (model.offset, True)
    assert psnr(tuned, model) > psnr(plain, model) + 1.5
    assert (tmp_path / "a.skz").read_bytes() == (tmp_path / "b.skz").read_bytes()


@pytest.mark.parametrize("steps", [0, 3])
def test_tuning_says_why_an_export_trains(tmp_path, caplog, steps):
    caplog.set_level("INFO", logger="splatkit")
    compressed(ball(), tmp_path / "a.skz", steps=steps)
    assert caplog.text.count(f"Fine-tuning for {steps} steps") == bool(steps)


def test_the_default_drops_what_is_hidden_and_leaves_the_model_alone(tmp_path):
    model = ball()
    found = compressed(model, tmp_path / "a.skz", steps=20)
    assert (found.means.norm(dim=1) < 0.5).sum() < 15 and psnr(found, model) > 36
    torch.testing.assert_close(model.columns(), ball().columns(), rtol=0, atol=0)


def test_what_shows_gets_finer_steps_and_only_used_harmonics_are_stored(encoder):
    _, precision = allocate(encoder.model, encoder.sensitivity, 1e-10)
    order = encoder.sensitivity.importance.argsort()
    steps, degrees = precision.steps[precision.classes], precision.degrees[precision.classes]
    assert (steps[order[:100]].mean(0) > 2 * steps[order[-100:]].mean(0)).all()
    shiny = encoder.model.means[:, 0] > 0
    shown = degrees[order[-100:]][shiny[order[-100:]]]
    # Seen from one side, the first degree can stand in for the second.
    assert degrees[~shiny].max() == 0 and shown.min() >= 1 and shown.median() == 2


def test_tuning_sees_exactly_what_the_file_holds(encoder, tmp_path):
    model, precision = allocate(encoder.model, encoder.sensitivity, 1e-9)
    rounded = precision.rounded(model)
    found = decoded(Encoder(model, encoder.sensitivity, True).encode_as(model, precision), tmp_path)
    torch.testing.assert_close(covariances(found), covariances(rounded), rtol=0, atol=1e-6)
    for name in ("means", "opacities", "sh0", "sh_rest"):
        torch.testing.assert_close(getattr(found, name), getattr(rounded, name))


def test_the_first_rows_of_a_large_file_are_the_most_important(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(rate, "_LEAST_TIERED_ROWS", 100)
    found = decoded(encoder.encode(1e-12), tmp_path)
    best = encoder.strongest(76).model
    assert torch.cdist(found.means[:75], best.means).amin(1).max() < 0.003


def test_an_order_and_a_method_s_columns_survive(encoder, tmp_path):
    model = encoder.model[:]
    model.extras = {"row": torch.arange(len(model)), "speed": model.sh0 * 3}
    encoding = Encoder(model, encoder.sensitivity, True, {"speed": 0.1}).encode(1e-10)
    found = decoded(encoding, tmp_path)
    torch.testing.assert_close(found.extras, model.extras, rtol=0, atol=0.051)


@pytest.mark.parametrize("wild", [torch.nan, torch.inf, 1e30, -1e30])
def test_wild_values_in_hidden_rows_harm_no_other(tmp_path, wild):
    model, clean = ball(600), ball(600)[:-6]
    model.means[-6:, 2] = 1000
    for row, column in enumerate(model.columns().values()):
        if not (column is model.log_scales and wild == 1e30):  # That one would fill every view.
            column[-1 - row] = wild
    compress_skz(model, tmp_path / "a.skz", own_views(clean), size=12_000, steps=10)
    found = read_model(tmp_path / "a.skz")
    assert found.finite_rows().all() and psnr(found, clean) > 35


@pytest.mark.parametrize("count", [1, 2])
def test_models_that_are_tiny_or_unseen_are_written(tmp_path, count):
    model, views = ball(degree=0)[:count], own_views(ball())
    model.means[-1] = 1e4
    compress_skz(model, tmp_path / "a.skz", views, steps=5, size=5000)
    assert read_model(tmp_path / "a.skz").finite_rows().all()


def test_a_size_that_nothing_fits_is_refused(tmp_path):
    with pytest.raises(InputError, match="one Gaussian takes"):
        compressed(ball(200), tmp_path / "a.skz", size=100, steps=0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("power", [-0.3, 1.0])
@pytest.mark.parametrize("start", [1e-6, 1.0, 1e6])
def test_the_search_lands_in_its_window_or_on_the_right_side(power, start):
    options = {"start": start, "bounds": (1e-9, 1e9), "power": power, "tolerance": 0.02}

    def measure(setting):
        return 10 + 50 * setting ** (0.7 * power)

    assert 98 <= measure(largest_within(measure, 100, **options)) <= 100
    assert measure(largest_within(measure, 5, **options)) < 11
    assert largest_within(lambda x: 1 if (x > 3) == (power < 0) else 999, 100, **options) == (
        pytest.approx(3, rel=0.5)
    )
