"""Solving where pycolmap has no wheel."""

import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base

from splatkit.core.errors import InputError
from splatkit.scenes import load_scene
from splatkit.scenes.sfm import solve_capture
from splatkit.scenes.sfm.backend import colmap
from tests.scenes.sfm.test_solve import exif_at, solved_centres, true_centres

needs_program = pytest.mark.skipif(not shutil.which("colmap"), reason="needs a colmap program")


@needs_program
def test_the_program_solves_photos_of_any_name_in_metres(town, tmp_path, monkeypatch):
    (folder := tmp_path / "fotos día").mkdir()
    centres = true_centres(town)
    for index, centre in enumerate(centres):
        image, exif = Image.open(town / "images" / f"{index:06}.png"), exif_at(*centre)
        image, exif[Base.Orientation] = image.rotate(90, expand=True), 6
        image.save(folder / f"é {index}.jpg", quality=97, exif=exif)
    (folder / "broken.jpg").write_bytes(b"\xff\xd8 no more")
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "pycolmap", None)
        solved, scene = solve_capture(folder), load_scene(folder)
    assert [view.name for view in scene.views] == [f"é {index}.jpg" for index in range(8)]
    assert len(scene.points) > 150 and scene.colors.std() > 0.05

    on_the_map = centres + np.array([500_000, 6_681_214.6, 500])
    assert np.abs(solved_centres(solved) + solved.georeference["origin"] - on_the_map).max() < 2
    # Poses, lenses, keypoints and points must agree, in the photos' own pixels.
    model = colmap().Reconstruction(solved.model_folder)
    stored = model.compute_mean_reprojection_error()
    model.update_point_3d_errors()
    assert model.compute_mean_reprojection_error() == pytest.approx(stored, rel=0.3)
    assert stored < 0.3 and {camera.width for camera in model.cameras.values()} == {256}


@needs_program
def test_photos_that_the_program_cannot_place(tmp_path, monkeypatch):
    for index in range(3):
        Image.new("RGB", (64, 48), 60 * index).save(tmp_path / f"{index}.png")
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    with pytest.raises(InputError, match="no cameras could be found for its 3 pictures"):
        solve_capture(tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="the broken program is a shell script")
def test_a_missing_or_broken_program_is_named(town, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"pip install pycolmap.*`colmap` program on the PATH"):
        solve_capture(town / "images")
    (tmp_path / "colmap").write_text("#!/bin/sh\necho libGL is missing\nexit 127\n")
    (tmp_path / "colmap").chmod(0o755)
    with pytest.raises(InputError, match=r"colmap: failed in feature_extractor.*libGL is missing"):
        solve_capture(town / "images")
