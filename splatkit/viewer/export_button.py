"""The Export button: the model as it stands, in any format, on disk and as a download."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import viser

from splatkit.core.errors import InputError, log
from splatkit.core.files import unused_path
from splatkit.core.gaussians import Gaussians
from splatkit.exporting.upright import stood_up
from splatkit.exporting.whereabouts import check_model
from splatkit.fields.radiance import RadianceField
from splatkit.formats import SUFFIXES, write_model
from splatkit.methods.drawing import for_format
from splatkit.viewer.text import Outcome, brief, overhearing, plain

Model = Gaussians | RadianceField
_LARGEST_DOWNLOAD = 512 * 2**20  # The page holds all of it in memory.
_WRITER = "viewer export"


class Exporter:
    """Only the copy is made where the model may be touched. Another thread writes it."""

    def __init__(self, gui: viser.GuiApi, folder: Path, is_field: bool = False) -> None:
        self._folder = folder
        self._writer: threading.Thread | None = None
        with gui.add_folder("Export", order=4, expand_by_default=False):
            suffixes = (".safetensors",) if is_field else SUFFIXES
            first = suffixes[0] if is_field else ".ply"
            self._suffix = gui.add_dropdown("Format", suffixes, initial_value=first)
            self.button = gui.add_button("Export model", icon=viser.Icon.DOWNLOAD)
            self._bar = gui.add_progress_bar(100, animated=True, visible=False)
            self.outcome = Outcome(gui)

    def export(
        self, model: Callable[[], Model], stem: str, client: viser.ClientHandle | None
    ) -> None:
        if self.button.disabled:
            return
        try:
            copy = _on_host(model())
        except (InputError, MemoryError, RuntimeError) as error:
            cause = f"The model cannot be copied ({brief(error)})."
            self.outcome.tell(client, "Not exported", cause, failed=True)
            return
        path = unused_path(self._folder, stem, self._suffix.value)
        self.button.disabled = self._bar.visible = True
        self._writer = threading.Thread(
            target=self._oversee, args=(copy, path, client), daemon=True
        )
        self._writer.start()

    def close(self) -> None:
        if self._writer is not None:
            if self._writer.is_alive():
                log.info("Waiting for the export to end.")
            self._writer.join()

    def _oversee(self, model: Model, path: Path, client: viser.ClientHandle | None) -> None:
        """Shows the time that has passed, and the last that the writer has told the terminal."""
        started, said = time.monotonic(), list[logging.LogRecord]()

        def note(record: logging.LogRecord) -> None:
            if (record.threadName or "").startswith(_WRITER):
                said.append(record)

        try:
            with overhearing(note), ThreadPoolExecutor(1, _WRITER) as pool:
                writing = pool.submit(_write, model, path)
                while not writing.done():
                    facts = {"Writing": f"{path.name}, for {time.monotonic() - started:.0f} s"}
                    self.outcome.show(facts | ({"Now": said[-1].getMessage()} if said else {}))
                    wait([writing], 1)
            warnings = [each.getMessage() for each in said if each.levelno >= logging.WARNING]
            self.outcome.tell(client, "Exported", writing.result())
            if warnings:
                self.outcome.show({"Exported": writing.result(), "Warning": " ".join(warnings)})
            if client is not None and path.stat().st_size <= _LARGEST_DOWNLOAD:
                client.send_file_download(plain(path.name), path.read_bytes())
        except InputError as error:
            self.outcome.tell(client, "Not exported", str(error), failed=True)
        except Exception as error:  # The page must not be left waiting.
            cause = f"Writing {path} failed ({brief(error)})."
            self.outcome.tell(client, "Not exported", cause, failed=True)
        finally:
            self.button.disabled = self._bar.visible = False


def _write(model: Model, path: Path) -> str:
    stored = for_format(model, path)
    write_model(stood_up(stored, path) if isinstance(stored, Gaussians) else stored, path)
    is_placed = isinstance(model, Gaussians) and check_model(path, model)
    return f"Wrote {path}" + ". Its coordinates show where on Earth it was taken." * is_placed


def _on_host(model: Model) -> Model:
    if isinstance(model, RadianceField):
        return model.to("cpu")  # A run hands out its field as a copy.
    copy = model.map_columns(lambda column: column.detach().to("cpu", copy=True))
    copy.shared = {name: each.detach().to("cpu", copy=True) for name, each in model.shared.items()}
    return copy
