"""What Metashape, RealityCapture and phone apps write, beyond their poses."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from splatkit.core.errors import InputError
from splatkit.scenes import SceneOptions, describe_capture
from tests.scenes import captures
from tests.scenes.captures import FOCAL, HEIGHT, WIDTH, assert_matches, load, rig, save, write

DEPTH = np.full((8, 12), 2.5, np.float32)
CONFIDENCE = np.tile(np.repeat(np.uint8([0, 1, 2]), 4), (8, 1))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SPLATKIT_CACHE", str(tmp_path_factory.mktemp("cache")))


def assert_depth(scene):
    assert scene.findings["depth_maps"] == len(scene.views) and scene.up == (0, 1, 0)
    depth = scene.views[-1].read().depth
    assert not depth[:, :16].any() and np.allclose(depth[:, 16:], 2.5)


def test_a_rig_whose_cameras_repeat_their_labels(tmp_path):
    path = captures.metashape_rig(tmp_path, rig()) / "export.xml"
    write(path, re.sub(r'label="\d+"', 'label="shot"', path.read_text()))
    for index, photo in enumerate(sorted(tmp_path.glob("images/*"))):
        write(tmp_path / f"images/cam{index}/shot.png", photo.read_bytes())
        photo.unlink()
    assert_matches(load(tmp_path), rig())


def test_runs_of_the_release_keep_the_cameras_that_they_began_with(tmp_path):
    old = SceneOptions(reader_version=1)
    assert describe_capture(captures.metashape_rig(tmp_path / "a", rig()), old)["images"] == 1
    assert (
        describe_capture(captures.realitycapture_xmp(tmp_path / "b", rig()), old)["layout"]
        == "photos"
    )


def test_a_disabled_camera_moves_no_other_out_of_the_test_set(tmp_path):
    path = captures.metashape(tmp_path, rig(10)) / "export.xml"
    write(path, path.read_text().replace('label="0002"', 'label="0002" enabled="false"'))
    assert [view.name for view in load(tmp_path).test] == ["0000.png", "0008.png"]


@pytest.mark.parametrize("kind", ["xmp", "csv"])
def test_the_lens_of_realitycapture(kind, tmp_path):
    terms = 0.1, -0.02, 0.003, 0.0004, 0.005, -0.006
    if kind == "csv":
        captures.realitycapture_csv(tmp_path, rig(), (30, 0.02, -0.01, *terms))
    else:
        values = {"FocalLength35mm": 30, "PrincipalPointU": 0.02, "PrincipalPointV": -0.01}
        values |= {"DistortionModel": "brown4t2", "DistortionCoeficients": captures.words(terms)}
        captures.realitycapture_xmp(tmp_path, rig(), **values)
    (x, y), (k1, k2, k3, k4, t1, t2) = (0.4, -0.3), terms
    r2 = x * x + y * y
    radial = 1 + k1 * r2 + k2 * r2**2 + k3 * r2**3 + k4 * r2**4
    u = x * radial + t1 * (r2 + 2 * x * x) + 2 * t2 * x * y
    v = y * radial + t2 * (r2 + 2 * y * y) + 2 * t1 * x * y
    right = WIDTH * (30 / 36 * u + 0.02) + WIDTH / 2, WIDTH * (30 / 36 * v - 0.01) + HEIGHT / 2
    assert np.allclose(load(tmp_path).views[0].source.lens.project(np.array(x), np.array(y)), right)


def test_the_division_model(tmp_path):
    values = {"DistortionModel": "division", "DistortionCoeficients": "-0.2 0 0 0 0 0"}
    lens = load(captures.realitycapture_xmp(tmp_path, rig(), **values)).views[0].source.lens
    u, _ = lens.project(np.array(0.5 / (1 - 0.2 * 0.5**2)), np.array(0.0))
    assert u == pytest.approx(WIDTH / 2 + 0.5 * FOCAL)


def test_sidecars_of_other_components_and_programs(tmp_path):
    truth = rig()
    captures.realitycapture_xmp(tmp_path, truth, ComponentId="{A}")
    write(tmp_path / "images/0001.xmp", captures.sidecar(np.eye(4), ComponentId="{B}"))
    write(tmp_path / "images/0002.xmp", '<x:xmpmeta xmlns:x="adobe:ns:meta/"></x:xmpmeta>')
    (tmp_path / "images/0003.xmp").rename(tmp_path / "images/0003.png.XMP")
    for path in (tmp_path, tmp_path / "images", tmp_path / "images/0000.xmp"):
        scene = load(path)
        assert_matches(scene, truth, [0, 3, 4, 5])
        assert scene.findings["unposed_images"] == 2 and not scene.findings["left_out"]


def test_a_csv_in_degrees_becomes_metres(tmp_path):
    truth, degrees = rig().moved(10), rig().moved(10)
    metres_a_degree = (78_846.8, 111_131.8, 1)  # At 45° north.
    degrees.poses[:, :3, 3] = truth.poses[:, :3, 3] / metres_a_degree + (7, 45, 0)
    scene = load(captures.realitycapture_csv(tmp_path, degrees))
    centres = np.array([view.camera.position.tolist() for view in scene.views])
    assert np.allclose(
        centres - centres[0], truth.poses[:, :3, 3] - truth.poses[0, :3, 3], atol=0.01
    )
    assert scene.georeference["latitude"] == pytest.approx(45, abs=1e-4)


def stray_recording(folder, truth):
    av = pytest.importorskip("av")
    shutil.rmtree(captures.stray_scanner(folder, truth) / "images")
    with av.open(str(folder / "rgb.mp4"), "w") as video:
        stream = video.add_stream("mpeg4", 60, {"qscale": "1"})
        stream.width, stream.height = WIDTH, HEIGHT
        for index in range(len(truth)):
            grey = Image.new("RGB", (WIDTH, HEIGHT), (20 + 40 * (index % 6),) * 3)
            frame = av.VideoFrame.from_image(grey)
            frame.pts = index - 1  # As the app has it, so that players skip the first.
            video.mux(stream.encode(frame))
            if index < 6:
                save(folder / f"depth/{index:06}.png", (1000 * DEPTH).astype(np.uint16))
                save(folder / f"confidence/{index:06}.png", CONFIDENCE)
        video.mux(stream.encode())
    return folder


def assert_frames(scene, truth):
    for view in scene.views:
        index = int(view.path.stem)
        assert np.allclose(view.camera.position, truth.poses[index, :3, 3], atol=1e-5)
        assert abs(view.read().rgb.float().mean() - (20 + 40 * (index % 6))) < 6


@pytest.mark.parametrize("given", ["", "rgb.mp4", "odometry.csv"])
def test_stray_scanner(given, tmp_path):
    scene = load(stray_recording(tmp_path, rig()) / given)
    assert len(scene.views) == 6 and np.allclose(scene.views[0].camera.K, captures.K)
    assert_frames(scene, rig())
    assert_depth(scene)


@pytest.mark.parametrize("folder", ["depth", "confidence"])
def test_a_map_that_is_cut_short_costs_only_itself(folder, tmp_path):
    path = stray_recording(tmp_path, rig()) / folder / "000002.png"
    write(path, path.read_bytes()[:-30])
    scene = load(tmp_path)
    assert [view.read().depth is None for view in scene.views] == [i == 2 for i in range(6)]
    assert str(path) in scene.findings["warnings"][0]


def test_record3d_as_exr_and_jpg(tmp_path):
    exr = pytest.importorskip("OpenEXR")
    (captures.record3d(tmp_path, rig()) / "depth").mkdir()
    for index in range(6):
        exr.File({}, {"R": DEPTH * (CONFIDENCE > 0)}).write(str(tmp_path / f"depth/{index}.exr"))
    assert_depth(load(tmp_path))


def test_stray_scanner_with_a_lens_for_each_frame(tmp_path):
    path = captures.stray_scanner(tmp_path, rig()) / "odometry.csv"
    header, *rows = path.read_text().splitlines()
    rows = [f"{row}, {40 + index}, 41, 23, 15, , " for index, row in enumerate(rows)]
    write(path, "\n".join([f"{header}, fx, fy, cx, cy, distortion_center_x, more", *rows]))
    assert [view.camera.K[0, 0] for view in load(tmp_path).views] == [40, 41, 42, 43, 44, 45]


def test_a_long_recording_is_thinned_where_it_pauses(tmp_path, monkeypatch):
    monkeypatch.setattr("splatkit.scenes.layouts.recordings._FEWEST", 10)
    monkeypatch.setattr("splatkit.scenes.layouts.recordings._MOST", 10)
    truth = rig(90)
    truth.poses[:, 2, 3], truth.poses[30:60] = 1, truth.poses[30]
    scene = load(stray_recording(tmp_path, truth))
    kept = [int(view.path.stem) for view in scene.views]
    assert len(kept) == 10 and sum(30 <= index < 60 for index in kept) == 1 and kept[-1] > 80
    assert_frames(scene, truth)


@pytest.mark.parametrize("given", ["scan", "scan/metadata", "one/scan.r3d", "one"])
def test_record3d(given, tmp_path):
    import lzfse

    folder = captures.record3d(tmp_path / "scan", rig(), photos="rgbd")
    lenses = {"perFrameIntrinsicCoeffs": [[44, 45, 23, 17]] * 6}
    captures.edit_json(folder / "metadata", lambda document: document.update(lenses))
    for index in range(6):
        write(folder / f"rgbd/{index}.depth", lzfse.compress(DEPTH.tobytes()))
        write(folder / f"rgbd/{index}.conf", lzfse.compress(CONFIDENCE.tobytes()))
    shutil.move(
        shutil.make_archive(tmp_path / "one/scan", "zip", folder), tmp_path / "one/scan.r3d"
    )
    scene = load(tmp_path / given)
    assert_matches(scene, rig(), intrinsics=[[44, 0, 23], [0, 45, 17], [0, 0, 1]])
    assert_depth(scene)


def test_a_damaged_archive_is_named(tmp_path):
    with pytest.raises(InputError, match=r"scan\.r3d: cannot be decoded"):
        load(write(tmp_path / "scan.r3d", b"PK\3\4 and no more"))


def test_3d_scanner_app(tmp_path):
    captures.scanner_app(tmp_path, rig())
    for index in range(0, 36, 6):
        save(tmp_path / f"depth_{index:05}.png", (1000 * DEPTH).astype(np.uint16))
        save(tmp_path / f"conf_{index:05}.png", CONFIDENCE)
        camera = json.loads((tmp_path / f"frame_{index:05}.json").read_text())
        write(tmp_path / f"optimized_poses/frame_{index:05}.json", camera)
        camera["cameraPoseARFrame"][3] += 0.5
        for drifted in range(index, index + 6):
            write(tmp_path / f"frame_{drifted:05}.json", camera)
    scene = load(tmp_path)
    assert_matches(scene, rig())
    assert_depth(scene)
    assert not scene.findings["left_out"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("images/0000.xmp", '<x xcr:FocalLength35mm="24"/>'),
        ("pose/0.txt", "1 0 0 0"),
        ("groundtruth.txt", "0 0 0 0 0 0 0 1"),
        ("cams/00000000_cam.txt", "extrinsic"),
        ("bundle.out", "# Bundle file v0.3"),
        ("site.rsproj", ""),
        ("odometry.csv", "timestamp,frame,x,y,z,qx,qy,qz,qw\n0,0" + ",nan" * 7),
    ],
)
def test_poses_that_cannot_be_used_are_named(name, content, tmp_path):
    rig().save_photos(tmp_path / "images")
    write(tmp_path / "notes.txt", "A sunny day")
    assert not describe_capture(tmp_path)["warnings"]
    path = write(tmp_path / name, content)
    assert describe_capture(tmp_path)["warnings"][0].startswith(str(path))


def test_photos_passed_without_their_model_say_so(tmp_path):
    folder = captures.colmap(tmp_path, rig())
    assert f"pass {folder}." in describe_capture(folder / "images")["warnings"][0]
    facts = describe_capture(folder, SceneOptions(solve=True))
    assert facts["layout"] == "photos" and not facts["warnings"]


def test_a_solve_comes_before_the_sidecars_of_its_photos(tmp_path):
    captures.realitycapture_xmp(captures.colmap(tmp_path / "scene", rig()), rig().moved(2))
    scene = load(tmp_path)
    assert_matches(scene, rig())
    assert "also realitycapture cameras" in " ".join(scene.findings["notes"])


def test_dynamic_masks_are_white_where_something_moves(tmp_path):
    moving = np.zeros((HEIGHT, WIDTH), np.uint8)
    moving[:, :10] = 255
    save(captures.instant_ngp(tmp_path, rig()) / "images/dynamic_mask_0001.png", moving)
    scene = load(tmp_path)
    assert scene.findings["masks"] == 1 and np.array_equal(scene.views[1].read().mask, 255 - moving)


def _nerfstudio(folder, truth):
    path = captures.nerfstudio(folder, truth) / "transforms.json"
    captures.edit_json(path, lambda d: d.update(camera_model="EQUIRECTANGULAR", w=64, h=32))


def _opensfm(folder, truth):
    lens = {"v2 dji": {"projection_type": "spherical", "width": 64, "height": 32}}
    path = captures.odm(folder, truth) / "opensfm/reconstruction.json"
    captures.edit_json(path, lambda solves: solves[1].update(cameras=lens))


def _metashape(folder, truth):
    path = captures.metashape(folder, truth, "", "spherical") / "export.xml"
    write(path, path.read_text().replace('width="48"', 'width="64"'))


def _colmap(folder, truth):
    truth.cameras = [("EQUIRECTANGULAR", 64, 32, 64, 32)]
    captures.colmap_model(folder / "sparse/0", truth, text=True, sightings=0)


@pytest.mark.parametrize("writer", [_nerfstudio, _opensfm, _metashape, _colmap])
def test_posed_panoramas(writer, tmp_path):
    """Each pixel's colour is the direction in which it looks."""
    writer(tmp_path, truth := rig())
    east, south = np.meshgrid(*((np.arange(n) + 0.5 - n / 2) * np.pi / 32 for n in (64, 32)))
    rays = np.stack([np.cos(south) * np.sin(east), np.sin(south), np.cos(south) * np.cos(east)], -1)
    for name, pose in zip(truth.names, truth.poses, strict=True):
        save(tmp_path / "images" / name, (127.5 * (1 + rays @ pose[:3, :3].T)).astype(np.uint8))
    scene = load(tmp_path)
    assert len(scene.views) == 36
    for view in scene.views:
        image, (height, width) = view.image, view.image.shape[:2]
        middle = image[height // 2 - 1 : height // 2 + 1, width // 2 - 1 : width // 2 + 1]
        assert np.allclose(
            2 * middle.mean((0, 1)) - 1, view.camera.world_to_camera[2, :3], atol=0.1
        )
