"""A scene of cameras and images that a program hands over, checked and seeded like any other."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, wrong_type
from splatkit.scenes import images
from splatkit.scenes.capture import Capture, Frame, Split
from splatkit.scenes.lens import Intrinsics
from splatkit.scenes.load import checked, log_findings, seeded
from splatkit.scenes.options import SceneOptions
from splatkit.scenes.photo_checks import same_shape
from splatkit.scenes.scene import Scene, View
from splatkit.scenes.source import ImageArray, ImageFile, PhotoSource

OwnView = View | tuple[Camera, Tensor | np.ndarray | str | os.PathLike[str]]
OwnViews = Sequence[OwnView] | Mapping[str, OwnView]
_PATH = Path("own-views")
_PAIRS = "Pass a list of (camera, image) pairs or of a scene's views, or a dict of them by name"


def make_scene(
    train: OwnViews,
    test: OwnViews = (),
    *,
    points: Tensor | ArrayLike | None = None,
    colors: Tensor | ArrayLike | None = None,
) -> Scene:
    """A scene of your own views and split.

    Args:
        train, test: (camera, image) pairs or another scene's views, in a list or by name. An image
            is a file, or [H, W, 3] or [H, W, 4] as uint8 or from 0 to 1, which is kept in 8 bits.
        points: [P, 3] to seed from, with `colors` from 0 to 1. By default they are triangulated
            from the training views.
    """
    views: dict[str, View] = {}
    for view in (*_views(train, "train"), *_views(test, "test")):
        if views.setdefault(view.name, view) is not view:
            raise InputError(view.name, "is given twice", "Give each view once, under its own name")
    if not train:
        raise InputError("train", "is empty", _PAIRS)
    sources = {_frame(view): view.source for view in views.values()}
    capture = Capture("views", _PATH, _PATH, list(sources))
    if points is not None:
        capture.points = _rows("points", points)
        grey = np.full_like(capture.points, 0.5)
        capture.colors = grey if colors is None else _rows("colors", colors)
        if capture.colors.shape != grey.shape or not (np.abs(capture.colors - 0.5) <= 0.5).all():
            raise InputError("colors", "do not fit", "Pass one for each point, from 0 to 1")
    scene = checked(_PATH, capture, SceneOptions(), sources).scene()
    log_findings(capture)
    scene = replace(scene, views=[_as_given(view, views[view.name]) for view in scene.views])
    if len(scene.points):
        return scene
    return seeded(scene, scene.split(True)[0], capture, SceneOptions())


def _views(given: OwnViews, split: Split) -> list[View]:
    if isinstance(given, str) or not isinstance(given, Sequence | Mapping):
        raise wrong_type(split, given, _PAIRS)
    if not isinstance(given, Mapping):
        names = [getattr(each, "name", f"{split}/{n:05}") for n, each in enumerate(given)]
        return [_view(name, each, split) for name, each in zip(names, given, strict=True)]
    return [_view(str(name), each, split) for name, each in given.items()]


def _view(name: str, given: Any, split: Split) -> View:
    if isinstance(given, View):
        return replace(given, name=name, split=split)
    if not (isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], Camera)):
        raise wrong_type(name, given, _PAIRS)
    camera, image = given
    if not camera.is_pinhole:
        raise InputError(name, f"has a {camera.kind} lens", "Undistort its photo to a pinhole's")
    if isinstance(image, str | os.PathLike):
        header = images.read_header(path := Path(image).absolute())
        photo, size, has_alpha = ImageFile(path), header.size, header.has_alpha
    else:
        pixels = _pixels(name, image)
        photo = ImageArray(Path(name), pixels=pixels)
        size, has_alpha = (pixels.shape[1], pixels.shape[0]), pixels.shape[2] == 4
    if not same_shape(size, (camera.width, camera.height)):
        cause = f"is {size[0]}x{size[1]}, but its camera is {camera.width}x{camera.height}"
        raise InputError(name, cause, "Give both the same aspect ratio")
    camera = camera.replace(K=camera.K.detach().double())
    lens = Intrinsics("PINHOLE", camera.width, camera.height, *camera.intrinsics).resized(*size)
    return View(name, camera, PhotoSource(photo, lens, "empty" if has_alpha else "off"), split)


def _pixels(name: str, image: Any) -> np.ndarray:
    remedy = "Pass a file, or an image of [H, W, 3] or [H, W, 4], as uint8 or from 0 to 1"
    if not isinstance(image, Tensor | np.ndarray):
        raise wrong_type(f"The image of {name}", image, remedy)
    if image.ndim != 3 or image.shape[2] not in (3, 4):
        raise InputError(name, f"has shape {tuple(image.shape)}", remedy)
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if image.dtype == np.uint8:
        return image.copy()
    # A render may pass 1 a little; values from 0 to 255, or from -1 to 1, are a mistake.
    if not (image.min() > -0.1 and image.max() < 10):
        raise InputError(name, f"runs from {image.min():g} to {image.max():g}", remedy)
    return (255 * image.clip(0, 1)).round().astype(np.uint8)


def _rows(name: str, values: Any) -> np.ndarray:
    try:
        rows = np.array(values.detach().cpu().numpy() if isinstance(values, Tensor) else values)
        return rows.astype(float).reshape(len(rows), 3)
    except (TypeError, ValueError) as error:
        raise InputError(name, "are not rows of three numbers", "Pass [P, 3]") from error


def _frame(view: View) -> Frame:
    pose = view.camera.world_to_camera.detach().cpu().double().numpy()
    return Frame(view.name, view.path, pose, view.source.lens, view.split, time=view.camera.time)


def _as_given(view: View, given: View) -> View:
    """The checked view, at the size and in the split that it came with."""
    size = {name: getattr(given.camera, name) for name in ("K", "width", "height")}
    return replace(view, camera=view.camera.replace(**size), split=given.split)
