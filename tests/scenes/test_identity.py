import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from splatkit.core.seen import Seen
from splatkit.scenes import load_scene
from splatkit.scenes.identity import content_digest, recognised, seen_in
from splatkit.scenes.source import ImageFile


def with_photos(views, folder, change, suffix=".jpg"):
    """The same views, of changed copies whose names sort the other way."""
    copies = []
    for number, view in enumerate(views):
        path = folder / f"{999 - number}{suffix}"
        change(Image.open(view.path).convert("RGB")).save(path)
        source = replace(view.source, photo=ImageFile(path))
        copies.append(replace(view, name=path.name, source=source))
    return copies


@pytest.mark.parametrize("factor", [1, 2, 3])
def test_renamed_reduced_and_compressed_copies_are_known(make_scene, tmp_path, factor):
    views = load_scene(make_scene(width=144, views=9)).views
    copies = with_photos(views, tmp_path, lambda image: image.reduce(factor))
    assert recognised(copies, seen_in(views[::2])) == copies[::2]
    assert recognised(views, seen_in(copies[::2])) == views[::2]


def test_a_videos_next_frame_is_another_photo(tiny_scene, tmp_path):
    first = load_scene(tiny_scene).views[:1]
    levels = iter(range(8))
    frames = with_photos(
        first * 8,
        tmp_path,
        lambda image: image.point([*range(next(levels), 256), *[255] * 8][:256] * 3),
        ".png",
    )
    seen = seen_in(frames[1:])
    assert len(seen) == 7 and not recognised(frames[:1], seen, frames[1:])
    assert recognised([replace(frames[0], capture=1)], seen, frames[1:])


def test_a_sample_stands_for_all_that_was_seen(tiny_scene):
    views = load_scene(tiny_scene).views
    random = np.random.default_rng(0)
    many = Seen(frozenset(random.bytes(16) for _ in range(2000)))
    sample = Seen.from_lines(many.for_sharing().to_lines())
    assert sample.is_sample and sample.marks < many.marks and len(sample) == 320
    assert not recognised(views, sample)
    assert recognised(views, sample | seen_in(views[:1])) == views


def test_the_digest_follows_every_byte_of_photos_and_masks(make_scene, tmp_path):
    scene = make_scene()
    copy = shutil.copytree(scene, tmp_path / "copy")
    views = load_scene(copy).views
    digests = [content_digest(views)]
    assert digests == [content_digest(load_scene(scene).views)]
    with views[5].path.open("ab") as file:
        file.write(b"\0")
    digests.append(content_digest(views))
    (copy / "masks").mkdir()
    for level in (255, 254):
        Image.new("L", (48, 36), level).save(copy / "masks" / f"{views[7].path.stem}.png")
        digests.append(content_digest(load_scene(copy).views))
    assert len(set(digests)) == 4
