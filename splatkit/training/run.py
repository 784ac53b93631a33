"""A training run from start to finish: what comes before the loop, around it and after it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from splatkit.core import memory
from splatkit.core.camera import Camera
from splatkit.core.errors import InputError, log
from splatkit.core.files import write_text
from splatkit.core.gaussians import Gaussians
from splatkit.core.images import Rendering, write_png
from splatkit.core.table import Table
from splatkit.fields.radiance import RadianceField
from splatkit.fields.render import surface_splats
from splatkit.formats import read_field, read_model
from splatkit.formats.dispatch import calibration_between
from splatkit.kernels.backend import describe_device
from splatkit.kernels.cpu import repeatable_threads
from splatkit.kernels.errors import REPORT
from splatkit.kernels.failures import is_out_of_memory, plain_failure
from splatkit.methods.context import Method, Setup
from splatkit.methods.drawing import FunctionRenderer, Renderer, drawn_by, renderer_for
from splatkit.methods.settings import SplatSettings
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.sharded.placement import Sharded
from splatkit.scenes import Scene
from splatkit.scenes.poses import with_refined_poses
from splatkit.scenes.scene import world_camera
from splatkit.scenes.stereo.adjustment import Adjustment, adjust
from splatkit.scenes.stereo.exposures import Exposures, find_exposures
from splatkit.scenes.stereo.finding import find_depth_maps
from splatkit.scenes.up import up_of
from splatkit.training import divergence, reporting
from splatkit.training.config import Config, read_stored_config, write_config
from splatkit.training.diagnosis import diagnose
from splatkit.training.held_out import (
    has_own_render,
    own_frames,
    ply_to_score,
    score_held_out,
    seen_after,
    unseen,
)
from splatkit.training.loop import NotFinite, Progress, Trainer
from splatkit.training.placer import Placer, Start
from splatkit.training.reporting import LiveRun, StepReport, Watcher
from splatkit.training.request import Request, find_method
from splatkit.training.run_folder import RunFolder, TrainedCameras
from splatkit.training.saver import OutOfMemory, Saver, for_less_memory, to_go_on
from splatkit.training.self_check import check_device
from splatkit.training.signals import Interrupted, stop_requests
from splatkit.training.sizing import sized, with_method

METRICS_VERSION = 1
_SEEDING_PIXELS = 200_000


@dataclass(frozen=True, eq=False)
class Result:
    """`held` is the model, where this process has all of it. Ranks above 0 hold their own rows."""

    metrics: dict[str, Any]
    folder: Path
    held: Gaussians | RadianceField | None = None
    rank: int = 0

    @property
    def model(self) -> Gaussians | RadianceField:
        if self.held is not None:
            return self.held
        field = read_field(self.folder)
        return field if isinstance(field, RadianceField) else read_model(self.folder)


class Run:
    """Checks everything that can be checked, and touches the folder only once all is well.

    Every rank runs all of this, and leaves the folder and the terminal to the tasks that are led.
    """

    def __init__(self, request: Request, placer: Placer, scene: Scene | None = None) -> None:
        """`scene` takes the place of the request's, and has the size to train at."""
        self._launched, self._is_called_off = time.perf_counter(), False
        self._request, self._placer, self._team = request, placer, placer.team
        self._folder, config = request.folder, request.config
        self._check_method(config)
        continues = self._team.lead(self._check_folder)
        if config.tensorboard:
            reporting.tensorboard_writer_type()
        self._device = placer.device(config)
        initial = None
        if config.init and not continues:
            config, initial = self._start_from(config)

        self._out = self._folder.home if scene is None else None
        given_downscale = config.downscale
        if scene or request.scene:
            config = dataclasses.replace(config, downscale=1.0)
        if scene is not None and continues and not config.max_gaussians:
            stored = read_stored_config(self._folder.config)
            config = dataclasses.replace(config, max_gaussians=stored.max_gaussians)
        self._loaded = scene = scene or request.load_scene()
        if config.init and not continues and calibration_between(Path(config.init), scene.path):
            cause = f"has its cameras at the scale and the level that were set for {config.init}"
            raise InputError(scene.path, cause, "With that --init, pass the original capture")
        count = int(self._team.total(torch.tensor(0 if initial is None else len(initial))))
        # Led, since the ranks' cards may differ. Each keeps its own paths and device.
        asked = with_method(config, scene)
        chosen = self._team.lead(partial(sized, asked, scene, self._device, count, continues))
        own = {name: getattr(config, name) for name in ("scene", "init", "device")}
        self._config = config = dataclasses.replace(chosen, **own)
        self._downscale = given_downscale or config.downscale
        adjustment = self._team.lead(partial(self._adjustment, scene))
        scene = scene.downscaled(config.downscale)
        if request.scene and self._out:  # What loads it again from its path.
            self._config = dataclasses.replace(config, downscale=given_downscale)
        if continues:
            self._team.lead(
                lambda: TrainedCameras.read(self._folder.cameras).check_unmoved(
                    scene, self._folder.path
                )
            )
        training_views, self._test_views = scene.split(config.eval)
        self._scene, self._up = dataclasses.replace(scene, views=training_views), up_of(scene)
        self._as_given = self._scene
        if adjustment:
            self._scene = dataclasses.replace(scene, views=adjustment.applied(training_views))
            self._test_views = adjustment.applied(self._test_views)
        resumed = self._folder.path if continues else None
        self._seen = self._team.lead(partial(seen_after, config, scene, resumed))
        self._setup = Setup(
            self._scene,
            config.splats,
            self._device,
            config.seed,
            config.max_gaussians,
            initial,
            self._team.rank,
            self._team.size,
            steps=config.steps,
            dynamic=config.dynamic,
            densification=request.additions.densification,
            depth_maps=cache(partial(find_depth_maps, self._scene, self._device)),
            adjustment=adjustment,
            exposures=self._team.lead(self._exposures),
        )
        self._method, self._identity = self._build_method()
        self._identity |= request.additions.identity()
        placer.check(config, self._method)
        if self._device.type == "cuda":
            check_device(config, self._scene, self._device)

    def execute(self, watchers: Sequence[Watcher] = ()) -> Result:
        team, folder = self._team, self._folder
        with ExitStack() as stack:
            team.lead(lambda: stack.enter_context(folder.locked()))
            should_stop = stack.enter_context(stop_requests())
            with repeatable_threads() if self._device.type == "cpu" else nullcontext():
                trainer = self._trainer(stack)
                saver = Saver(trainer, folder, self._identity, self._up)
                stack.enter_context(self._explaining_failures(trainer, saver))
                self._train(trainer, saver, watchers, should_stop)
                self._recover(trainer, saver)
                schedule, placement = trainer.schedule, trainer.placement
                seconds = schedule.seconds
                saver.make_room()
                team.lead(saver.save_all)
                self._guard_the_saved_model(trainer)
                if not (schedule.is_over or self._is_called_off):
                    where = f"Stopped and saved at step {schedule.done:,}"
                    raise Interrupted(f"{where}. {self._to_go_on(self._config)}")
                trainer.step.release()
                keeps = placement.holds_all or (team.rank and isinstance(placement, Sharded))
                held = saver.with_up(trainer.finish(placement.table)) if keeps else None
            drawing = self._renderer(trainer, held)
            facts = self._facts(trainer, seconds) | placement.metrics()
            metrics = team.lead(lambda: self._score(trainer, drawing, facts))
            if folder.replaced:
                team.lead(folder.publish)
                self._placer.replaced_run()
            return Result(metrics, folder.home, held, team.rank)

    def _check_method(self, config: Config) -> None:
        if config.nerf != Config().nerf:
            log.warning("The settings of nerf do nothing without --method nerf.")
        if config.optimizer != "lm" and dataclasses.replace(config.lm, joint=False) != Config().lm:
            log.warning("The settings of lm do nothing without --optimizer lm.")
        if (strategy := config.splats.growth.strategy) != Config().splats.growth.strategy:
            flag = f"--splats.growth.strategy {strategy}"
            self._request.additions.refuse(["densification"], flag, "which is another rule")
        self._factory = self._request.method or find_method(config.method)

    def _start_from(self, config: Config) -> tuple[Config, Gaussians | None]:
        """The settings that --init leads to, and the Gaussians that it gives."""
        path = Path(config.init)
        # The other placers read a model a part at a time, and refuse a field by name.
        if type(self._placer) is Placer and isinstance(field := read_field(path), RadianceField):
            seeds = surface_splats(field.to(self._device), _SEEDING_PIXELS)
            if not len(seeds):
                raise InputError(path, "shows no surface", "Train it longer, or start without it")
            return config, seeds
        initial = self._placer.initial_model(path)
        return _adopting(config, initial), initial

    def _adjustment(self, scene: Scene) -> Adjustment | None:
        """From the photos at their own size, so that a run finds the same when it goes on."""
        config, settings = self._config, self._config.splats
        if config.method == "nerf" or not (settings.refine_poses and settings.bundle_adjust):
            return None
        training = dataclasses.replace(scene, views=scene.split(config.eval)[0])
        # Blocks become one model, which has one focal length.
        return adjust(training, may_zoom=self._out is not None)

    def _exposures(self) -> Exposures | None:
        settings = self._config.splats
        if self._config.method == "nerf" or not (settings.exposure and settings.correction_caution):
            return None
        return find_exposures(self._scene)

    def _build_method(self) -> tuple[Method, dict[str, Any]]:
        """The method, and what must not change when its run goes on."""
        method = self._factory(self._setup)
        identity = run_identity(self._scene, method.name, self._config.splats)
        if method.name == "dynamic":
            identity["setting of dynamic.model"] = self._config.dynamic.model
        return method, identity

    def _check_folder(self) -> bool:
        """Whether there is a checkpoint to go on from."""
        self._folder.check_free(self._request.resume, self._request.overwrite)
        return self._request.resume and self._folder.checkpoint.exists()

    def _trainer(self, stack: ExitStack) -> Trainer:
        folder, continues = self._folder, self._team.lead(self._check_folder)
        if self._request.resume and not continues:
            log.info(f"{folder.path} has no checkpoint yet, so training starts from the beginning.")
        ranks = f"{self._team.size} ranks of " * (self._team.size > 1)
        log.info(
            f"Training on {len(self._scene.views)} photos ({len(self._test_views)} held out) with "
            f"{ranks}{describe_device(self._device)}, into {folder.home}"
        )
        if folder.replaced:
            log.info(f"The old run stays until this one is complete. It trains in {folder.path}")
        trainer = self._placer.trainer(
            Start(
                self._config,
                self._setup,
                self._method,
                folder,
                continues,
                self._identity,
                stack,
                self._request.additions,
            )
        )
        trainer.seen = self._seen
        self._team.lead(self._open_folder)
        return trainer

    def _open_folder(self) -> None:
        if self._request.overwrite:
            self._folder.clear()
        divergence.remember(self._folder, has_own_checkpoint=not self._config.offload)
        self._folder.metrics.unlink(missing_ok=True)  # Its presence marks a finished run.
        write_config(self._config, self._folder.config)
        TrainedCameras.of(self._as_given, self._seen).write(self._folder.cameras)
        if self._out:  # A block's scene is kept by the run that it is a part of.
            self._request.keep(self._loaded)

    def _train(
        self,
        trainer: Trainer,
        saver: Saver,
        watchers: Sequence[Watcher],
        should_stop: Callable[[], bool],
    ) -> None:
        schedule, team, additions = trainer.schedule, self._team, self._request.additions
        live = LiveRun(
            self._scene,
            unseen(self._scene, self._test_views, self._seen) if watchers else [],
            self._folder.path,
            partial(self._preview, trainer),
            lambda: saver.with_up(trainer.model()),
            saver.save_all_if_fit,
            should_stop,
        )
        reporters: list[reporting.Reporter] = []

        def open_reporters() -> None:
            reporters.extend(stack.enter_context(watcher(live)) for watcher in watchers)
            if self._config.tensorboard:
                board = reporting.tensorboard_reporter(self._folder.tensorboard, schedule.done + 1)
                reporters.append(stack.enter_context(board))
            reporters.append(stack.enter_context(reporting.console_reporter()))

        def between_steps(progress: Progress) -> tuple[bool, bool]:
            with schedule.paused():
                for report in reporters:
                    report(progress)
                stops = additions.callback is not None and call_back(progress)
            return stops, saver.is_due(self._config.checkpoint_seconds)

        def call_back(progress: Progress) -> bool:
            try:
                return additions.asks_to_stop(StepReport(**vars(progress), model=trainer.model))
            except Exception:  # A mistake in it must not cost the run.
                saver.checkpoint_if_possible()
                raise

        if additions.callback:
            trainer.settle_interval = 1

        with ExitStack() as stack:
            with schedule.paused():
                team.lead(open_reporters)
            try:
                for progress in trainer.run(lambda: should_stop() or self._is_called_off):
                    self._is_called_off, is_due = team.lead(partial(between_steps, progress))
                    if is_due:
                        trainer.check_values()
                        team.lead(saver.checkpoint_if_possible)
            except InputError:
                # Other ranks may be in the middle of a step.
                if team.size == 1:
                    saver.checkpoint_if_possible()
                raise
            with schedule.paused():
                team.lead(stack.close)

    def _recover(self, trainer: Trainer, saver: Saver) -> None:
        """A run that is stopped just after a round or a reset has no model worth writing yet."""
        schedule = trainer.schedule
        if schedule.is_recovering:
            self._team.lead(saver.checkpoint_if_possible)
            log.info(
                f"Training on to step {schedule.recovered_at:,}, until the model has recovered "
                "from its last round."
                + " A second Ctrl-C leaves just the checkpoint."
                * (not self._is_called_off)
            )
            for _ in trainer.run(lambda: not schedule.is_recovering):
                pass

    def _guard_the_saved_model(self, trainer: Trainer) -> None:
        if self._team.lead(RunFolder(self._folder.before_resume).model.is_file):
            latest = self._renderer(trainer, None)
            undo = partial(divergence.undo_if_ruined, self._folder, latest, self._scene)
            if verdict := self._team.lead(undo):
                raise divergence.Diverged(verdict)
            self._team.lead(partial(divergence.forget, self._folder))

    @contextmanager
    def _explaining_failures(self, trainer: Trainer, saver: Saver) -> Iterator[None]:
        first_step = trainer.schedule.done
        try:
            yield
        except NotFinite as error:
            has_checkpoint = self._team.rank or self._folder.checkpoint.exists()
            kept = "The last good checkpoint is kept" if has_checkpoint else "Nothing is saved"
            remedy = "Lower any rate that you raised, and check your own loss or method"
            raise NotFinite(f"{error}. {kept}. {remedy}. Otherwise: {REPORT}.") from None
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # Other ranks would be in the middle of a step.
            if self._team.size == 1:
                saver.checkpoint_without_memory(error)
            config = dataclasses.replace(self._config, downscale=self._downscale)
            # A run that only has to save and score needs less when it has not also trained.
            is_trained = trainer.schedule.is_over and trainer.schedule.done > first_step
            flags = [] if is_trained else for_less_memory(config, self._scene, trainer, error)
            what = f"{plain_failure(error)} The run is at step {trainer.schedule.done:,}."
            raise OutOfMemory(f"{what} {self._to_go_on(config, flags)}") from error

    def _to_go_on(self, config: Config, flags: Sequence[str] = ()) -> str:
        return to_go_on(self._out, config, flags, self._request.additions.changes_training)

    def _preview(self, trainer: Trainer) -> Gaussians:
        model = trainer.preview()
        if not has_own_render(self._method):
            return model
        frames = own_frames(
            self._method, trainer.placement.preview(), max(1, trainer.schedule.done)
        )
        return drawn_by(frames, model)

    def _renderer(self, trainer: Trainer, held: Gaussians | None) -> Renderer:
        """Of all rows, wherever they are. Every rank calls this, and a led task may use it."""
        method, steps, config = self._method, trainer.schedule.done, self._config

        def drawer(rows: Table) -> Callable[[Camera], Rendering]:
            if has_own_render(method):
                return own_frames(method, trainer.step.up_to_date(rows, steps), steps)
            return renderer_for(
                trainer.finish(rows).to(self._device) if held is None else held
            ).draw

        settings = config.nerf if config.method == "nerf" else config.splats
        frames = trainer.placement.drawing(drawer)
        return FunctionRenderer(frames, settings.background, self._device)

    def _facts(self, trainer: Trainer, train_seconds: float) -> dict[str, Any]:
        return {
            "gaussians": len(trainer.placement),
            "steps": trainer.schedule.done,
            **self._request.additions.for_metrics(),
            **self._team.lead(lambda: self._method.report(trainer.placement.table)),
            "train_seconds": train_seconds,
            "photo_wait_seconds": trainer.feed.wait_seconds,
            "peak_memory_bytes": memory.peak_bytes(self._device),
            "device": self._device.type,
            "hardware": describe_device(self._device),
            "offset": list(self._scene.offset),
            "georeference": self._scene.georeference,
        } | ({"drawn_by": self._config.method} if has_own_render(self._method) else {})

    def _score(self, trainer: Trainer, model: Renderer, facts: dict[str, Any]) -> dict[str, Any]:
        scene = self._scene
        shown = (self._test_views or scene.views)[0]
        write_png(self._folder.preview, model.draw(world_camera(scene, shown)).as_bytes())
        ply = ply_to_score(self._method, self._folder)
        method = self._method if isinstance(self._method, SplatMethod) else None
        lenses = method.corrections.vignettes(trainer.placement.table) if method else ()
        scores = score_held_out(model, scene, self._test_views, self._seen, ply, vignettes=lenses)
        metrics = {"version": METRICS_VERSION, **scores, **facts}
        if method:
            refined, limit = (
                with_refined_poses(self._as_given, self._folder.path),
                self._config.max_gaussians,
            )
            metrics["diagnosis"] = diagnose(model, refined, metrics, limit, lenses)
        metrics["total_seconds"] = (
            trainer.schedule.earlier_seconds + time.perf_counter() - self._launched
        )
        write_text(self._folder.metrics, json.dumps(metrics, indent=2) + "\n")
        return metrics


def _adopting(config: Config, initial: Gaussians) -> Config:
    """A model goes on in the mode it was trained in, with all its harmonics in use at once."""
    antialiased = config.splats.antialiased or initial.antialiased
    splats = dataclasses.replace(config.splats, antialiased=antialiased, sh_interval=0)
    return dataclasses.replace(config, splats=splats)


def run_identity(training_scene: Scene, method: str, settings: SplatSettings) -> dict[str, Any]:
    """A different set of photos could have held-out ones among those already trained on."""
    names = "\n".join(view.name for view in training_scene.views)
    digest = hashlib.sha256(names.encode("utf-8", "replace")).hexdigest()[:8]
    return {
        "method": method,
        "SH degree": settings.sh_degree,
        "setting of splats.exposure": settings.exposure,
        "setting of splats.refine_poses": settings.refine_poses,
        "set of training photos": f"{len(training_scene.views)} photos, hash {digest}",
        "offset": list(training_scene.offset),
    }
