import json

import av
import numpy as np
import pytest
from PIL import Image, ImageFilter

from splatkit.core.errors import InputError
from splatkit.scenes import SceneOptions, describe_capture
from splatkit.scenes.sfm import solve
from splatkit.scenes.sfm.video import (
    choose_frames,
    extract_all_frames,
    extract_frames,
    extract_stored_frames,
)


def write_video(path, images, rotation=0, transfer=None, flips=(False, False)):
    with av.open(str(path), "w") as container:
        codec = "ffv1" if path.suffix == ".mkv" else "libx264"
        stream = container.add_stream(codec, 25, width=images[0].width, height=images[0].height)
        if rotation or any(flips):
            stream.set_display_rotation(rotation, *flips)
        if transfer:
            stream.codec_context.color_trc = transfer
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def pan(town, count):
    photo = Image.open(town / "images" / "000000.png")
    return [photo.crop((step / 2, 0, step / 2 + 96, 64)).resize((96, 64)) for step in range(count)]


def test_frames_are_spaced_by_motion_and_a_pause_gives_one():
    motion = np.concatenate([np.full(500, 0.004), np.zeros(1000), np.full(100, 0.02)])
    chosen = np.array(choose_frames(np.ones(1600), motion))
    gaps = np.diff(np.cumsum(motion)[chosen])
    assert gaps.min() > 0.015 and gaps.max() < 0.065
    assert ((chosen >= 500) & (chosen < 1500)).sum() <= 1
    assert len(choose_frames(np.ones(50_000), np.full(50_000, 0.01))) == 300


def test_only_sharp_frames_are_kept(town, tmp_path):
    blur = ImageFilter.GaussianBlur(1)
    frames = [image.filter(blur) if i % 3 else image for i, image in enumerate(pan(town, 300))]
    extract_frames(write_video(tmp_path / "pan.mkv", frames), tmp_path / "frames")
    kept = [int(path.stem) for path in (tmp_path / "frames").iterdir()]
    assert 50 <= len(kept) <= 100
    assert all(index % 3 == 0 for index in kept)


def test_a_phone_held_upright_gives_upright_frames(town, tmp_path):
    [upright] = pan(town, 1)
    video = write_video(tmp_path / "vídeo.mkv", [upright.rotate(90, expand=True)], rotation=-90)
    extract_frames(video, tmp_path / "frames")
    saved = np.asarray(Image.open(tmp_path / "frames" / "000000.jpg"), float)
    assert np.abs(saved - np.asarray(upright)).mean() < 8


@pytest.mark.parametrize("suffix", [".mkv", ".mov"])
@pytest.mark.parametrize("flips", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_every_display_matrix_is_followed(rotation, flips, suffix, tmp_path):
    corners = np.kron([[0, 80], [160, 240]], np.ones((16, 24))).astype(np.uint8)
    stored = Image.fromarray(corners).convert("RGB")
    video = write_video(tmp_path / f"a{suffix}", [stored], rotation, flips=flips)
    shown = np.rot90(corners, rotation // 90)[:: -1 if flips[1] else 1, :: -1 if flips[0] else 1]
    extract_frames(video, tmp_path / "shown")
    assert np.abs(first_frame(tmp_path / "shown")[..., 1] - shown).max() < 4
    assert describe_capture(video)["sizes"] == {"{1}x{0}".format(*shown.shape): 1}
    extract_stored_frames(video, tmp_path, [0])
    assert np.abs(first_frame(tmp_path)[..., 1] - corners).max() < 4


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_the_frames_that_the_release_mirrored_serve_only_its_runs(
    town, tmp_path, rotation, is_mirrored
):
    video = write_video(tmp_path / "a.mov", pan(town, 1), rotation, flips=(is_mirrored, False))
    extract_frames(video, (entry := tmp_path / "entry") / "images")
    (entry / "solve.json").write_text(json.dumps({"registered": 1, "unregistered": []}))
    for version, serves in ((1, True), (2, not is_mirrored)):
        job = solve._Job(video, SceneOptions(reader_version=version), {})
        assert job._serves(entry) == serves


def first_frame(folder):
    return np.asarray(Image.open(folder / "000000.jpg"), float)


COLOURS = np.array([[200, 40, 30], [30, 190, 60], [20, 50, 220], [8, 8, 8], [245, 245, 245]])
# Red's and blue's shares of luma, by the matrix's number in ITU-T H.273. 2 and 3 name none.
BT601 = 0.299, 0.114
SHARES = {1: (0.2126, 0.0722), 2: BT601, 3: BT601, 4: (0.3, 0.11), 5: BT601, 6: BT601}
SHARES |= {7: (0.212, 0.087), 9: (0.2627, 0.0593)}
YCGCO = 8


def write_colours(path, matrix, is_full=False, pixel_format="yuv420p"):
    """A stripe of each of COLOURS, by the formulas of H.273."""
    red, green, blue = COLOURS.T / 255
    if matrix in SHARES:
        kr, kb = SHARES[matrix]
        luma = kr * red + (1 - kr - kb) * green + kb * blue
        chroma, span = np.array([(blue - luma) / (1 - kb), (red - luma) / (1 - kr)]) / 2, 224
    else:
        luma = green / 2 + (red + blue) / 4
        chroma, span = np.array([green / 2 - (red + blue) / 4, (red - blue) / 2]), 219
    levels = (
        [255 * luma, *255 * chroma + 128] if is_full else [219 * luma + 16, *span * chroma + 128]
    )
    frame = av.VideoFrame(32 * len(COLOURS), 16, pixel_format)
    bits = frame.format.components[0].bits
    for plane, values in zip(frame.planes, levels, strict=True):
        rows = np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16).reshape(plane.height, -1)
        rows[:, : plane.width] = (values * 2 ** (bits - 8)).round().repeat(plane.width // 5)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, {"qp": "0"}, pix_fmt=pixel_format)
        stream.width, stream.height = frame.width, frame.height
        for tagged in (frame, stream.codec_context):
            tagged.colorspace, tagged.color_range = matrix, 2 if is_full else 1
        container.mux(stream.encode(frame) + stream.encode())
    return path


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p", "yuv422p10le"])
@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("matrix", [*SHARES, YCGCO])
def test_every_colour_matrix_and_range_is_followed(matrix, is_full, pixel_format, tmp_path):
    video = write_colours(tmp_path / "a.mp4", matrix, is_full, pixel_format)
    extract_frames(video, tmp_path / "chosen")
    assert np.abs(first_frame(tmp_path / "chosen")[8, 16::32] - COLOURS).max() <= 2
    for extract in (extract_all_frames, lambda *paths: extract_stored_frames(*paths, [0])):
        extract(video, tmp_path)
        assert np.array_equal(first_frame(tmp_path), first_frame(tmp_path / "chosen"))


@pytest.mark.parametrize(("matrix", "name"), [(10, "constant luminance"), (14, "ICtCp")])
def test_other_colour_matrices_are_refused_by_name(matrix, name, tmp_path):
    video = write_colours(tmp_path / "a.mp4", matrix)
    for read in (describe_capture, lambda video: extract_stored_frames(video, tmp_path, [0])):
        with pytest.raises(InputError, match=rf"a\.mp4.*{name}.*Rec\. 709"):
            read(video)


def test_pq_video_is_refused_by_name(town, tmp_path):
    with pytest.raises(InputError, match="HDR"):
        extract_frames(write_video(tmp_path / "a.mkv", pan(town, 2), transfer=16), tmp_path / "out")


def test_info_sees_a_video_as_a_solve_would(town, tmp_path):
    upright = write_video(tmp_path / "a.mkv", pan(town, 5), rotation=90)
    assert describe_capture(upright)["sizes"] == {"64x96": 5}
    with pytest.raises(InputError, match="HDR"):
        describe_capture(write_video(tmp_path / "b.mkv", pan(town, 2), transfer=16))


def test_damaged_videos_give_frames_or_one_error(town, tmp_path):
    whole, outcomes = write_video(tmp_path / "a.mkv", pan(town, 8)).read_bytes(), set()
    for seed in range(24):
        random = np.random.default_rng(seed)
        damaged = np.frombuffer(whole, np.uint8)[: int(len(whole) ** random.uniform(0.6, 1))].copy()
        damaged[random.integers(len(damaged), size=seed % 4)] = 255
        (tmp_path / "b.mkv").write_bytes(damaged.tobytes())
        try:
            extract_frames(tmp_path / "b.mkv", tmp_path / str(seed))
            outcomes.add("frames" if list((tmp_path / str(seed)).iterdir()) else "nothing")
        except InputError:
            outcomes.add("error")
    assert outcomes == {"frames", "error"}
