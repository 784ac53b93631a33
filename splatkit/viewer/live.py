"""Watching a run as it trains, within a fixed share of its time, and then its result."""

from __future__ import annotations

import logging
import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal

import numpy as np
import viser

from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.gaussians import Gaussians
from splatkit.core.images import to_bytes
from splatkit.core.photo import Photo
from splatkit.fields.radiance import RadianceField
from splatkit.formats.survey_file import read_survey, with_survey
from splatkit.methods.drawing import Renderer, renderer_for
from splatkit.scenes import Scene, View
from splatkit.scenes.scene import world_camera
from splatkit.training.evaluation import score_image
from splatkit.training.loop import Progress
from splatkit.training.reporting import LiveRun
from splatkit.viewer.access import Listener, announce
from splatkit.viewer.export_button import Exporter, Model
from splatkit.viewer.server_view import ServerView
from splatkit.viewer.tab import Budget
from splatkit.viewer.text import Outcome, overhearing
from splatkit.viewer.web_server import WebServer

_MOST_POINTS = 200
_PROBE_PHOTOS = 3
# Shares of the run's time, however many tabs are open.
_IN_USE_SHARE, _REFRESH_SHARE, _PSNR_SHARE = 0.5, 0.025, 0.01
_SCORING_SECONDS = 2.0
# Between messages to an idle tab. A browser may redraw in software, on the cores that train.
_REFRESH_SECONDS = {"cpu": 8.0, "cuda": 2.0}
_SHORTEST_TURN, _LONGEST_TURN = 0.05, 1.0
# How long the result is shown: until Ctrl-C, while a tab is open, or while one is being used.
Stay = Literal["always", "open", "used"]
# What follows then. It lets a page reload, or a tunnel come back.
GRACE_SECONDS = {"always": math.inf, "open": 120.0, "used": 30.0}


class History:
    """Values by step, averaged in ever wider bins so that a run of any length stays small."""

    def __init__(self) -> None:
        self._bins: list[np.ndarray] = []  # Of sums: steps, values and ones.
        self._width = 1

    def add(self, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        if self._bins and self._bins[-1][2] < self._width:
            self._bins[-1] += (step, value, 1)
            return
        if len(self._bins) == _MOST_POINTS:
            self._bins = list(np.reshape(self._bins, (-1, 2, 3)).sum(1))
            self._width *= 2
        self._bins.append(np.array([step, value, 1.0]))

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        steps, values, counts = np.reshape(self._bins, (-1, 3)).T
        return steps / counts, values / counts


class Curve(History):
    def __init__(self, gui: viser.GuiApi, title: str, color: str) -> None:
        super().__init__()
        self._plot = gui.add_uplot(
            self.points(),
            ({"label": "step"}, {"label": title, "stroke": color, "width": 2}),
            title=title,
            scales={"x": {"time": False}},
            axes=({"size": 30}, {"size": 48, "space": 20}),
            legend={"show": False},
            height=110,
            padding=(8, 16, 0, 0),
            visible=False,
        )

    def show(self) -> None:
        # A plot that starts without two points never finds its range of steps.
        if len((points := self.points())[0]) > 1:
            self._plot.data = points
            self._plot.visible = True


class PsnrProbe:
    """Always the same few photos, so that the curve shows the model and not the choice of view."""

    def __init__(self, scene: Scene, test_views: Sequence[View]) -> None:
        views = test_views or scene.views
        views = views[:: math.ceil(len(views) / _PROBE_PHOTOS)]
        kind = "held-out" if test_views else "training"
        self.title = f"PSNR on {len(views)} {kind} photo{'s' * (len(views) > 1)}"
        self._photos: list[tuple[Camera, Photo]] = []
        self._reader = threading.Thread(target=self._read, args=(scene, views), daemon=True)
        self._reader.start()

    @property
    def is_ready(self) -> bool:
        return bool(self._photos) and not self._reader.is_alive()

    def measure(self, model: Gaussians) -> float:
        """As `splatkit eval` would score them; NaN if there is no memory to spare for it."""
        renderer, scores = renderer_for(model), []
        for camera, photo in self._photos:
            try:
                image = to_bytes(renderer.draw(camera).rgb) / 255
                background = image.new_tensor(model.background)
                scores.append(score_image(image, photo.to(model.device), background))
            except (MemoryError, RuntimeError):
                return math.nan
        return statistics.fmean([one["psnr"] for one in scores], [one["weight"] for one in scores])

    def close(self) -> None:
        self._reader.join()

    def _read(self, scene: Scene, views: Sequence[View]) -> None:
        for view in views:
            with suppress(InputError):  # Training and scoring report a damaged photo themselves.
                photo = view.read()
                if photo.mask is None or photo.mask.any():
                    self._photos.append((world_camera(scene, view), photo))


class LiveViewer(ExitStack):
    """The page outlasts the training loop: only the end of this block shows how a run went."""

    def __init__(self, listener: Listener, bound_host: str) -> None:
        super().__init__()
        self._listener, self._bound_host = listener, bound_host
        self._live: LiveView | None = None
        self._opened = threading.Event()

    @contextmanager
    def watch(self, run: LiveRun) -> Iterator[Callable[[Progress], None]]:
        """A `Watcher`."""
        web = self.enter_context(WebServer(self._listener, self._bound_host))
        view = ServerView(
            lambda: renderer_for(run.preview()), [run.home], run.scene, run.test_views
        )
        self.enter_context(view).farewell = f"Training has finished. {view.again}"
        self._live = live = self.enter_context(closing(LiveView(view, run)))
        self.enter_context(overhearing(live.note))
        self._opened = web.frames_wanted
        web.offer(view.server.frame_source)
        announce(self._listener)
        yield live.between_steps
        live.leave_training()

    def is_wanted(self, stay: Stay) -> bool:
        """Whether to show the result. Only rank 0 has a page."""
        if self._live is None:
            return False
        # A page that is still loading, or connecting again, is no tab yet.
        is_watched = self._opened.is_set() if stay == "open" else bool(self._live.view.tabs)
        return stay == "always" or is_watched

    def show_result(
        self,
        model: Model | Renderer,
        scene: Scene | None,
        scores: Sequence[str],
        stay: Stay,
        should_stop: Callable[[], bool],
    ) -> None:
        """Serve the saved model, in the same tabs and with the same key frames."""
        assert self._live is not None
        view, wanted_at = self._live.view, time.perf_counter()
        grace = GRACE_SECONDS[stay]
        until = {
            "always": "",
            "open": f", or until no tab has been open for {grace:.0f} s",
            "used": f", or until nobody has used it for {grace:.0f} s",
        }[stay]
        ending = f"The viewer shows the result until Ctrl-C{until}."
        self._live.show_result(model, scene, scores, ending)
        log.info(ending)
        while not should_stop() and time.perf_counter() < wanted_at + grace:
            view.serve()
            if stay == "open" and view.tabs:
                wanted_at = time.perf_counter()
            wanted_at = max([wanted_at, *(tab.used_at for tab in view.tabs)])


class LiveView:
    """The controls and plots of a run, and its share of the time between steps."""

    def __init__(self, view: ServerView, run: LiveRun) -> None:
        self.view, self._run = view, run
        self._state, self._remarks = "Training", dict[str, str]()
        self._is_field = isinstance(model := run.preview(), RadianceField)
        self._progress = Progress(0, 0.0, 0.0, 0 if self._is_field else len(model), 0.0)
        self._is_paused, self._watched_tabs, self._scored_step = False, 0, 0
        self._left_at = time.perf_counter()
        self._in_use = Budget(_IN_USE_SHARE)
        refresh_seconds = _REFRESH_SECONDS[model.device.type]
        self._refresh = Budget(_REFRESH_SHARE, refresh_seconds)
        self._scoring = Budget(_PSNR_SHARE, _SCORING_SECONDS)
        self._panel = Budget(1.0, refresh_seconds + 2)
        self._probe = PsnrProbe(run.scene, run.test_views)

        gui = view.server.gui
        with gui.add_folder("Training", order=0):
            self._bar = gui.add_progress_bar(0)
            self._pause = gui.add_button("Pause", icon=viser.Icon.PLAYER_PAUSE)
            hint = "Write the checkpoint and the model files now"
            self._saving = gui.add_button("Save", icon=viser.Icon.DEVICE_FLOPPY, hint=hint)
            self._saved = Outcome(gui)
            self._loss = Curve(gui, "Loss", "#ff8c3c")
            self._psnr = Curve(gui, self._probe.title, "#4dabf7")
        self._exporter = Exporter(gui, run.home, self._is_field)
        view.on_click(self._pause, self._toggle_pause)
        view.on_click(self._saving, self._save)
        view.on_click(self._exporter.button, self._export)
        self._show_progress()

    def between_steps(self, progress: Progress) -> None:
        view, now = self.view, time.perf_counter()
        self._progress, view.revision = progress, progress.step
        self._loss.add(progress.step, progress.loss)
        is_last = progress.fraction >= 1 or self._run.should_stop()
        if self._scoring.allows(now) or is_last:
            self._score()
        view.run_jobs()

        if view.is_in_use():
            self._take_turn(min(max(now - self._left_at, _SHORTEST_TURN), _LONGEST_TURN))
        elif view.tabs and self._refresh.allows(now):
            self._refresh_one_tab()
        tabs = len(view.tabs)
        if tabs > self._watched_tabs or (tabs and self._panel.allows(now)):
            self._show_progress()
        self._watched_tabs = tabs

        while self._is_paused and not self._run.should_stop():
            view.serve()
        if is_last:
            view.finish_sending()
            for _ in view.tabs:
                view.draw_next(("quick", "sharp", "refresh"))
        self._left_at = time.perf_counter()

    def note(self, record: logging.LogRecord) -> None:
        """Such as a checkpoint that could not be written."""
        if record.levelno >= logging.WARNING:
            self._remarks["Last warning"] = record.getMessage()

    def leave_training(self) -> None:
        """Nothing is drawn until there is a result, and the trainer's memory is free to go."""
        self._state = "Saving and scoring"
        self._pause.visible = self._saving.visible = False
        self._saved.show({})
        self._run = replace(self._run, preview=_gone, model=_gone, save=_gone)
        self.view.renderer = _gone
        self._show_progress()

    def show_result(
        self, model: Model | Renderer, scene: Scene | None, scores: Sequence[str], ending: str
    ) -> None:
        renderer = renderer_for(model)
        self.view.renderer, self.view.revision = lambda: renderer, self.view.revision + 1
        # One that is only a renderer is paged from a disk, and too large to export.
        whole = () if isinstance(model, Renderer) else model
        self._run = replace(self._run, preview=lambda: whole, model=lambda: whole)
        if isinstance(model, Gaussians):
            self._progress = replace(self._progress, gaussians=len(model))
        if scene:
            self.view.take_cameras_of(scene)
        self._state = f"Finished. {ending}"
        self._remarks |= {"Scores": " ".join(scores)} if scores else {}
        self._show_progress()

    def close(self) -> None:
        self._probe.close()
        self._exporter.close()

    def _score(self) -> None:
        if self._probe.is_ready and self._scored_step != self._progress.step:
            self._scored_step = self._progress.step
            with self._scoring.spending():
                self._psnr.add(self._scored_step, self._probe.measure(self._run.preview()))

    def _take_turn(self, seconds: float) -> None:
        """Stay as long as training's own turn was, so that slow steps do not mean slow frames."""
        now = time.perf_counter()
        if self._in_use.allows(now):
            with self._in_use.spending():
                while self.view.is_in_use() and time.perf_counter() < now + seconds:
                    self.view.serve(("quick", "sharp"))

    def _refresh_one_tab(self) -> None:
        started = time.perf_counter()
        if tab := self.view.draw_next(("refresh",)):
            now = time.perf_counter()
            # Encoding is on another thread, but may well be on a core that training wants.
            self._refresh.charge(now - started + tab.sending_seconds, now)
            # Any message makes a page redraw for a while, so they travel together.
            self._show_progress()

    def _show_progress(self) -> None:
        progress = self._progress
        facts = {
            "Run": self._run.home,
            "State": self._state,
            "Step": f"{progress.step:,} ({progress.fraction:.0%})",
            "Time": timedelta(seconds=round(progress.seconds)),
        }
        if not self._is_field:
            facts["Gaussians"] = f"{progress.gaussians:,}"
        with self._panel.spending(), self.view.server.atomic():
            self.view.show_facts(facts | self._remarks)
            self._bar.value = 100 * progress.fraction  # type: ignore[misc]
            self._loss.show()
            self._psnr.show()

    def _toggle_pause(self, _: object) -> None:
        if not self._pause.visible:  # It was pressed as the last step ended.
            return
        self._is_paused = not self._is_paused
        self._state = "Paused" if self._is_paused else "Training"
        self._pause.label = "Resume" if self._is_paused else "Pause"
        self._pause.icon = viser.Icon.PLAYER_PLAY if self._is_paused else viser.Icon.PLAYER_PAUSE
        self._score()
        self._show_progress()

    def _save(self, client: viser.ClientHandle | None) -> None:
        if not self._saving.visible:
            return
        step = f"step {self._progress.step:,}"
        self._saved.show({"Saving": step})
        try:
            self._run.save()
        except InputError as error:
            self._saved.tell(client, "Not saved", str(error), failed=True)
        else:
            self._saved.tell(client, "Saved", f"Saved {step} in {self._run.folder}")

    def _export(self, client: viser.ClientHandle | None) -> None:
        if not self._is_field and len(self._run.preview()) < self._progress.gaussians:
            advice = "The model is too large to copy. Use splatkit export once it is saved."
            self._exporter.outcome.tell(client, "Not exported", advice, failed=True)
            return
        self._exporter.export(self._surveyed_model, f"step-{self._progress.step}", client)

    def _surveyed_model(self) -> Model:
        """A resumed run may have had its scale set, which its trainer does not know."""
        model, folder = self._run.model(), self._run.folder
        return with_survey(model, read_survey(folder)) if isinstance(model, Gaussians) else model


def _gone() -> Any:
    raise RuntimeError("the run has ended")
