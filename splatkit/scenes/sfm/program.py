"""Solving with a `colmap` program, on a machine that pycolmap has no wheel for.

The program gets numbered, upright copies at the size to search at: it reads few formats, and its
lists cannot hold names with spaces. The model gets the photos' own names and sizes back.
"""

from __future__ import annotations

import math
import re
import sqlite3
import struct
import subprocess
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import scipy
from PIL import Image

from splatkit.core.errors import InputError, log
from splatkit.scenes.lens import MODELS
from splatkit.scenes.sfm.backend import in_parallel, thread_count
from splatkit.scenes.sfm.features import PEAK_THRESHOLD, Descriptors, searched_size, signatures
from splatkit.scenes.sfm.georeference import Placement, to_utm
from splatkit.scenes.sfm.mapping import INCREMENTAL_OPTIONS, Mapping, Model
from splatkit.scenes.sfm.matching import DEEP, THOROUGH, Pictures
from splatkit.scenes.sfm.photos import MIN_PHOTOS, PhotoFacts
from splatkit.scenes.sfm.recognition import Looks, fisheye_circle, look_at

_KEYPOINT = np.dtype([("x", "<f8"), ("y", "<f8"), ("point", "<i8")])
_NO_MODEL = "failed to create"  # What newer mappers say, as they fail, if they place nothing.


@dataclass(frozen=True)
class _Copy:
    name: str
    facts: PhotoFacts
    size: tuple[int, int]

    @property
    def shrunk(self) -> np.ndarray:
        """The photo's pixels for each of the copy's, across and down."""
        return np.divide(self.facts.size, self.size)


def map_with_program(program: str, pictures: Pictures, scratch: Path) -> Mapping:
    facts, unreadable = pictures.facts()
    looks = look_at(pictures.root, facts, pictures.options)
    if any(each.is_panorama for each in looks.values()):
        cause = "holds 360° pictures, which only pycolmap can solve"
        raise InputError(pictures.root, cause, "Solve it on a machine that has pycolmap")
    work = Path(mkdtemp(dir=scratch))
    for folder in ("images", "masks", "models"):
        (work / folder).mkdir()

    def copy(numbered: tuple[int, str]) -> _Copy | None:
        number, name = numbered
        try:
            pixels, masks = pictures.read(name, facts[name], looks[name])
        except InputError as error:
            unreadable[name] = error
            return None
        size = searched_size(facts[name].size, DEEP.megapixels)
        Image.fromarray(pixels).resize(size).save(work / f"images/{number}.jpg", quality=97)
        kept = np.ones(size[::-1], bool)
        for mask in masks:
            kept &= np.asarray(Image.fromarray(mask).resize(size)) > 127
        Image.fromarray(255 * kept.astype(np.uint8)).save(work / f"masks/{number}.jpg.png")
        return _Copy(name, facts[name], size)

    made = in_parallel("Preparing pictures", copy, list(enumerate(facts)))
    copies = {f"{number}.jpg": each for number, each in enumerate(made) if each}
    facts = {each.name: each.facts for each in copies.values()}
    if len(copies) < MIN_PHOTOS:
        return Mapping(None, facts, unreadable)
    colmap = _Colmap(program, work)
    colmap.find_features(copies, looks, pictures.options.lens == "fisheye")
    colmap.match(copies, pictures.is_video)
    models = [_TextModel(folder, copies).model() for folder in colmap.map(len(copies))]
    models = [model for model in models if len(model.names) >= MIN_PHOTOS and len(model.points)]
    return Mapping(max(models, key=lambda each: len(each.names), default=None), facts, unreadable)


class _Colmap:
    """The program's commands. They run in `work`, so no path with a user's name reaches them."""

    def __init__(self, program: str, work: Path) -> None:
        self._program, self._work = program, work

    def find_features(self, copies: dict[str, _Copy], looks: dict[str, Looks], wide: bool) -> None:
        log.info("Finding features with %s", self._program)
        by_lens = defaultdict(list)
        for file, copy in copies.items():
            by_lens[copy.facts.lens].append(file)
        for files in by_lens.values():
            first = copies[files[0]]
            lens: dict[str, object] = {"camera_model": "SIMPLE_RADIAL"}
            if (circle := looks[first.name].circle) or wide:
                x, y, radius = fisheye_circle(first.size, circle)
                params = f"{radius / (math.pi / 2)},{x},{y},0,0"
                lens = {"camera_model": "RADIAL_FISHEYE", "camera_params": params}
            elif focal := first.facts.focal:
                width, height = first.size
                lens["camera_params"] = f"{focal / first.shrunk[0]},{width / 2},{height / 2},0"
            self._run(
                "feature_extractor",
                image_path="images",
                mask_path="masks",
                image_list_path=self._listed(files),
                single_camera=1,
                first_octave=0,
                peak_threshold=PEAK_THRESHOLD,
                max_num_features=DEEP.features,
                **lens,
            )

    def match(self, copies: dict[str, _Copy], is_video: bool) -> None:
        files, descriptors = list(copies), Descriptors(self._work)
        query = "SELECT data FROM descriptors JOIN images USING (image_id) WHERE name = ?"
        with closing(sqlite3.connect(self._work / "database.db")) as database:
            for number, file in enumerate(files):
                (data,) = database.execute(query, [file]).fetchone() or [None]
                descriptors[number] = np.frombuffer(data or b"", np.uint8)
        places, _ = to_utm(np.array([copy.facts.fix for copy in copies.values()]))
        pairing = THOROUGH.video if is_video else THOROUGH.photos
        pairs = pairing.pairs(signatures(descriptors, len(files)), places[:, :2])
        log.info("Matching %d pairs of photos", len(pairs))
        listed = self._listed([f"{files[first]} {files[second]}" for first, second in pairs])
        self._run("matches_importer", match_list_path=listed, match_type="pairs")

    def map(self, count: int) -> list[Path]:
        """The folders of the text models that it finds."""
        log.info("Placing %d cameras", count)
        options = INCREMENTAL_OPTIONS | {"min_model_size": min(count // 2, 10)}
        options["ba_global_images_ratio"] = options["ba_global_frames_ratio"]  # Before 3.12.
        self._run("mapper", image_path="images", output_path="models", **options)
        folders = sorted((self._work / "models").glob("*/"))
        for path in (f"models/{folder.name}" for folder in folders):
            self._run("model_converter", input_path=path, output_path=path, output_type="TXT")
        return folders

    def _listed(self, lines: list[str]) -> str:
        (self._work / "list.txt").write_text("\n".join(lines) + "\n", "ascii")
        return "list.txt"

    def _run(self, command: str, **options: object) -> None:
        """Flags move between groups from version to version, so its help gives their full names."""
        options |= {"database_path": "database.db", "use_gpu": 0, "num_threads": thread_count()}
        known = re.findall(r"^\s*(--(?:\w+\.)?(\w+))", self._call(command, "-h").stdout, re.M)
        flags = [f"{flag}={options[name]}" for flag, name in known if name in options]
        done = self._call(command, *flags)
        if done.returncode and _NO_MODEL not in done.stdout.lower():
            said = [f"status {done.returncode}", *done.stdout.strip().splitlines()[-1:]]
            cause = f"failed in {command} ({': '.join(said)})"
            raise InputError(self._program, cause, "Check the disk, and that it is 3.8 or newer")

    def _call(self, *words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self._program, *words],
            cwd=self._work,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )


class _TextModel:
    """A model of the copies, with all that is needed to write it again for the photos."""

    def __init__(self, folder: Path, copies: dict[str, _Copy]) -> None:
        def rows(name: str) -> list[list[str]]:
            lines = (folder / name).read_text("ascii").splitlines()
            return [line.split() for line in lines if not line.startswith("#")]

        self._cameras, self._points = rows("cameras.txt"), rows("points3D.txt")
        images = rows("images.txt")
        self._images, self._keypoints = images[::2], images[1::2]
        self._copies = [copies[image[9]] for image in self._images]
        poses = np.array([image[1:8] for image in self._images], float)
        self._rotations = scipy.spatial.transform.Rotation.from_quat(poses[:, [1, 2, 3, 0]])
        self._centres = -self._rotations.inv().apply(poses[:, 4:])
        self._positions = np.array([point[1:4] for point in self._points], float).reshape(-1, 3)

    def model(self) -> Model:
        names = [copy.name for copy in self._copies]
        return Model(
            names, self._rotations.as_matrix(), self._centres, self._positions, self._write
        )

    def _write(self, folder: Path, placement: Placement) -> float:
        def placed(points: np.ndarray) -> np.ndarray:
            return placement.scale * points @ placement.rotation.T + placement.shift

        def write(name: str, records: list[bytes]) -> None:
            (folder / name).write_bytes(struct.pack("<Q", len(records)) + b"".join(records))

        write("cameras.bin", self._camera_records())
        rotations = self._rotations * scipy.spatial.transform.Rotation.from_matrix(
            placement.rotation.T
        )
        shifts = -rotations.apply(placed(self._centres))
        write("images.bin", self._image_records(rotations.as_quat()[:, [3, 0, 1, 2]], shifts))
        shrunk = np.mean([copy.shrunk for copy in self._copies])
        errors, points = [float(point[7]) * shrunk for point in self._points], []
        for point, at, error in zip(self._points, placed(self._positions), errors, strict=True):
            track = np.array(point[8:], "<u4")
            fields = int(point[0]), *at, *map(int, point[4:7]), error, len(track) // 2
            points.append(struct.pack("<Q3d3BdQ", *fields) + track.tobytes())
        write("points3D.bin", points)
        return float(np.mean(errors))

    def _camera_records(self) -> list[bytes]:
        users = {image[8]: copy for image, copy in zip(self._images, self._copies, strict=True)}
        records = []
        for number, model, _, _, *values in self._cameras:
            if copy := users.get(number):
                params = np.array(values, "<f8")
                params[:3] *= [copy.shrunk.mean(), *copy.shrunk]
                fields = int(number), list(MODELS).index(model), *copy.facts.size
                records.append(struct.pack("<IiQQ", *fields) + params.tobytes())
        return records

    def _image_records(self, quaternions: np.ndarray, shifts: np.ndarray) -> list[bytes]:
        records = []
        for index, (image, copy) in enumerate(zip(self._images, self._copies, strict=True)):
            values = np.array(self._keypoints[index], float).reshape(-1, 3) * [*copy.shrunk, 1]
            keypoints = np.rec.fromarrays(list(values.T), dtype=_KEYPOINT)
            fields = int(image[0]), *quaternions[index], *shifts[index], int(image[8])
            name = copy.name.encode()
            header = struct.pack(f"<I7dI{len(name) + 1}sQ", *fields, name, len(keypoints))
            records.append(header + keypoints.tobytes())
        return records
