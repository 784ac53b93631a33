"""splatkit fit"""

import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import splatkit
from splatkit.cli.main import main
from splatkit.fitting.image import PixelRows
from splatkit.fitting.polygons import read_polygons
from splatkit.fitting.sdf import Solid
from splatkit.fitting.target import Sweep
from splatkit.fitting.volume import VolumeTarget

SMALL = ["--steps", "120", "--batch", "1024", "--width", "32", "--device", "cpu"]


@pytest.fixture(autouse=True)
def small_pictures(monkeypatch):
    for name in ("_SURFACE_SIDE", "_VOLUME_SIDE"):
        monkeypatch.setattr(f"splatkit.fitting.pictures.{name}", 32)
    monkeypatch.setattr("splatkit.fitting.sdf._TEST_POINTS", 20_000)


def fit(kind, source, *flags):
    out = source.with_name("fitted")
    assert main(["fit", kind, str(source), "--out", str(out), *SMALL, *flags]) == 0
    return out, json.loads((out / "metrics.json").read_text())


def refusal(capsys, *words):
    assert main([*map(str, words)]) == 2
    return capsys.readouterr().err


def waves(channels, dtype=np.uint8, shape=(40, 300)):
    y, x, c = np.indices((*shape, channels))
    return ((0.5 + 0.4 * np.sin(x / 19 + c) * np.cos(y / 9)) * np.iinfo(dtype).max).astype(dtype)


@pytest.mark.parametrize(
    ("kind", "channels", "dtype"),
    [
        ("hash", 3, np.uint8),
        ("probes", 4, np.uint8),
        ("dense", 1, np.uint16),
        ("coarse", 3, np.uint16),
    ],
)
def test_an_image_is_fitted_and_decoded(tmp_path, monkeypatch, kind, channels, dtype):
    # Only some rows are in memory at a time.
    monkeypatch.setattr("splatkit.fitting.image._RESIDENT_BYTES", 18_000)
    image = waves(channels, dtype).squeeze()
    tifffile.imwrite(
        source := tmp_path / "in.tif", image, photometric="rgb" if channels > 1 else None
    )
    out, metrics = fit("image", source, "--grid.kind", kind, "--grid.resolution", "64")
    decoded, white = tifffile.imread(out / "decoded.tif"), np.iinfo(dtype).max
    error = np.square((decoded.astype(float) - image) / white).mean()
    assert decoded.dtype == dtype and metrics["psnr"] == pytest.approx(
        -10 * np.log10(error), abs=0.01
    )
    assert (
        metrics["psnr"] > 30
        and metrics["model_bytes"] == (out / "model.safetensors").stat().st_size
    )
    assert Image.open(out / "preview.png").size == (300, 40)
    assert splatkit.load(out)(torch.tensor([270.5, 9.5])).numpy() == pytest.approx(
        decoded[9, 270], abs=0.6
    )
    assert main(["export", str(out), str(tmp_path / "again.tif")]) == 0
    assert (tmp_path / "again.tif").read_bytes() == (out / "decoded.tif").read_bytes()


@pytest.mark.parametrize(("total", "count"), [(1000, 50), (1003, 64), (7, 20)])
def test_a_sweep_takes_everything_before_it_repeats(total, count):
    sweep, generator = Sweep(total), torch.Generator()
    taken = torch.cat([sweep.take(count, generator) for _ in range(-(-total // count))])
    assert taken.unique().tolist() == list(range(total))


def save_turned(image, path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(image)).save(path, "PNG", exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        lambda image, path: tifffile.imwrite(path, image, tile=(32, 48), compression="zlib"),
        lambda image, path: tifffile.imwrite(
            path, image, rowsperstrip=7, compression="zlib", bigtiff=True
        ),
        lambda image, path: tifffile.imwrite(path, image, byteorder=">"),
        lambda image, path: tifffile.imwrite(
            path, image.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
        ),
        lambda image, path: Image.fromarray(image).save(path, "TIFF", compression="tiff_lzw"),
        lambda image, path: Image.fromarray(image).save(path, "WEBP", lossless=True),
        save_turned,
    ],
)
def test_every_way_of_saving_gives_the_same_pixels(tmp_path, save):
    save(image := waves(3, shape=(300, 70)), tmp_path / "picture")
    pixels = PixelRows(tmp_path / "picture", tmp_path)
    assert np.array_equal(pixels.read(0, 999), image)
    pixels.close()


@pytest.mark.parametrize(("channels", "photometric"), [(3, "minisblack"), (1, "miniswhite")])
def test_deep_tiffs_keep_their_shades(tmp_path, channels, photometric):
    image = waves(channels, np.uint16)
    stored = image if channels > 1 else ~image[..., 0]
    options = {"planarconfig": "contig"} if channels > 1 else {}
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric=photometric, **options)
    pixels = PixelRows(tmp_path / "a.tif", tmp_path)
    assert np.array_equal(pixels.read(0, 999), image)
    pixels.close()


def test_a_stack_has_all_its_slices_however_it_was_written(tmp_path):
    volume = np.ones((10, 6, 7), "f4")
    # So ImageJ writes a stack of over 4 GB.
    tifffile.imwrite(tmp_path / "a.tif", volume, imagej=True, truncate=True)
    for half in np.split(volume, 2):
        tifffile.imwrite(tmp_path / "b.tif", half, append=True)
    for name in ("a.tif", "b.tif"):
        assert VolumeTarget(tmp_path / name, torch.device("cpu"), tmp_path).domain.shape == (
            10,
            6,
            7,
        )


@pytest.mark.parametrize("suffix", [".obj", ".OFF"])
def test_a_far_mesh_of_concave_faces_keeps_its_shape(tmp_path, suffix):
    outline = [(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3), (0, 2)]
    points = [(z + 0.1, x + 5e5, y + 4e6 + 0.1) for z in (0, 1) for x, y in outline]
    faces = [[i, (i + 1) % 9, (i + 1) % 9 + 9, i + 9] for i in range(9)]
    faces += [[*range(8, -1, -1)], [*range(13, 18), *range(9, 13)]]
    lines = [" ".join(map(str, point)) for point in points]
    if suffix == ".obj":
        lines = ["# A U", *(f"v {line} 1 1 1" for line in lines), "vn 0 0 1"]
        lines += ["f " + " ".join(f"{i - 18 if i % 2 else i + 1}//1" for i in f) for f in faces]
    else:
        lines = ["OFF", "18 11 0", *lines, *(" ".join(map(str, [len(f), *f])) for f in faces)]
    (path := tmp_path / f"a{suffix}").write_bytes("\r\n".join(lines).encode())
    vertices, triangles = read_polygons(path)
    a, b, c = vertices[triangles].transpose(1, 0, 2)
    assert np.array_equal(vertices, points)
    assert np.linalg.norm(np.cross(b - a, c - a), axis=1).sum() / 2 == pytest.approx(2 * 7 + 16)
    pytest.importorskip("open3d")
    solid = Solid(path)
    probes = (np.array([[0.5, 0.4, 2], [0.5, 1.6, 2]]) + points[0] - solid.origin) / solid.side
    assert solid.holds(probes.astype("f4")).tolist() == [True, False]


def test_a_volume_is_fitted_and_decoded(tmp_path):
    z, y, x = np.indices((12, 20, 26))
    np.save(
        source := tmp_path / "in.npy", volume := 900 + 50 * np.sin(x / 4 + z / 3) * np.cos(y / 5)
    )
    out, metrics = fit("volume", source)
    error = np.square((np.load(out / "decoded.npy") - volume) / np.ptp(volume)).mean()
    assert 35 < metrics["psnr"] == pytest.approx(-10 * np.log10(error), abs=0.01)
    assert np.asarray(Image.open(out / "preview.png")).std((0, 1)).min() > 10


def test_a_ring_comes_back_with_its_hole(tmp_path, capsys):
    pytest.importorskip("open3d")
    trimesh = pytest.importorskip("trimesh")
    ring = trimesh.creation.torus(10, 3).apply_translation([500, 0, -40])
    ring.export(source := tmp_path / "ring.stl")
    out, metrics = fit("sdf", source, "--grid.resolution", "32", "--steps", "250")
    mesh = trimesh.load(out / "mesh.ply")
    assert metrics["iou"] > 0.97 and mesh.is_watertight and mesh.euler_number == 0
    assert mesh.volume == pytest.approx(ring.volume, rel=0.03)
    assert mesh.bounds == pytest.approx(ring.bounds, abs=0.3)
    distances = splatkit.load(out)(torch.tensor([[510, 0, -37.5], [510, 0, -36.5]]))
    assert distances[:, 0].tolist() == pytest.approx([-0.5, 0.5], abs=0.2)

    assert "is a fitted sdf" in refusal(capsys, "render", out, "--out", tmp_path / "pictures")
    assert "already holds" in refusal(capsys, "fit", "sdf", source, "--out", out)
    assert "replaced by" in refusal(
        capsys, "fit", "sdf", out / "mesh.ply", "--out", out, "--overwrite"
    )
    ring.faces = ring.faces[1:]
    ring.export(source)
    message = refusal(capsys, "fit", "sdf", source, "--out", out, "--overwrite")
    assert "is not closed" in message and "3 edges" in message and (out / "mesh.ply").exists()
    source.write_bytes(b"not a mesh")
    assert "no triangles" in refusal(capsys, "fit", "sdf", source, "--out", out, "--overwrite")


@pytest.mark.parametrize(
    ("kind", "name", "write", "cause"),
    [
        ("image", "a.png", None, "does not exist"),
        ("image", "a.png", lambda path: path.write_bytes(b""), "cannot be decoded"),
        (
            "image",
            "a.tif",
            lambda path: path.write_bytes(b"II*\0\x08\0\0\0junk"),
            "cannot be decoded",
        ),
        (
            "image",
            "a.tif",
            lambda path: tifffile.imwrite(path, np.zeros((4, 4), "f4")),
            "floating-point",
        ),
        ("image", "a.tif", lambda path: tifffile.imwrite(path, np.zeros((4, 4), "i2")), "int16"),
        ("sdf", "a.txt", lambda path: path.write_text("v 0 0 0"), "no mesh format"),
        ("volume", "a.npy", lambda path: path.write_text("1 2 3"), "is damaged"),
        ("volume", "a.npy", lambda path: np.save(path, np.zeros((4, 4))), "holds float64 (4, 4)"),
        ("volume", "a.npy", lambda path: np.save(path, np.full((2, 2, 2), np.nan)), "NaN"),
        ("volume", "a.tif", lambda path: tifffile.imwrite(path, waves(3)), "no grid"),
        (
            "volume",
            "channels.tif",
            lambda path: tifffile.imwrite(path, np.zeros((5, 2, 6, 7), "f4"), imagej=True),
            "(5, 2, 6, 7)",
        ),
    ],
)
def test_bad_input_gets_one_clear_message(tmp_path, capsys, kind, name, write, cause):
    if write:
        write(tmp_path / name)
    message = refusal(capsys, "fit", kind, tmp_path / name, "--out", tmp_path / "out")
    assert name in message and cause in message and len(message.splitlines()) == 1
