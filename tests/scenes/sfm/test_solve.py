import json
import logging
import shutil
import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from splatkit.core import terminal
from splatkit.core.errors import InputError
from splatkit.scenes import load_scene
from splatkit.scenes.sfm import mapping, matching, solve, solve_capture
from splatkit.scenes.sfm.backend import colmap
from splatkit.scenes.sfm.matching import Pictures
from splatkit.scenes.sfm.photos import find_photos, read_photo
from splatkit.scenes.sfm.triangulation import retriangulate


def true_centres(town):
    photos = json.loads((town / "truth.json").read_text())["photos"]
    poses = [np.array(photo["world_to_camera"]) for photo in photos]
    return np.array([-pose[:, 3] @ pose[:, :3] for pose in poses])


def solved_centres(solved):
    images = colmap().Reconstruction(solved.model_folder).images.values()
    return np.array([image.projection_center() for image in sorted(images, key=lambda i: i.name)])


def assert_same_shape(found, true):
    similarity = colmap().estimate_sim3d(found, true)
    assert np.abs(similarity * found - true).max() < 2  # metres, seen from 120 m


def exif_at(east, north, altitude):
    """On the meridian of UTM zone 19, in the south, where its grid is square to the globe's."""
    exif = Image.Exif()
    exif.get_ifd(IFD.Exif)[Base.FocalLengthIn35mmFilm] = 33
    exif.get_ifd(IFD.GPSInfo).update(
        {
            GPS.GPSLatitudeRef: "S",
            GPS.GPSLatitude: (29.0, 59.0, 60 - north / 30.792),
            GPS.GPSLongitudeRef: "W",
            GPS.GPSLongitude: (68.0, 59.0, 60 - east / 26.802),
            GPS.GPSAltitude: 500 + altitude,
        }
    )
    return exif


def test_photos_with_gps_come_out_in_metres_and_are_solved_once(
    town, tmp_path, monkeypatch, capfd, caplog
):
    folder, centres = tmp_path / "fotos día" / "images", true_centres(town)
    folder.mkdir(parents=True)
    for index, centre in enumerate(centres):
        image, exif = Image.open(town / "images" / f"{index:06}.png"), exif_at(*centre)
        if index == 2:
            image, exif[Base.Orientation] = image.rotate(90, expand=True), 6
        image.save(folder / f"é {index}.{'JPG' if index % 2 else 'jpg'}", quality=97, exif=exif)
    (folder / "broken.jpg").write_bytes(b"\xff\xd8 no more")
    before = sorted(folder.parent.rglob("*"))

    monkeypatch.setattr(solve.log, "handlers", [])  # An earlier command may have left its own.
    solved = solve_capture(folder.parent)
    place = solved.georeference
    assert (solved.image_folder, place["crs"]) == (folder, "EPSG:32719")
    assert place["horizontal_residual"]["median"] < 1
    on_the_map = centres + np.array([500_000, 6_681_214.6, 500])
    misses = np.abs(solved_centres(solved) + place["origin"] - on_the_map).max(1)
    assert np.delete(misses, 2).max() < 1
    assert misses[2] < 15  # Team with its lens, it trades focal length for height.
    assert "broken.jpg" in caplog.text
    assert capfd.readouterr() == ("", "")
    assert sorted(folder.parent.rglob("*")) == before

    monkeypatch.setattr(solve, "map_photos", None)
    moved = folder.rename(tmp_path / "moved")
    assert solve_capture(moved) == solve.SolvedCapture(solved.model_folder, moved, place)
    turned = next(view for view in load_scene(moved).views if view.name == "é 2.jpg")
    upright = np.asarray(Image.open(town / "images" / "000002.png"), float)
    assert np.median(np.abs(turned.read().rgb.numpy() - upright)) < 10

    spared = load_scene(moved, hold_out=True)
    whole = load_scene(moved)
    gaps, nearest = torch.cdist(spared.points.double(), whole.points.double()).min(1)
    assert 0.8 * len(whole.points) < len(spared.points) <= len(whole.points)
    assert gaps.median() < 0.1
    assert (spared.colors - whole.colors[nearest]).abs().median() < 0.05

    training, [held_out] = spared.split(True)
    model, edited = colmap().Reconstruction(solved.model_folder), tmp_path / "edited"
    for feature in model.find_image_with_name(held_out.name).points2D:
        feature.xy = feature.xy + 9
    edited.mkdir()
    model.write_binary(edited)
    Image.new("RGB", (256, 192)).save(held_out.path)
    points, colours = retriangulate(edited, training)
    assert np.allclose(points, spared.points, atol=1e-3) and np.allclose(colours, spared.colors)


def test_a_video_is_solved(town, tmp_path):
    with av.open(str(tmp_path / "flight.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", 25, width=256, height=192, bit_rate=10**8)
        stream.thread_count = 2  # The file differs with it.
        for path in sorted((town / "images").iterdir()):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.open(path))))
        container.mux(stream.encode())
    solved = solve_capture(tmp_path)
    assert solved.georeference is None
    assert len(list(solved.image_folder.iterdir())) == 8
    assert_same_shape(solved_centres(solved), true_centres(town))
    model = colmap().Reconstruction(solved.model_folder)
    seen = model.images[1].get_observation_points2D()
    x, y = np.array([feature.xy for feature in seen]).astype(int).T
    colours = np.array([model.points3D[feature.point3D_id].color for feature in seen], int)
    photo = np.asarray(Image.open(solved.image_folder / model.images[1].name))
    assert np.median(np.abs(photo[y, x] - colours)) < 15


@pytest.mark.parametrize("failing", ["_global", "_incremental"])
def test_either_mapper_solves_and_few_placed_photos_are_a_loud_warning(
    town, tmp_path, monkeypatch, caplog, failing
):
    monkeypatch.setattr(mapping, failing, lambda *_: [])
    folder = shutil.copytree(town / "images", tmp_path / "photos")
    for index in range(3):
        Image.new("RGB", (64, 48), "white").save(folder / f"wall{index}.png")
    for _ in range(2):
        caplog.clear()
        solved = solve_capture(folder)
        [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
        assert "ONLY 8 OF 11" in warning.message and "wall0.png" in warning.message
    assert_same_shape(solved_centres(solved), true_centres(town))


def test_a_database_that_cannot_be_written_is_one_error(town, tmp_path):
    names = [f"00000{index}.png" for index in range(3)]
    (tmp_path / "database.db-wal").mkdir()
    with pytest.raises(OSError, match="COLMAP says"):
        mapping.map_photos(Pictures(town / "images", names), tmp_path)


def test_photos_with_nothing_in_common_are_one_error(tmp_path, cache):
    for index in range(3):
        noise = np.random.default_rng(index).integers(256, size=(40, 40), dtype=np.uint8)
        Image.fromarray(noise).save(tmp_path / f"{index}.png")
    with pytest.raises(InputError, match="no cameras could be found for its 3 pictures"):
        solve_capture(tmp_path)
    assert not [path for path in (cache / "solves").iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("files", "given", "cause"),
    [
        ([], "absent", "does not exist"),
        ([], "", "holds 0 photos"),
        (["a.jpg"], "a.jpg", "single photo"),
        (["a.jpg", "b.jpg", "c.jpg"], "", "not an image"),
        (["a.heic", "b.heic", "c.heic"], "", "pillow-heif"),
        (["a.mp4"], "a.mp4", "cannot be read as a video"),
    ],
)
def test_unusable_captures_are_one_error(tmp_path, monkeypatch, files, given, cause):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    for name in files:
        (tmp_path / name).write_bytes(b"junk")
    with pytest.raises(InputError, match=cause):
        solve_capture(tmp_path / given)


def test_photos_are_found_in_folders_but_not_among_masks_or_smaller_copies(tmp_path):
    for name in ("100/a.jpg", "101/a.JPG", "101/._a.JPG", "masks/a.png", "images_4/a.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_photos(tmp_path) == [tmp_path / "100/a.jpg", tmp_path / "101/a.JPG"]


@pytest.mark.parametrize(
    ("photos", "others"),
    [
        ("a.jpg b.jpg face_mask.jpg", "a_mask.png b.jpg.mask.png"),
        ("images/a.jpg images/b.jpg images/c.jpg images/d.jpg", "1.png 2.png 3.png"),
        ("a.jpg b.jpg c.jpg", "images/logo.png"),
    ],
)
def test_masks_and_previews_beside_the_photos_are_not_solved(tmp_path, photos, others):
    (tmp_path / "images").mkdir()
    for name in f"{photos} {others}".split():
        (tmp_path / name).touch()
    assert find_photos(tmp_path) == [tmp_path / name for name in photos.split()]


@pytest.mark.parametrize("name", ["deep.tif", "deep.png", "plain.tiff", "phone.heic"])
def test_other_formats_give_the_same_pixels(tmp_path, name):
    grey = np.add.outer(np.arange(64), 2 * np.arange(80)).astype(np.uint8)
    if name.endswith("heic"):
        pytest.importorskip("pillow_heif").register_heif_opener()
    pixels = grey.astype(np.uint16) * 257 if name.startswith("deep") else grey
    Image.fromarray(pixels).save(tmp_path / name)
    found, facts = read_photo(tmp_path / name)
    assert np.abs(found.astype(int) - grey[..., None]).max() <= (4 if name.endswith("heic") else 0)
    assert (facts.size, facts.focal) == ((80, 64), None)
    assert np.isnan(facts.fix).all()


def test_a_folded_model_loses_to_a_smaller_sound_one(town, tmp_path, monkeypatch):
    solve_globally, solve_incrementally = mapping._global, mapping._incremental

    def folded(*arguments):
        [model] = solve_globally(*arguments)
        for number in (1, 2, 3):
            pose = model.images[9 - number].cam_from_world()
            model.images[number].frame.rig_from_world = pose
        return [model]

    def smaller(*arguments):
        [model] = solve_incrementally(*arguments)
        model.deregister_frame(model.images[8].frame_id)
        return [model]

    monkeypatch.setattr(mapping, "_global", folded)
    monkeypatch.setattr(mapping, "_incremental", smaller)
    monkeypatch.setattr(mapping._Mapper, "_weak", lambda *_: {0})
    solved = solve_capture(shutil.copytree(town / "images", tmp_path / "photos"))
    assert_same_shape(solved_centres(solved), true_centres(town)[:7])


def test_a_part_whose_scale_nothing_fixes_is_left_out(town, tmp_path, monkeypatch, caplog):
    solve_globally = mapping._global

    def hinged(*arguments):
        """Photos 6 to 8 share points with the rest only in pairs."""
        [model] = solve_globally(*arguments)
        for number, point in list(model.points3D.items()):
            sides = [[e for e in point.track.elements if (e.image_id > 5) == s] for s in (0, 1)]
            extra = [(e.image_id, e.point2D_idx) for side in sides for e in side[1:]]
            if all(sides) and number % 4 == 0:
                for observation in extra:
                    model.delete_observation(*observation)
            elif all(sides):
                model.delete_point3D(number)
        return [model]

    monkeypatch.setattr(mapping, "_global", hinged)
    monkeypatch.setattr(mapping, "_incremental", lambda *_: [])
    solved = solve_capture(shutil.copytree(town / "images", tmp_path / "photos"))
    assert "ONLY 5 OF 8" in caplog.text
    assert_same_shape(solved_centres(solved), true_centres(town)[:5])


def test_progress_counts_every_photo_once(town, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_REPORTS", 0)
    caplog.set_level(logging.INFO, logger=solve.log.name)
    names = [f"{index:06}.png" for index in range(5)]
    graph = matching.MatchGraph(Pictures(town / "images", names), tmp_path)
    graph.fitting_effort()
    tried = dict(graph.keypoints)
    graph.find_features(range(5), matching.QUICK)
    counts = [message for message in caplog.messages if message.startswith("Finding features")]
    assert counts == [f"Finding features: {done} of 5" for done in range(1, 6)]
    assert 0 < len(tried) < 5
    assert all(graph.keypoints[photo] is found for photo, found in tried.items())
