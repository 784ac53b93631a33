"""What an exported file tells whoever gets it."""

import getpass
import gzip
import json
import re

import pytest
from PIL import ExifTags, Image

from splatkit.core.transforms import move
from splatkit.formats import SUFFIXES, read_model, write_model
from tests.exporting.worlds import ball
from tests.scenes import captures

UTM = (587_000, 3_338_000, 310)
WARNING = "gives away where on Earth"


def test_a_page_names_photos_only_when_asked(splatkit, run_folder, tmp_path):
    def names(*flags):
        splatkit("export", run_folder, tmp_path / "a.html", "--steps", 0, *flags)
        page = (tmp_path / "a.html").read_text("utf-8")
        assert ("photo 3" in page) == bool(flags) and str(tmp_path) not in page
        manifest = json.loads(re.search(r'id="manifest">(.*?)</script>', page)[1])
        return {camera["name"] for camera in manifest["cameras"]}

    assert names() == {f"Camera {number}" for number in range(1, 13)}
    assert names("--photo-names") == {f"images/photo {number}.png" for number in range(12)}
    refused = splatkit("export", run_folder, tmp_path / "a.ply", "--photo-names", status=2)
    assert "is no page" in refused.err


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".tif"])
def test_no_file_holds_a_path_or_a_name(splatkit, run_folder, tmp_path, suffix):
    write_model(ball(200), run_folder / "model.safetensors")
    out = tmp_path / f"a{suffix}"
    printed = splatkit("export", run_folder, out, "--json", *["--steps", 0] * (suffix == ".skz"))
    assert json.loads(printed.out)["shows_place"] is False and WARNING not in printed.err
    content = out.read_bytes()
    content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
    for private in tmp_path.name, "capture", "photo 0", f"/{getpass.getuser()}":
        assert private.encode() not in content


@pytest.mark.parametrize("suffix", [".ply", ".spz", ".glb", ".skz", ".html", ".tif"])
def test_map_coordinates_are_pointed_out_and_the_remedy_works(splatkit, tmp_path, suffix):
    source, out = tmp_path / "site.ply", tmp_path / f"a{suffix}"
    write_model(move(ball(200), UTM), source)
    flags = ["--json", *["--steps", 0] * (suffix in (".skz", ".html"))]
    printed = splatkit("export", source, out, *flags)
    assert json.loads(printed.out)["shows_place"] and f"{out} {WARNING}" in printed.err
    if suffix == ".ply":
        remedy = re.search(r"--move \S+ \S+ -?\d+", printed.err)[0].split()
        assert WARNING not in splatkit("export", source, out, *flags, *remedy).err
        assert read_model(out).offset == (0, 0, 0) and read_model(out).means.abs().max() < 2


def test_a_georeferenced_map_is_pointed_out(splatkit, ball_files, tmp_path):
    flags = "--scene", ball_files[1], "--map.crs", "EPSG:32614"
    printed = splatkit("export", ball_files[0], tmp_path / "a.tif", *flags)
    assert WARNING in printed.err and "EPSG:32614" in printed.err


def test_photos_that_keep_their_gps_position_are_pointed_out(splatkit, tmp_path):
    captures.nerfstudio(tmp_path / "capture", captures.rig())
    assert WARNING not in splatkit("export", tmp_path / "capture", tmp_path / "a.colmap").err
    photo, exif = captures.load(tmp_path / "capture").views[0].path, Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (30.0, 10.0, 5.0)}
    Image.open(photo).copy().save(photo, exif=exif)
    printed = splatkit("export", tmp_path / "capture", tmp_path / "b.colmap")
    assert "1 of its photos keep their GPS position" in printed.err
