"""One open page: its camera and controls, which picture it needs next, and sending that."""

from __future__ import annotations

import io
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
import viser
from PIL import Image

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError
from splatkit.methods.drawing import Renderer
from splatkit.scenes import View
from splatkit.viewer.frusta import OVERLAY_NEAR
from splatkit.viewer.photos import Album, PhotoControls, compared
from splatkit.viewer.stage import HOME_DISTANCE, Stage, Viewpoint

LAYERS = ("Colour", "Depth", "Alpha")
_SOLID = 0.5
_MOST_SAMPLES = 10_000
# From far to near. Lightness rises all along it, so it reads without colour vision too.
_DEPTH_RAMP = [(20, 14, 60), (92, 34, 128), (186, 58, 112), (246, 132, 72), (252, 240, 176)]
# quick: small, while the camera moves. sharp: once it rests. refresh: only the model has changed.
Need = Literal["quick", "sharp", "refresh"]
REST_SECONDS = 0.2
_QUICK_SECONDS = 1 / 25
_SMALLEST_SIDE = 240
_LARGEST_QUICK_SHARE = 0.75
_LONGEST_SIDES = {"Low (960)": 960, "Medium (1920)": 1920, "High (3840)": 3840}
_JPEG_QUALITY = {"quick": 75, "sharp": 92, "refresh": 92}
_DEPTH_MAP_SIDE = 640
_DEPTH_MAP_RANGE = 160.0  # What viser's 24 bits hold.


@dataclass(frozen=True, eq=False)
class Picture:
    """Arrays on the host that share nothing with the model. `rgb` and `alpha` are 8-bit.

    `score` says how near a render is to the photo that it is shown with.
    """

    rgb: np.ndarray
    alpha: np.ndarray
    depth: np.ndarray
    score: str = ""

    def pixels(self, layer: str) -> np.ndarray:
        """[H, W, 3] uint8."""
        if layer == "Depth":
            return self._coloured_depth()
        return self.alpha[..., None].repeat(3, 2) if layer == "Alpha" else self.rgb

    def solid_depth(self, step: int = 1) -> np.ndarray:
        """The depth at every `step`th pixel; infinite where little is drawn."""
        depth = self.depth[::step, ::step]
        return np.where((self.alpha[::step, ::step] >= 255 * _SOLID) & (depth > 0), depth, np.inf)

    def _coloured_depth(self) -> np.ndarray:
        sample = self.solid_depth(max(1, round((self.depth.size / _MOST_SAMPLES) ** 0.5)))
        sample = sample[np.isfinite(sample)]
        if not len(sample):
            sample = self.depth[self.depth > 0]
        if not len(sample):
            return np.zeros_like(self.rgb)
        # On a logarithmic scale between quantiles, neither the sky nor a floater takes the range.
        near, far = np.log(np.quantile(sample, [0.02, 0.98])).tolist()
        nearness = (far - np.log(np.maximum(self.depth, 1e-30))) / max(far - near, 1e-3)
        stops = np.linspace(0, 255, len(_DEPTH_RAMP))
        ramp = [np.interp(np.arange(256), stops, channel) for channel in np.transpose(_DEPTH_RAMP)]
        colors = np.transpose(ramp).astype(np.uint16)[(nearness.clip(0, 1) * 255).astype(np.uint8)]
        return (colors * self.alpha[..., None] // 255).astype(np.uint8)


@torch.no_grad()
def draw(renderer: Renderer, camera: Camera, layer: str) -> Picture:
    frame = renderer.draw(camera) if layer in LAYERS else renderer.extra_views()[layer](camera)
    rgb, alpha = (
        plane.mul(255).nan_to_num_().clamp_(0, 255).round_().byte()
        for plane in (frame.rgb, frame.alpha)
    )
    depth = frame.depth.nan_to_num(0.0, 0.0, 0.0)
    planes = [plane.contiguous().cpu().numpy() for plane in (rgb, alpha, depth)]
    return Picture(planes[0], planes[1], planes[2])


@dataclass(frozen=True)
class Wish:
    """All that a tab's picture depends on, but the model."""

    viewpoint: Viewpoint
    width: int
    height: int
    layer: str = LAYERS[0]
    with_depth: bool = False
    photo: View | None = None
    comparison: str = ""


def fulfil(wish: Wish, renderer: Renderer, camera: Camera) -> Picture:
    """`camera` is the wish's viewpoint in the world, at the size to draw."""
    if wish.photo is None:
        return draw(renderer, camera, wish.layer)
    try:
        rgb, score = compared(renderer, wish.photo, wish.comparison, wish.width, wish.height)
    except InputError as error:  # A run is often copied without its photos.
        score = f"None, since {error.subject} {error.cause}."
        return replace(draw(renderer, camera, wish.layer), score=score)
    flat = np.zeros(rgb.shape[:2], np.uint8)
    return Picture(rgb, flat, flat, score)


@dataclass(frozen=True, eq=False)
class Memory:
    """What a tab gets back after a reload or a lost connection."""

    position: np.ndarray
    target: np.ndarray
    up: np.ndarray
    fov: float
    choices: list[str]
    photo: str | None


class Pacer:
    """One tab's progress. `wish` is called by the page's thread, the rest by the one that draws."""

    def __init__(self, wish: Wish) -> None:
        self.wanted = wish
        self.drawn_at = self._moved_at = -math.inf
        self._drawn: Wish | None = None
        self._is_sharp, self._revision = False, -1
        self._quick_share = 0.4

    def wish(self, wish: Wish, now: float) -> None:
        if wish.viewpoint.is_close_to(self.wanted.viewpoint):
            wish = replace(wish, viewpoint=self.wanted.viewpoint)
        else:
            self._moved_at = now
        self.wanted = wish

    def is_moving(self, now: float) -> bool:
        return now - self._moved_at < REST_SECONDS

    def need(self, revision: int, now: float) -> Need | None:
        if self.is_moving(now):
            return "quick" if self.wanted != self._drawn else None
        if self.wanted != self._drawn or not self._is_sharp:
            return "sharp"
        return "refresh" if revision != self._revision else None

    def size(self, wish: Wish, need: Need) -> tuple[int, int]:
        least = min(1.0, _SMALLEST_SIDE / max(wish.width, wish.height))
        share = max(self._quick_share, least) if need == "quick" else 1.0
        return max(1, round(wish.width * share)), max(1, round(wish.height * share))

    def drew(self, wish: Wish, need: Need, revision: int, started: float, now: float) -> None:
        self._drawn, self._revision, self.drawn_at = wish, revision, now
        self._is_sharp = need != "quick"
        if need == "quick":
            # Time goes with the area at most. The fourth root steadies the size.
            change = (_QUICK_SECONDS / max(now - started, 1e-4)) ** 0.25
            self._quick_share = min(max(self._quick_share * change, 0.05), _LARGEST_QUICK_SHARE)


class Budget:
    """Keeps one kind of work to a share of the time, by resting after each piece of it."""

    def __init__(self, share: float, least_rest: float = 0.0) -> None:
        self._rest_per_second, self._least_rest = 1 / share - 1, least_rest
        self._rested_at = -math.inf

    def allows(self, now: float) -> bool:
        return now >= self._rested_at

    def charge(self, seconds: float, now: float) -> None:
        self._rested_at = now + max(seconds * self._rest_per_second, self._least_rest)

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            now = time.perf_counter()
            self.charge(now - started, now)


class Tab:
    """Handlers are coroutines so that viser runs them in order, on its one thread.

    Attributes:
        is_sending: a picture is being encoded, so another would only queue up behind it.
        sending_seconds: what the last one took.
        used_at: when somebody last moved its camera or changed what it shows.
    """

    def __init__(
        self,
        client: viser.ClientHandle,
        stage: Stage,
        layers: Sequence[str],
        album: Album | None,
        memory: Memory | None,
        shows_overlays: Callable[[], bool],
        wake: Callable[[], None],
    ) -> None:
        self.client, self._stage = client, stage
        self._shows_overlays, self._wake = shows_overlays, wake
        self.is_open, self.is_sending, self.sending_seconds = True, False, 0.0
        self.used_at = time.perf_counter()
        self._shown: tuple[Picture, Wish] | None = None
        self.pacer = Pacer(Wish(stage.home, 1, 1))

        gui = client.gui
        with gui.add_folder("View", order=1):
            self._layer = gui.add_dropdown("Show", list(layers))
            self._side = gui.add_dropdown(
                "Resolution",
                list(_LONGEST_SIDES),
                initial_value="Medium (1920)",
                hint="The most pixels along the longer side",
            )
            self._fov = gui.add_slider("Field of view", 5, 140, 1, _degrees(stage.home.fov))
            buttons = gui.add_button_group("Camera", ["Reset", "Screenshot"])
        self.photos = PhotoControls(gui, album, stage, self.go_to, self.update) if album else None
        self._lists = [self._layer, self._side, *([self.photos.comparison] if self.photos else [])]

        async def changed(_: object) -> None:
            self.update()

        async def zoomed(event: viser.GuiEvent) -> None:
            if event.client is not None:
                client.camera.fov = math.radians(self._fov.value)

        client.camera.on_update(changed)
        self._layer.on_update(changed)
        self._side.on_update(changed)
        self._fov.on_update(zoomed)
        buttons.on_click(
            lambda _: self._reset() if buttons.value == "Reset" else self._screenshot()
        )
        client.scene.on_click(modifier="shift")(lambda event: self._focus(*event.screen_pos))
        client.camera.near = OVERLAY_NEAR
        if memory is None:
            self._reset()
        else:
            self._recall(memory)

    def memory(self) -> Memory:
        camera, choices = self.client.camera, [each.value for each in self._lists]
        place = camera.position, camera.look_at, camera.up_direction
        return Memory(*place, camera.fov, choices, self.photos.name if self.photos else None)

    def update(self) -> None:
        """Take note of what the page now asks for."""
        camera = self.client.camera
        viewpoint = Viewpoint(tuple(camera.wxyz), tuple(camera.position), camera.fov)
        width, height = camera.image_width, camera.image_height
        if not viewpoint.is_valid or min(width, height) < 1:
            return
        share = min(1.0, _LONGEST_SIDES[self._side.value] / max(width, height))
        width, height = (max(1, round(side * share)) for side in (width, height))
        wish = Wish(viewpoint, width, height, self._layer.value, self._shows_overlays())
        photo = self.photos.to_compare_from(viewpoint) if self.photos else None
        if self.photos and photo and wish.layer == LAYERS[0]:
            wish = replace(wish, photo=photo, comparison=self.photos.comparison.value)
        self.used_at = time.perf_counter()
        self.pacer.wish(wish, self.used_at)
        self._wake()

    def go_to(self, viewpoint: Viewpoint) -> None:
        """Stand exactly there, roll included, and orbit about the point nearest to the subject."""
        position, (_, down, forward) = np.array(viewpoint.position), viewpoint.axes.T
        distance = max(-position @ forward, HOME_DISTANCE / 4)
        # Orbiting keeps the up direction, so a level camera should get the true one.
        is_level = abs(viewpoint.axes[2, 0]) < 1e-4 and down[2] < -0.05
        up = np.array([0.0, 0, 1]) if is_level else -down
        self._place(position, position + distance * forward, up, viewpoint.fov)

    def send(self, picture: Picture, wish: Wish, need: Need) -> None:
        """Colour, encode and send. This is slow, and needs no model."""
        started = time.perf_counter()
        try:
            self._shown, depth = (picture, wish), None
            if wish.with_depth and wish.photo:  # Frusta would be out of place on it.
                depth = np.full((1, 1), OVERLAY_NEAR / 2)
            elif wish.with_depth:
                step = math.ceil(max(picture.depth.shape) / _DEPTH_MAP_SIDE)
                depth = np.minimum(picture.solid_depth(step) / self._stage.unit, _DEPTH_MAP_RANGE)
            pixels, quality = picture.pixels(wish.layer), _JPEG_QUALITY[need]
            if self.is_open:
                scene = self.client.scene
                scene.set_background_image(pixels, "jpeg", jpeg_quality=quality, depth=depth)
                if self.photos:
                    self.photos.show_score(picture.score)
                self.client.flush()
        finally:
            self.sending_seconds, self.is_sending = time.perf_counter() - started, False
            self._wake()

    def _reset(self) -> None:
        home, camera = self._stage.home, self.client.camera
        tallness = max(1.0, camera.image_height / max(camera.image_width, 1))
        self.go_to(replace(home, fov=2 * math.atan(math.tan(home.fov / 2) * tallness)))

    def _recall(self, memory: Memory) -> None:
        for each, choice in zip(self._lists, memory.choices, strict=True):
            each.value = choice  # type: ignore[misc]
        if self.photos:
            self.photos.name = memory.photo
        self._place(memory.position, memory.target, memory.up, memory.fov)

    def _screenshot(self) -> None:
        if self._shown is not None:
            (picture, wish), file = self._shown, io.BytesIO()
            Image.fromarray(picture.pixels(wish.layer)).save(file, "PNG", compress_level=3)
            self.client.send_file_download("screenshot.png", file.getvalue(), save_immediately=True)

    def _focus(self, across: float, down: float) -> None:
        """Turn to the surface under a click, and orbit about it from now on."""
        if self._shown is None:
            return
        picture, wish = self._shown
        height, width = picture.depth.shape
        row, column = (
            int(np.clip(at * n, 0, n - 1)) for at, n in ((down, height), (across, width))
        )
        if (depth := picture.depth[row, column] / self._stage.unit) > 0:
            spread = 2 * math.tan(wish.viewpoint.fov / 2)
            ray = np.array([(across - 0.5) * spread * width / height, (down - 0.5) * spread, 1])
            self.client.camera.look_at = wish.viewpoint.position + wish.viewpoint.axes @ ray * depth

    def _place(self, position: np.ndarray, target: np.ndarray, up: np.ndarray, fov: float) -> None:
        camera = self.client.camera
        with self.client.atomic():
            camera.up_direction = up
            camera.position = position
            camera.look_at = target
            camera.fov = fov
        self._fov.value = _degrees(fov)  # type: ignore[misc]
        self.update()


def _degrees(fov: float) -> int:
    return min(max(round(math.degrees(fov)), 5), 140)
