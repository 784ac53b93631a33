"""Views of panoramas, fisheyes and turntables: what is left out of them, and how they are cut."""

from __future__ import annotations

import functools
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from splatkit.core.errors import InputError
from splatkit.core.geometry import nearest_to_lines
from splatkit.scenes import still
from splatkit.scenes.capture import Capture, pose_matrix
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.photo_checks import is_cut_into_faces
from splatkit.scenes.shots import Shot
from splatkit.scenes.still import Still
from splatkit.scenes.undistortion import Face, faces_of


def without_still(shots: list[Shot], capture: Capture, options: SceneOptions) -> list[Shot]:
    """Each shot with what stands still in the photos of its folder and lens left out."""
    groups, changed = defaultdict(list), dict[Shot, Shot]()
    for shot in shots if options.mask_still else ():
        source, lens = shot.source, shot.source.lens
        if not (source.face or source.still):
            kind = lens if lens.is_wide else (lens.width, lens.height)
            groups[source.photo.path.parent, kind].append(shot)
    for group in groups.values():
        is_wide = group[0].source.lens.is_wide
        changed |= (_without_surroundings if is_wide else _without_backdrop)(group, capture)
    return [changed.get(shot, shot) for shot in shots]


def _thumbnail(shot: Shot) -> np.ndarray:
    return shot.source.photo.decode(with_alpha=False, least_side=still.THUMBNAIL_SIDE)


def _without_surroundings(shots: list[Shot], capture: Capture) -> dict[Shot, Shot]:
    thumbnails = still.thumbnails_of(shots, _thumbnail)
    if not shots[0].source.lens.is_panorama:
        found = still.find_rim(thumbnails)
    elif np.ptp([shot.position for shot in shots], axis=0).max() < 1e-6:
        found = None  # For a camera that stands, everything stands still.
    elif found := still.find_riders(thumbnails):
        capture.notes.append(
            f"The lowest {1 - found.picture.mean() / 255:.0%} of {len(shots)} panoramas is masked, "
            "since a tripod or an operator rides with the camera there."
        )
    return {shot: shot.with_source(still=found) for shot in shots} if found else {}


def _without_backdrop(shots: list[Shot], capture: Capture) -> dict[Shot, Shot]:
    if shots[0].source.has_alpha or shots[0].instant is not None or not _circle_round(shots):
        return {}
    backdrops = still.find_backdrops(shots, _thumbnail)
    # Other programs' cameras may circle in a plain studio that is part of the scene, or round a
    # subject that looks the same from all sides.
    if not (capture.solve or any(b.is_textured and b.surrounds for b in set(backdrops.values()))):
        return {}
    if backdrops:
        capture.notes.append(
            f"The backdrop stands still in {len(backdrops)} photos, as behind a turntable, so it "
            "trains as empty space."
        )
    return {shot: _emptied(shot, backdrop) for shot, backdrop in backdrops.items()}


def _emptied(shot: Shot, backdrop: Still) -> Shot:
    """A mask that hides the backdrop has the better outline. Another may hide a hand."""
    with suppress(InputError):  # Training names it when it gets there.
        drawn = shot.source.read_mask((backdrop.picture.shape[1], backdrop.picture.shape[0]))
        if drawn is not None and drawn[backdrop.picture == 0].mean() < 25:
            return shot.with_source(mask_meaning="empty")
    return shot.with_source(still=backdrop)


def _circle_round(shots: list[Shot]) -> bool:
    """Whether the cameras look at one point from several sides."""
    poses = np.linalg.inv(np.array([shot.world_to_camera for shot in shots]))
    centres, axes = poses[:, :3, 3], poses[:, :3, 2]
    if (point := nearest_to_lines(centres, axes, 0.05)) is None:
        return False
    towards = point - centres
    return bool(np.mean((towards * axes).sum(1) > 0.9 * np.linalg.norm(towards, axis=1)) > 0.9)


def with_faces(shots: list[Shot], capture: Capture, options: SceneOptions) -> list[Shot]:
    """Each panorama and fisheye photo replaced by its faces."""

    @functools.cache
    def cut(lens: Intrinsics, left_out: Still | None) -> list[Face]:
        return faces_of(lens, left_out.picture if left_out else None)

    wide = {v for v in shots if not v.source.face and is_cut_into_faces(v.source.lens, options)}
    if not wide:
        return shots
    faces = [
        _face(shot, face) for shot in wide for face in cut(shot.source.lens, shot.source.still)
    ]
    capture.notes.append(
        f"{len(wide)} wide-angle photos train whole, as {len(faces)} pinhole views."
    )
    return sorted([shot for shot in shots if shot not in wide] + faces, key=lambda shot: shot.name)


def _face(shot: Shot, face: Face) -> Shot:
    name = PurePosixPath(shot.name)
    pose = pose_matrix(face.rotation, np.zeros(3)) @ shot.world_to_camera
    return replace(
        shot,
        name=str(name.with_stem(f"{name.stem}.{face.name}")) if face.name else shot.name,
        world_to_camera=pose,
        source=replace(shot.source, face=face, still=shot.source.still if face.has_gaps else None),
    )
