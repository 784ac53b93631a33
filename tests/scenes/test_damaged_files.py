"""Files saved another way give the same scene. Damaged ones give a sound scene or one error."""

import io
import json
import re

import numpy as np
import pytest

from splatkit.core.errors import InputError
from splatkit.core.text import decode, encoding_of, read_start
from splatkit.scenes import describe_capture, seeds
from splatkit.scenes.finder import is_photo
from splatkit.scenes.text import parse_json, read_record
from tests.scenes import captures
from tests.scenes.captures import LAYOUTS, assert_matches, load, pixels, rig, save, write

DECIMAL = r"(?<![\w.\"])-?\d+\.\d+(?:e-?\d+)?"
RESAVED = {
    "bom": lambda text: "\ufeff" + text,
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "padded": lambda text: "\n" + text.replace("\n", " \t\n\n"),
    "no final newline": str.rstrip,
    "exponents": lambda text: re.sub(DECIMAL, lambda m: f"{float(m[0]):.17E}", text),
}
RESPELLED = {
    "decimal commas": lambda number: number.replace(".", ","),
    "signs": lambda number: f"{float(number):+}".replace("-", "\N{MINUS SIGN}"),
    "no leading zero": lambda number: re.sub(r"^(-?)0\.", r"\1.", number),
}
TEXT_LAYOUTS = [
    captures.colmap_text,
    captures.nerfstudio,
    captures.odm,
    captures.metashape,
    captures.polycam,
    captures.realitycapture_xmp,
    captures.record3d,
]


@pytest.fixture(autouse=True)
def few_seeds(monkeypatch):
    monkeypatch.setattr(seeds, "_FRUSTUM_POINTS", 60)


def text_files(folder):
    suffixes = (".txt", ".json", ".xml", ".xmp", ".csv")
    return [path for path in folder.rglob("*") if path.suffix in suffixes]


@pytest.mark.parametrize("writer", TEXT_LAYOUTS)
def test_text_saved_another_way(writer, tmp_path):
    originals = {path: path.read_text() for path in text_files(writer(tmp_path, rig()))}
    points = load(tmp_path).points
    for name, resave in (RESAVED | RESPELLED).items():
        for path, text in originals.items():
            if name in RESPELLED:
                quote = '"' * (path.suffix == ".json")
                text = re.sub(DECIMAL, lambda m, f=resave, q=quote: q + f(m[0]) + q, text)
            write(path, text if name in RESPELLED else resave(text))
        scene = load(tmp_path)
        assert_matches(scene, rig())
        assert np.array_equal(scene.points, points), name


def test_json_edited_by_hand(tmp_path):
    path = captures.nerfstudio(tmp_path, rig()) / "transforms.json"
    text = (
        path.read_text().replace('"w": 48', '// Halved.\n/* 96, */ "w": 48').replace("\n}", ",\n}")
    )
    write(path, text.replace("images/", "images//").replace("OPENCV", " OpenCV "))
    assert_matches(load(tmp_path), rig())
    write(path, text.replace('"h": 32,', '"h": 32'))
    with pytest.raises(InputError, match=r"transforms\.json: line 5 "):
        load(tmp_path)


def test_a_bad_number_is_named_with_its_line(tmp_path):
    path = captures.colmap_text(tmp_path, rig()) / "sparse/0/points3D.txt"
    write(path, path.read_text() + "9 1 2 three 4 5 6 0\n")
    with pytest.raises(InputError, match=r"points3D\.txt: line 122: 'three' is not a number"):
        load(tmp_path)


@pytest.mark.parametrize("word", ["-nan(ind)", "1.#QNAN0", "-1.#IND", "inf", "oops"])
@pytest.mark.parametrize(
    "writer", [*TEXT_LAYOUTS, captures.realitycapture_csv, captures.stray_scanner]
)
def test_one_unreadable_pose_costs_that_photo(writer, word, tmp_path):
    truth = rig()
    truth.poses[2, :3, 3] += 0.001
    others = {path.name: path.read_text() for path in text_files(writer(tmp_path / "b", truth))}
    folder = writer(tmp_path / "a", rig())
    for path in text_files(folder):  # Spoil the numbers that depend on that photo's position.
        if others[path.name] != (text := path.read_text()):
            own = (value for value in re.findall(DECIMAL, text) if value not in others[path.name])
            is_text = word == "oops" and path.suffix == ".json"
            write(path, text.replace(next(own), f'"{word}"' if is_text else word))
    scene = load(folder)
    assert_matches(scene, rig(), [0, 1, 3, 4, 5])
    assert len(scene.findings["left_out"]) == 1


@pytest.mark.parametrize("line", ["6 PINHOLE 48 32 -nan(ind) 40 24 16", "6 PINHOLE 48 x 1", "6"])
def test_one_unreadable_lens_costs_its_photos(line, tmp_path):
    truth = rig()
    truth.cameras *= 6
    path = captures.colmap_text(tmp_path, truth) / "sparse/0/cameras.txt"
    write(path, re.sub(r"(?m)^6 .*", line, path.read_text()))
    assert_matches(load(tmp_path), truth, [0, 2, 3, 4, 5])


@pytest.mark.parametrize("writer", [captures.realitycapture_csv, captures.stray_scanner])
def test_tables_as_spreadsheets_save_them(writer, tmp_path):
    path = max(writer(tmp_path, rig()).glob("*.csv"), key=lambda path: path.stat().st_size)
    text = path.read_text()
    quoted = re.sub(r"[^,\n ]+", r'"\g<0>"', text)
    semicolons = re.sub(r"(?<=\d)\.(?=\d)", ",", text.replace(",", ";"))
    titled = "sep=,\nExported poses\n,,,\n" + text.replace("\n", ",\n,,\n")
    for resaved in (quoted, semicolons, titled, text.replace(",", "\t").encode("utf-16")):
        write(path, resaved)
        assert_matches(load(tmp_path), rig())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "é",
        "Größe €5.jpg",
        "1 0.5 café.png\n" * 5,
        "ñandú 12",
        "d°/1.jpg",
        "™",
        "coding: latin-1 é",
        "",
    ],
)
def test_the_three_encodings(text, encoding):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf_8_sig", "utf_8", "utf_16"])
def test_the_start_of_a_file_gives_its_encoding_wherever_it_is_cut(encoding):
    content = ("x,y\n" + "\N{MINUS SIGN}1," * 9).encode(encoding)
    starts = [read_start(io.BytesIO(content), size) for size in range(8, len(content), 2)]
    assert set(map(encoding_of, starts)) == {encoding}


def test_names_in_json_stay_as_they_are(tmp_path):
    found = parse_json('{"to inf, nan]": [-nan(ind), "0 inf, 1"], "b": inf, "c": 1}', tmp_path)
    assert repr(found) == "{'to inf, nan]': [nan, '0 inf, 1'], 'b': nan, 'c': 1}"
    name = b"caf\xe9.jpg".decode(errors="surrogateescape")
    write(tmp_path / "poses.json", json.dumps([name]))
    assert read_record(tmp_path / "poses.json") == [name]


def test_a_principal_point_cut_short_is_noticed(tmp_path):
    path = captures.colmap_text(tmp_path, rig()) / "sparse/0/cameras.txt"
    write(path, path.read_text().removesuffix("6.0\n"))
    with pytest.raises(InputError, match="cut short"):
        load(tmp_path)


def corrupted(data, rng):
    damaged, at = bytearray(data), int(rng.integers(len(data)))
    kind = rng.integers(4)
    if kind == 0:
        damaged[at] ^= 1 << rng.integers(8)
    elif kind == 1:
        damaged[at : at + 8] = rng.bytes(8)
    elif kind == 2:
        del damaged[at : at + rng.integers(1, 40)]
    else:
        values = list(re.finditer(rb'-?\d[\d.e-]*|"[^"]*"', data)) or [re.match(b"", data)]
        odd = [b"null", b"NaN", b"1e999", b"1e300", b"-1", b"0", b"[]", b"{}", b'""', b"9" * 30]
        damaged[slice(*values[rng.integers(len(values))].span())] = odd[rng.integers(len(odd))]
    return bytes(damaged)


def sound_scene_or_none(folder):
    try:
        scene = load(folder)
        photos = [view.read() for view in scene.views]
    except InputError as error:
        assert error.subject and error.cause and error.remedy
        return None
    assert len(scene.points) and scene.points.isfinite().all() and 0 < scene.extent < np.inf
    assert scene.colors.min() >= 0 and scene.colors.max() <= 1
    for view, photo in zip(scene.views, photos, strict=True):
        assert photo.rgb.shape == (view.camera.height, view.camera.width, 3)
        assert photo.nbytes == view.nbytes
    return scene


def camera_files(folder):
    files = sorted(path for path in folder.rglob("*.*") if not is_photo(path.name))
    return list({path.parent / re.sub(r"\d", "", path.name): path for path in files}.values())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("writer", LAYOUTS)
def test_truncated_files_never_give_a_wrong_camera(writer, tmp_path):
    rng, truth = np.random.default_rng(0), rig(5, points=12)
    for path in camera_files(writer(tmp_path, truth)):
        whole = path.read_bytes()
        for length in (0, len(whole) - 1, *rng.integers(len(whole), size=4)):
            write(path, whole[:length])
            if scene := sound_scene_or_none(tmp_path):
                shown = [view.read().rgb.numpy() for view in scene.views]
                kept = [i for i in range(5) if any(np.array_equal(pixels(i), s) for s in shown)]
                assert_matches(scene, truth, kept)
        write(path, whole)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("writer", LAYOUTS)
def test_corrupted_files(writer, tmp_path, rounds=12):
    rng = np.random.default_rng(1)
    for path in camera_files(writer(tmp_path, rig(5, points=12))):
        whole = path.read_bytes()
        for _ in range(rounds):
            write(path, corrupted(whole, rng))
            sound_scene_or_none(tmp_path)
        write(path, whole)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_corrupted_photos(kind, tmp_path, rounds=25):
    rng = np.random.default_rng(2)
    path = save(captures.colmap(tmp_path, rig(4, 12)) / "images/0000.png", pixels(0), format=kind)
    whole = path.read_bytes()
    for _ in range(rounds):
        head = int(rng.choice([200, len(whole)]))
        write(path, corrupted(whole[:head], rng) + whole[head:])
        assert describe_capture(tmp_path)["images"] >= 3
        sound_scene_or_none(tmp_path)
