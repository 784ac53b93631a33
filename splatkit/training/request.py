"""From what a user asked for to a run: which settings win, and which folder it goes to."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from splatkit.core.errors import InputError
from splatkit.training.config import Config
from splatkit.training.config_file import read_config, read_stored_config, with_changes
from splatkit.training.registry import MethodFactory, is_built_in, method_name
from splatkit.training.run_folder import RunFolder, default_folder

# A preset or a file, or several that are laid over one another.
Configs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True, eq=False)
class Request:
    """`method` is None where the config names it."""

    config: Config
    method: MethodFactory | None
    folder: RunFolder
    resume: bool
    overwrite: bool


def resolve(
    overrides: dict[str, object],
    config: Configs | None = None,
    out: Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    method: MethodFactory | None = None,
) -> Request:
    """Settings are the defaults, then the resumed run's, then `config`'s, then `overrides`."""
    if method is not None:
        overrides = overrides | {"method": method_name(method)}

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
        out = default_folder(_scene_name(settings), resume or overwrite, partial(_ran, settings))
    folder = RunFolder(out).for_run(resume, overwrite)
    if resume and folder.config in folder.existing_files():
        settings = _resumed(asked, folder)
    _scene_name(settings)
    if settings.method == "auto" and (settings.blocks or settings.update):
        settings = with_changes(settings, {"method": "splats"})
    if settings.offload:
        # It could never move the rows that are not in memory.
        settings = with_changes(settings, {"splats": {"penalize_unseen": False}})
    if settings.init and settings.optimizer == "lm":
        settings = with_changes(settings, {"splats": {"growth": {"strategy": "none"}}})

    # Importing runs code, and a config file may have come from anyone.
    if not is_built_in(settings.method) and ":" in settings.method and "method" not in overrides:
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
    return Request(with_changes(settings, paths), method, folder, resume, overwrite)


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
    return Path(earlier.scene).resolve() == Path(settings.scene).resolve()


def _scene_name(settings: Config) -> str:
    if not settings.scene:
        remedy = "Pass the folder of a capture, or the --out of a run with --resume"
        raise InputError("--scene", "is missing", remedy)
    path = Path(settings.scene).resolve()
    return (path.stem if path.is_file() else path.name) or "scene"
