"""What photogrammetry programs and scanning apps export: OpenSfM, Metashape and Polycam."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from splatkit.scenes.synth.film import Cloud
from splatkit.scenes.synth.layouts.layout import camera_to_world, in_images, write_json
from splatkit.scenes.synth.rays import Shot


def write_opensfm(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    first = shots[0]
    camera = {
        "projection_type": "perspective",
        "width": first.width,
        "height": first.height,
        "focal": first.focal / max(first.width, first.height),
        "k1": 0.0,
        "k2": 0.0,
    }
    poses = {
        f"{shot.name}.png": {
            "camera": "generated",
            "rotation": Rotation.from_matrix(shot.rotation).as_rotvec().tolist(),
            "translation": shot.translation.tolist(),
        }
        for shot in shots
    }
    points = {
        str(index): {"coordinates": point.tolist(), "color": colour.tolist()}
        for index, (point, colour) in enumerate(zip(cloud.points, cloud.colours, strict=True))
    }
    reconstruction = {"cameras": {"generated": camera}, "shots": poses, "points": points}
    write_json(folder / "reconstruction.json", [reconstruction])
    listing = "".join(f"{in_images(shot)}\n" for shot in shots)
    (folder / "image_list.txt").write_text(listing, encoding="utf-8", newline="\n")


def write_metashape(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    """As in a real export, cameras lie in the chunk's own frame: that of the first camera."""
    first = shots[0]
    unit = float(np.linalg.norm(shots[1].position - first.position))
    document = Element("document", version="1.5.0")
    chunk = SubElement(document, "chunk", label="Chunk 1", enabled="true")
    sensor = SubElement(SubElement(chunk, "sensors"), "sensor", id="0", type="frame")
    calibration = Element("calibration", {"type": "frame", "class": "adjusted"})
    for parent in (sensor, calibration):
        SubElement(parent, "resolution", width=str(first.width), height=str(first.height))
    sensor.append(calibration)
    _add_numbers(calibration, f=first.focal, cx=0, cy=0)
    cameras = SubElement(chunk, "cameras")
    for index, shot in enumerate(shots):
        pose = np.eye(4)
        pose[:3, :3] = first.rotation @ shot.rotation.T
        pose[:3, 3] = first.rotation @ (shot.position - first.position) / unit
        camera = SubElement(cameras, "camera", id=str(index), sensor_id="0", label=shot.name)
        _add_numbers(camera, transform=pose)
    to_world = SubElement(chunk, "transform")
    _add_numbers(to_world, rotation=first.rotation.T, translation=first.position, scale=unit)
    indent(document)
    ElementTree(document).write(folder / "cameras.xml", encoding="UTF-8", xml_declaration=True)


def _add_numbers(parent: Element, **children: ArrayLike) -> None:
    for tag, values in children.items():
        SubElement(parent, tag).text = " ".join(map(str, np.ravel(values)))


def polycam_photo(shot: Shot) -> str:
    return f"keyframes/corrected_images/{shot.name}.png"


def write_polycam(folder: Path, shots: Sequence[Shot], cloud: Cloud) -> None:
    for shot in shots:
        pose = camera_to_world(shot, opengl=True)[:3]
        camera = dict(zip(("fx", "fy", "cx", "cy"), shot.intrinsics, strict=True))
        camera |= {"width": shot.width, "height": shot.height, "blur_score": 100.0}
        camera |= {f"t_{row}{col}": value for (row, col), value in np.ndenumerate(pose)}
        write_json(folder / "keyframes" / "corrected_cameras" / f"{shot.name}.json", camera)
