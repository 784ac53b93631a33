import json
import struct
import zlib
from pathlib import Path

import pytest
import torch

from splatkit.core.errors import InputError
from splatkit.formats import read_model, write_model, write_skz
from splatkit.formats.skz import container, writer
from tests.formats.models import assert_identical, assert_within, covariances, random_model
from tests.formats.skz import by_the_page

VERSION_1 = Path(__file__).parents[1] / "data" / "model-v1.skz"
LIMITS = {"position": 0.02, "shape": 0.09, "alpha": 0.004, "sh0": 0.027, "sh_rest": 0.027}


def varied_model(count=80):
    """Rows of every SH degree, one far away, and a method's tensors of several types."""
    settings = {"offset": (5e6 + 0.5, -2.0, 0.0), "background": (1.0, 0.5, 0.0), "method": "own"}
    model = random_model(count, antialiased=True, **settings)
    model.sh_rest[0::4], model.sh_rest[1::4, 3:], model.sh_rest[2::4, 8:] = 0, 0, 0
    model.means[-1, 0], model.sh0[5, 1] = 3e12, 40
    model.extras = {
        "rank": torch.arange(count, dtype=torch.int32),
        "motion": model.sh_rest[:, :2].roll(1, 0),
        "time": model.means[:, 1].half(),
        "moves": model.opacity_logits > 0,
    }
    model.shared = {"decoder": model.sh0[:2].double(), "frames": torch.tensor(30)}
    return model


def round_trip(model, path, **options):
    write_skz(model, path, **options)
    return read_model(path)


def records(path):
    with path.open("rb") as file:
        source, found = container.Records(path, file), []
        while source.left:
            found.append(source.next(2**30))
    return found


def rewrite(path, contents):
    path.write_bytes(container.start(1) + b"".join(container.record([c]) for c in contents))


def test_version_1_still_reads():
    loaded, model = read_model(VERSION_1), varied_model()
    assert (loaded.offset, loaded.method, loaded.antialiased) == (model.offset, "own", True)
    torch.testing.assert_close(loaded.extras, model.extras, rtol=0, atol=0.0051)
    torch.testing.assert_close(loaded.shared, model.shared, rtol=0, atol=0)
    assert_within(loaded[:-1], model[:-1], **LIMITS)


@pytest.mark.parametrize("source", ["version 1", "sorted", "ordered"])
def test_the_page_is_enough_to_decode_a_file(tmp_path, source):
    path = VERSION_1 if source == "version 1" else tmp_path / "model.skz"
    if path != VERSION_1:
        model = varied_model(1100)
        write_skz(model, path, ordered=source == "ordered", steps={"decoder": 0.1})
    header, rows, shared = by_the_page.decode(path.read_bytes())
    loaded = read_model(path)
    assert len(header["chunks"]) > 1
    assert path != VERSION_1 or set(header["streams"]) == {1, 2, 4, 8}
    for name, column in loaded.columns().items():
        found = torch.tensor([row[name] for row in rows]).to(column).reshape(column.shape)
        torch.testing.assert_close(found, column, rtol=1e-4, atol=1e-5)
    for name, tensor in loaded.shared.items():
        assert tensor.flatten().tolist() == pytest.approx(shared[name])


def test_extra_columns_follow_their_rows_exactly_or_to_their_step(tmp_path):
    model = varied_model(500)
    model.extras["time"][3] = torch.nan
    loaded = round_trip(model, tmp_path / "a.skz", steps={"motion": 0.01, "time": 0.5, "rank": 9})
    source = model[loaded.extras["rank"].long()]
    assert 0 < (loaded.extras.pop("motion") - source.extras.pop("motion")).abs().max() <= 0.0051
    torch.testing.assert_close(loaded.extras, source.extras, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(loaded.shared, model.shared, rtol=0, atol=0)
    torch.testing.assert_close(loaded.means[:-1], source.means[:-1], rtol=0, atol=0.02)
    # Such columns may refer to the axes, so those are not sorted.
    torch.testing.assert_close(loaded.log_scales, source.log_scales, rtol=0, atol=0.032)


def test_an_ordered_file_keeps_the_order_and_begins_with_a_small_chunk(tmp_path):
    model, path = random_model(5000, 0), tmp_path / "a.skz"
    loaded = round_trip(model, path, ordered=True)
    assert json.loads(records(path)[0])["chunks"] == [1024, 1024, 2048, 904]
    torch.testing.assert_close(loaded.means, model.means, rtol=0, atol=0.02)
    torch.testing.assert_close(covariances(loaded), covariances(model), rtol=0.1, atol=0.005)


def test_each_chunk_decodes_without_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_ROWS", 100)
    path = tmp_path / "a.skz"
    whole = round_trip(random_model(300), path)
    header, *chunks = records(path)
    rewrite(path, [json.dumps(json.loads(header) | {"chunks": [100]}).encode(), chunks[1]])
    assert_identical(read_model(path), whole[100:200])


def test_rows_without_higher_harmonics_pay_nothing_for_them(tmp_path):
    model = random_model(2000)
    model.sh_rest[1:] = 0
    write_model(model, tmp_path / "mixed.skz")
    write_model(model.with_sh_degree(0), tmp_path / "flat.skz")
    assert (tmp_path / "mixed.skz").stat().st_size < 1.05 * (tmp_path / "flat.skz").stat().st_size


@pytest.mark.parametrize("wild", [1e6, -1e30, 3e38])
def test_wild_finite_values_harm_no_other_row(tmp_path, wild):
    model = random_model(400)
    model.means[0, 1], model.sh0[1], model.sh_rest[2, 4], model.log_scales[3] = (
        wild,
        wild,
        wild,
        -30,
    )
    loaded = round_trip(model, tmp_path / "a.skz", ordered=True)
    assert_within(loaded[4:], model[4:], **LIMITS)
    assert loaded.finite_rows().all()
    assert loaded.means[0, 1] == pytest.approx(wild, rel=1e-6)


def test_every_changed_byte_is_noticed(tmp_path):
    path = tmp_path / "a.skz"
    write_model(random_model(3, 0), path)
    good = path.read_bytes()
    for index in range(len(good)):
        path.write_bytes(good[:index] + bytes([good[index] ^ 4]) + good[index + 1 :])
        with pytest.raises(InputError, match=r"a\.skz"):
            read_model(path)
    path.write_bytes(good + b"\0")
    with pytest.raises(InputError, match="follow its last record"):
        read_model(path)
    path.write_bytes(good[:4] + b"\3" + good[5:])
    with pytest.raises(InputError, match=r"version 3.*Upgrade"):
        read_model(path)


def tensor(**changes):
    return [{"name": "x", "dtype": "float32", "shape": [1], "step": 0} | changes]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chunks": [65536] * 60_000}, "declares 3,932,160,000 Gaussians"),
        ({"chunks": [4_000_000_000]}, "not from 1 to 65536"),
        ({"chunks": [49]}, "chunk 0"),
        ({"chunks": []}, "no chunks"),
        ({"extras": tensor(shape=[2**40, 2**40])}, "declares"),
        ({"extras": tensor(name="means")}, "share a name"),
        ({"extras": tensor(dtype="object")}, "unknown type"),
        ({"shared": tensor(shape=[10**12])}, "declares"),
        ({"shared": tensor()}, "cut short"),
        ({"sh_degree": 0}, "header"),
        ({"streams": [3]}, "width"),
        ({"classes": None}, "header"),
        ({"offset": [0, float("nan"), 0]}, "finite"),
    ],
)
def test_a_false_header_with_a_true_checksum_is_refused(tmp_path, change, message):
    path = tmp_path / "a.skz"
    write_model(random_model(50), path)
    header, chunk = records(path)
    rewrite(path, [json.dumps(json.loads(header) | change).encode(), chunk])
    with pytest.raises(InputError, match=message):
        read_model(path)


def test_a_false_chunk_with_a_true_checksum_raises_nothing_else(tmp_path):
    path = tmp_path / "a.skz"
    write_model(random_model(12, 0), path)
    header, chunk = records(path)
    refused = 0
    for index in range(len(chunk)):
        rewrite(path, [header, chunk[:index] + bytes([chunk[index] ^ 0xFF]) + chunk[index + 1 :]])
        try:
            assert len(read_model(path)) == 12
        except InputError:
            refused += 1
    assert refused >= 12


@pytest.mark.parametrize("declared", [100, 50_000_000])
def test_a_decompression_bomb_is_not_inflated(tmp_path, declared):
    data, path = zlib.compress(bytes(50_000_000), 1), tmp_path / "a.skz"
    sizes = struct.pack("<III", len(data), declared, zlib.crc32(data))
    path.write_bytes(container.start(1) + sizes + data)
    with pytest.raises(InputError, match="declares"):
        read_model(path)
