"""splatkit.benchmark: several scenes trained and scored alike, for a paper's table.

Each scene gets a process of its own, so that its peak memory is its own, and so that a crash or the
system's out-of-memory killer costs only that scene.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from filelock import FileLock, Timeout

from splatkit.api import PathLike
from splatkit.api.results import MEASURED, Results, Row
from splatkit.core.errors import InputError, RunFailed, log, wrong_type
from splatkit.core.files import WriteError, write_text
from splatkit.core.resources import own_program
from splatkit.scenes.text import read_record, reading
from splatkit.training.config import (
    Config,
    read_config,
    read_stored_config,
    with_changes,
    write_config,
)
from splatkit.training.run_folder import RunFolder
from splatkit.training.signals import Interrupted, stop_requests

VERSION = 1
_SETTINGS, _RESULT, _LOCK = "settings.toml", "result.json", ".lock"
Stop = Callable[[], bool]


def benchmark(
    scenes: Sequence[PathLike],
    out: PathLike,
    *,
    config: PathLike | Sequence[PathLike] | None = None,
    lpips: bool = True,
    **settings: Any,
) -> Results:
    """Train each capture with photos held out, score it, and tabulate the results.

    Call it again to go on: finished scenes are kept, an interrupted one resumes, and one that
    failed is tried again. A failure raises nothing; see `Results.failed`.

    Args:
        scenes: the captures' paths.
        out: a folder for a run of each scene, `results.md` and `results.csv`. It takes only the
            settings that it began with.
        config: a preset's name or a TOML file, or a list of them in which the later win.
        lpips: also measure LPIPS, whose network is a download of 553 MB, once.
        settings: any setting of config.toml, such as `steps=7000`, for all scenes.
    """
    paths, chosen = _paths(scenes), _settings(config, settings)
    if not isinstance(out, str | os.PathLike):
        raise wrong_type("out", out, "Pass a folder")
    out = Path(out).absolute()
    folders = [RunFolder(out / _folder_name(path)) for path in paths]
    with _locked(out), stop_requests() as should_stop:
        _keep_to_settings(out, chosen)
        for path in paths:  # Now, and not after the hours that the scenes before it take.
            if not (path.exists() or (out / _folder_name(path)).exists()):
                log.warning(f"{path} does not exist, so it will fail when its turn comes.")
        rows = [
            _recorded(Row(name, str(path), str(folder.path)))
            for name, path, folder in zip(_names(paths), paths, folders, strict=True)
        ]
        for index, (row, folder) in enumerate(zip(rows, folders, strict=True)):
            is_kept = row.psnr is not None
            log.info(f"Scene {index + 1} of {len(rows)}: {row.scene}" + ", done" * is_kept)
            try:
                rows[index] = row = row if is_kept else _trained(row, folder, chosen, should_stop)
                if lpips and row.lpips is None and not should_stop():
                    rows[index] = _with_lpips(row, chosen, should_stop)
            except (RunFailed, InputError) as error:
                if not should_stop():
                    log.warning(f"{row.scene} failed. {error}")
                    rows[index] = replace(row, error=str(error))
            results = Results(rows)
            write_text(out / "results.md", results.markdown)
            write_text(out / "results.csv", results.csv)
            if should_stop():
                raise Interrupted("Stopped. Repeat the command to go on.")
    return results


def _paths(scenes: Sequence[PathLike]) -> list[Path]:
    given = [scenes] if isinstance(scenes, str | os.PathLike) else list(scenes)
    if not given:
        raise InputError("scenes", "are missing", "Pass one capture or more")
    paths: dict[str, Path] = {}
    for scene in given:
        if not isinstance(scene, str | os.PathLike):
            raise wrong_type("scenes", scene, "Pass the captures' paths")
        if (real := os.path.realpath(scene)) in paths:
            raise InputError(scene, "is listed twice, and would count twice", "List it once")
        paths[real] = Path(os.path.abspath(scene))  # noqa: PTH100 - A link keeps its own name.
    return list(paths.values())


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest end of each path that no other has."""

    def name(path: Path) -> str:
        for count in range(1, len(path.parts)):
            if sum(other.parts[-count:] == path.parts[-count:] for other in paths) == 1:
                return "/".join(path.parts[-count:])
        return path.as_posix()

    return [name(path) for path in paths]


def _folder_name(path: Path) -> str:
    """It depends on the capture alone, so the list may grow, shrink or change its order."""
    real = Path(os.path.realpath(path))
    words = re.sub(r"\W+", "-", real.name).strip("-")[:40] or "scene"
    return f"{words}-{hashlib.sha256(os.fsencode(real)).hexdigest()[:8]}"


def _settings(config: PathLike | Sequence[PathLike] | None, given: dict[str, Any]) -> Config:
    chosen = Config()
    for source in [config] if isinstance(config, str | os.PathLike) else config or ():
        chosen = read_config(source, chosen)
    chosen = with_changes(chosen, given)
    if "scene" in given or ("eval" in given and not chosen.eval) or chosen.init or chosen.update:
        cause = "do not go with a benchmark, which trains each scene anew with photos held out"
        raise InputError("--scene, --no-eval, --init and --update", cause, "Leave them out")
    # Importing runs code, and a config file may have come from anyone.
    if ":" in chosen.method and "method" not in given:
        cause = f"names the outside method {chosen.method}, which a file alone may not import"
        raise InputError("--config", cause, "Pass it as --method too")
    return replace(chosen, scene="", eval=True)


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    lock = FileLock(out / _LOCK, timeout=0)
    try:
        is_used = out.is_dir() and any(not path.name.startswith(".") for path in out.iterdir())
        if is_used and not (out / _SETTINGS).is_file():
            raise InputError(out, "holds files, and no benchmark", "Pass a new folder as --out")
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        cause = "is being written by another benchmark"
        raise InputError(out, cause, "Wait for it, or pass another --out") from None
    except OSError as error:
        raise WriteError(out, error) from error
    try:
        yield
    finally:
        lock.release()


def _keep_to_settings(out: Path, chosen: Config) -> None:
    """One table has one recipe, from the moment that any of its scenes has begun."""
    if not (any(out.glob("*/config.toml")) or any(out.glob(f"*/{_RESULT}"))):
        write_config(chosen, out / _SETTINGS)
    elif changes := list(_changes(asdict(read_stored_config(out / _SETTINGS)), asdict(chosen))):
        remedy = f"Pass another --out, or only --config {out / _SETTINGS} to go on as before"
        raise InputError(out, f"was begun with other settings: {'; '.join(changes)}", remedy)


def _changes(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in old.items():
        if isinstance(value, dict):
            yield from _changes(value, new[name], f"{prefix}{name}.")
        elif value != new[name]:
            yield f"{prefix}{name} was {value!r} and is now {new[name]!r}"


def _recorded(row: Row) -> Row:
    """With the results that it had when it finished, whatever was done to its run since."""
    if not (path := Path(row.run) / _RESULT).is_file():
        return row
    record = read_record(path)
    with reading(path):
        if record["version"] != VERSION:
            raise InputError(path, f"has version {record['version']!r:.20}", "Update splatkit")
        return replace(row, **{name: record[name] for name in MEASURED})


def _record(row: Row) -> Row:
    record = {"version": VERSION} | {name: getattr(row, name) for name in MEASURED}
    write_text(Path(row.run) / _RESULT, json.dumps(record, indent=2) + "\n")
    return row


def _trained(row: Row, folder: RunFolder, chosen: Config, should_stop: Stop) -> Row:
    if not folder.metrics.is_file():
        words = ["train", f"--scene={row.capture}", f"--out={folder.path}", *_method(chosen)]
        if folder.config.is_file():  # With the settings that it chose when it began.
            words.append("--resume")
        else:
            words.append(f"--config={folder.path.parent / _SETTINGS}")
            if chosen.offload:
                words.append(f"--offload={Path(chosen.offload, folder.path.name)}")
        _splatkit(words, should_stop)
    metrics = read_record(folder.metrics)
    with reading(folder.metrics):
        if metrics["psnr"] is None:
            remedy = "Add photos, or pass a smaller --capture.test-every and another --out"
            raise InputError(row.capture, "has no held-out photo to score", remedy)
        measured = {name: metrics.get(name) for name in MEASURED}
        measured["test_sizes"] = " ".join(metrics["test_sizes"])
    # Another method's PLY holds less than was scored: of a clip, only the first instant.
    is_plain = read_stored_config(folder.config).method == "splats"
    files = (folder.ply, folder.model) if is_plain else (folder.model, folder.ply)
    written = [file for file in files if file.is_file()]
    measured["file_bytes"] = written[0].stat().st_size if written else None
    return _record(replace(row, **measured))


def _with_lpips(row: Row, chosen: Config, should_stop: Stop) -> Row:
    """Training measures it only where that is cheap. Without it, the other results stand."""
    words = ["eval", row.run, "--json", f"--device={chosen.device}", *_method(chosen)]
    try:
        scores = json.loads(_splatkit(words, should_stop))
    except RunFailed as error:
        reason = str(error)
    else:
        if abs((scores["psnr"] or 0) - (row.psnr or 0)) > 0.05:
            reason = f"{row.run} has changed since it was scored"
        elif (reason := scores["lpips_reason"]) is None:
            return _record(replace(row, lpips=scores["lpips"]))
    if not should_stop():
        log.warning(f"{row.scene} has no LPIPS: {reason.rstrip('.')}.")
    return row


def _method(chosen: Config) -> list[str]:
    return [f"--method={chosen.method}"] * (":" in chosen.method)


def _splatkit(words: Sequence[str], should_stop: Stop) -> bytes:
    """Run a command, pass on what it says, and return its output."""
    said = ["It gave no reason"]

    def relay(lines: IO[str]) -> None:
        for line in filter(None, map(str.rstrip, lines)):
            log.info(line)
            if not said[0].startswith("error: "):
                said[0] = line

    command, environment = own_program("splatkit", *words)
    environment["PYTHONIOENCODING"] = "utf-8"
    with (
        TemporaryFile() as output,
        subprocess.Popen(
            command,
            stdout=output,
            stderr=subprocess.PIPE,
            env=environment,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        (listener := threading.Thread(target=relay, args=[process.stderr])).start()
        try:
            _wait(process, should_stop)
        finally:
            process.kill()
            listener.join()
        if (status := process.returncode) < 0:
            raise RunFailed(f"It was ended by a signal ({signal.strsignal(-status)}).")
        if status:
            raise RunFailed(said[0].removeprefix("error: "))
        output.seek(0)
        return output.read()


def _wait(process: subprocess.Popen[str], should_stop: Stop) -> None:
    """A scheduler's signal may reach this process alone. A run that gets it saves first."""
    while process.poll() is None and not should_stop():
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.2)
    if sys.platform != "win32":  # There it would kill, and the console tells both of Ctrl-C.
        process.terminate()
    process.wait()
