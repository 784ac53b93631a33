"""From what a user asked for to a run: which settings win, which method, and which folder."""

from __future__ import annotations

import dataclasses
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from splatkit.core.errors import InputError
from splatkit.methods.context import Method, Setup
from splatkit.methods.dynamic.method import DynamicMethod
from splatkit.methods.elastic.method import ElasticMethod
from splatkit.methods.reflective.method import ReflectiveMethod
from splatkit.methods.splats.method import SplatMethod
from splatkit.methods.surface.method import SurfaceMethod
from splatkit.scenes import Scene, load_scene
from splatkit.scenes.kept import as_loaded
from splatkit.scenes.unposed import holds_video
from splatkit.training.additions import Additions
from splatkit.training.config import Config, read_config, read_stored_config, with_changes
from splatkit.training.run_folder import RunFolder, default_folder
from splatkit.training.run_scene import find_capture, require_photos, scene_of_run, solve_of

MethodFactory = Callable[[Setup], Method]
# A preset or a file, or several that are laid over one another.
Configs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True, eq=False)
class Request:
    """`method` is None where the config names it, and `scene` where the config says where it is.

    `names_scene` is False where only the resumed run's own settings do.
    """

    config: Config
    method: MethodFactory | None
    folder: RunFolder
    resume: bool
    overwrite: bool
    scene: Scene | None = None
    additions: Additions = dataclasses.field(default_factory=Additions)
    names_scene: bool = True

    def load_scene(self) -> Scene:
        config, path = self.config, Path(self.config.scene)
        if self.scene:
            return self.scene
        if not (self.resume and self.folder.cameras.is_file()):
            solve = solve_of(Path(config.init), path) if config.init else None
            return load_scene(path, config.capture, hold_out=config.eval, solve=solve)
        # A damaged photo stops a run, which must go on with the one that replaces it.
        given = path if self.names_scene else None
        scene = scene_of_run(self.folder, config, given, takes_edits=True)
        require_photos(scene, config)
        return scene

    def keep(self, scene: Scene) -> None:
        """Let the run's folder stand alone. `scene` is what `load_scene` gave."""
        config, kept = self.config, self.folder.kept
        has_begun = self.resume and (self.folder.checkpoint.exists() or self.folder.blocks.is_dir())
        is_kept = has_begun and kept.exists() and kept.was_read_with(config.capture, config.eval)
        if not is_kept or (scene.path != kept.folder and kept.has_edits_at(scene.path)):
            scene = as_loaded(scene, config.downscale) if self.scene else scene
            kept.keep(scene, config.capture, config.eval, config.splats.surface.normals)


def resolve(
    overrides: dict[str, object],
    config: Configs | None = None,
    out: Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    method: MethodFactory | None = None,
    scene: Scene | None = None,
) -> Request:
    """Settings are the defaults, then the resumed run's, then `config`'s, then `overrides`."""
    if method is not None:
        overrides = overrides | {"method": method_name(method)}

    if scene is not None:
        overrides = overrides | _settings_of(scene, overrides)
    sources = [config] if isinstance(config, str | os.PathLike) else list(config or ())

    def asked(base: Config) -> Config:
        for source in sources:
            base = read_config(source, base)
        return with_changes(base, overrides)

    settings = asked(Config())
    if settings.init:
        # A trained model leans on its large Gaussians, and a short run could not replace them.
        settings = asked(with_changes(Config(), {"splats": {"growth": {"clearance": 0.0}}}))
    if settings.update:
        settings, out = (
            _updating(asked, Path(settings.update), out, overwrite),
            Path(settings.update),
        )
        resume = False
    if out is None:
        out = default_folder(
            _scene_name(settings, scene), resume or overwrite, partial(_ran, settings)
        )
    folder = RunFolder(out).for_run(resume, overwrite)
    names_scene = bool(settings.scene)
    if is_resumed := resume and folder.config in folder.existing_files():
        settings = _resumed(asked, folder)
        if not names_scene and (place := find_capture(folder, settings.scene)):
            settings = dataclasses.replace(settings, scene=str(place))
    if not (resume and folder.kept.exists()):
        _scene_name(settings, scene)
    if settings.method == "auto" and (settings.blocks or settings.update):
        settings = with_changes(settings, {"method": "splats"})
    if (
        settings.method == "dynamic"
        and not (scene or is_resumed)
        and holds_video(Path(settings.scene))
    ):
        settings = with_changes(settings, {"capture": {"clip": True}})
    if settings.offload:
        # It could never move the rows that are not in memory.
        settings = with_changes(settings, {"splats": {"penalize_unseen": False}})
    if settings.init and settings.optimizer == "lm":
        settings = with_changes(settings, {"splats": {"growth": {"strategy": "none"}}})

    # Importing runs code, and a config file may have come from anyone.
    if ":" in settings.method and "method" not in overrides:
        cause = f"names the outside method {settings.method}, which a file alone may not import"
        raise InputError(
            sources[-1] if sources else folder.config, cause, "Pass it as --method too"
        )
    if overwrite and settings.init:
        start = Path(settings.init).resolve()
        old = RunFolder(folder.home)
        if start in (path.resolve() for path in (old.path, old.model, old.ply, folder.path)):
            cause = "is the model to start from, and --overwrite would delete it"
            raise InputError(settings.init, cause, "Pass another --out")
    paths = {
        name: str(Path(path).absolute())
        for name in ("scene", "init", "offload", "update")
        if (path := getattr(settings, name))
    }
    settings = with_changes(settings, paths)
    return Request(settings, method, folder, resume, overwrite, scene, names_scene=names_scene)


def _settings_of(scene: Scene, overrides: dict[str, object]) -> dict[str, object]:
    """A loaded scene has its size and its split already. A user's own views have no path."""
    for name in ("downscale", "eval", "capture"):
        if name in overrides:
            cause = "cannot change a scene that is loaded already"
            raise InputError(name, cause, "Pass it to load_scene, or pass the scene's path")
    has_test_views = any(view.split == "test" for view in scene.views)
    path = scene.path if scene.settings else ""
    return {"scene": path, "downscale": 1.0} | scene.settings | {"eval": has_test_views}


def _updating(
    asked: Callable[[Config], Config], model: Path, out: Path | None, overwrite: bool
) -> Config:
    """The model's own settings, but for those of its capture."""
    folder = RunFolder(model)
    if not folder.manifest.is_file():
        raise InputError(model, "is not a finished run of --blocks", "Pass one as --update")
    if overwrite or (out is not None and out.resolve() != model.resolve()):
        remedy = "Leave out --out and --overwrite; copy the folder first to keep the old model"
        raise InputError("--update", "changes the model in place", remedy)
    stored = read_stored_config(folder.config)
    return asked(dataclasses.replace(stored, scene="", capture=Config().capture, ranks=1))


def _resumed(asked: Callable[[Config], Config], folder: RunFolder) -> Config:
    earlier = read_stored_config(folder.config)
    settings = asked(earlier)
    # A run ends at the first of its limits, so a new length takes the place of the old.
    lengths = ("steps", "time_limit")
    changed = {n for n in (*lengths, "effort") if getattr(settings, n) != getattr(earlier, n)}
    if changed:
        settings = with_changes(settings, dict.fromkeys(set(lengths) - changed, 0))
    # These two were decided when the run began, from the model that it started from.
    if earlier.init:
        decided = {name: getattr(earlier.splats, name) for name in ("antialiased", "sh_interval")}
        settings = dataclasses.replace(settings, splats=with_changes(settings.splats, decided))
    return settings


def _ran(settings: Config, folder: RunFolder) -> bool:
    """Whether `folder` is a run on the same capture."""
    try:
        earlier = read_config(folder.config, Config())
    except InputError:
        return False
    return (find_capture(folder, earlier.scene) or Path(earlier.scene)).resolve() == Path(
        settings.scene
    ).resolve()


def _scene_name(settings: Config, scene: Scene | None) -> str:
    if not (settings.scene or scene):
        remedy = "Pass the folder of a capture, or the --out of a run with --resume"
        raise InputError("--scene", "is missing", remedy)
    path = Path(scene.path if scene else settings.scene).resolve()
    return (path.stem if path.is_file() else path.name) or "scene"


BUILT_IN: dict[str, type[SplatMethod]] = {
    "splats": SplatMethod,
    "elastic": ElasticMethod,
    "dynamic": DynamicMethod,
    "surface": SurfaceMethod,
    "reflective": ReflectiveMethod,
}


def _by_scene(setup: Setup) -> Method:
    return DynamicMethod(setup) if setup.scene.is_clip else SplatMethod(setup)


def find_method(name: str) -> MethodFactory:
    """A built-in method, or `package.module:Class`, looked for in the current folder last."""
    if name in BUILT_IN or name == "auto":
        return BUILT_IN.get(name, _by_scene)
    remedy = (
        f"Use auto, {', '.join(BUILT_IN)}, nerf, or package.module:Class for a method of your own"
    )
    if ":" not in name:
        raise InputError(f"--method {name}", "is not a method", remedy)
    try:
        with _current_folder_on_path():
            found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"--method {name}", f"cannot be imported ({error})", remedy) from error
    if not (isinstance(found, type) and hasattr(found, "initial_table")):
        raise InputError(f"--method {name}", "is not a method's class", remedy)
    return found


@contextmanager
def _current_folder_on_path() -> Iterator[None]:
    sys.path.append(here := str(Path.cwd()))
    try:
        yield
    finally:
        # The imported module, or another thread, may have added entries after it.
        sys.path[:] = [entry for entry in sys.path if entry is not here]


def method_name(factory: MethodFactory) -> str:
    """The name under which `find_method` would find `factory`."""
    named = getattr(factory, "func", factory)  # through functools.partial
    for name, built_in in BUILT_IN.items():
        if named is built_in:
            return name
    return f"{named.__module__}:{getattr(named, '__qualname__', type(named).__name__)}"
