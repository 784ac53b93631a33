import random

import pytest

from splatkit import InputError
from splatkit.core.sizes import parse_size
from splatkit.training.config import Config, preset_names, read_config, with_changes, write_config

CLEAN = 'scene = "Straße 写真"\nsteps = 7000\neval = true\n\n[splats.rates]\nmeans = 0.00025\n'
EXPECTED = with_changes(
    Config(),
    {"scene": "Straße 写真", "steps": 7000, "eval": True, "splats": {"rates": {"means": 2.5e-4}}},
)


def read(tmp_path, content):
    path = tmp_path / "réglages.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config(path, Config())


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        *(
            CLEAN.replace("7000", spelling)
            for spelling in ("7_000", "7e3", "7000.0", '"7000"', "+7000")
        ),
        *(
            CLEAN.replace("0.00025", spelling)
            for spelling in ("2.5e-4", "2.5E-04", '"0.00025"', ".00025")
        ),
        CLEAN.replace("true", '"TRUE"'),
        CLEAN.replace("true", "True"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("stesp = 5", "stesp is not a setting. Use steps"),
        ("[splats.rates]\nmean = 1", "splats.rates.mean is not a setting"),
        ("steps = 1.5", "whole number"),
        ("steps = -1", "0 or more"),
        ("steps = true", "whole number"),
        ("time_limit = nan", "finite"),
        ("time_limit = inf", "finite"),
        ("downscale = 0.5", "1 or more"),
        ("downscale = 1,5", "line 1"),
        ('scene = "C:\\Users\\me"', "single ones"),
        ("splats = 3", "table"),
        ("[splats]\nsh_degree = 4", "from 0 to 3"),
        ("[splats]\nbackground = [1, 1]", "3 numbers"),
        ('[splats.growth]\nstrategy = "x"', "classic"),
        ('photo_cache = "lots"', "500MB"),
        ("version = 2", "Upgrade"),
    ],
)
def test_errors_name_the_file_and_the_remedy(tmp_path, content, words):
    with pytest.raises(InputError, match=f"réglages.toml: .*{words}"):
        read(tmp_path, content)


def test_damaged_files_load_or_get_one_error(tmp_path):
    write_config(EXPECTED, tmp_path / "whole.toml")
    whole, chance, loaded = (tmp_path / "whole.toml").read_bytes(), random.Random(0), 0
    assert read(tmp_path, whole) == EXPECTED
    for _ in range(200):
        place = chance.randrange(len(whole))
        rest = whole[place + 1 :] if chance.random() < 0.8 else b""
        try:
            read(tmp_path, whole[:place] + bytes([chance.choice(b'09e-."[]=\n\xff\0')]) + rest)
            loaded += 1
        except InputError:
            pass
    assert 0 < loaded < 200


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_loads(name):
    assert read_config(name, Config()) != Config()


@pytest.mark.parametrize(
    ("text", "size"),
    [("24GB", 24 * 10**9), ("1.5 GiB", 3 * 2**29), ("500m", 5 * 10**8), ("12", 12)],
)
def test_sizes(text, size):
    assert parse_size("flag", text) == size
