"""A benchmark's table, as numbers, Markdown and CSV."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from statistics import fmean
from typing import Any

from splatkit.core.terminal import printable


@dataclass(frozen=True)
class Row:
    """One scene of a benchmark. What was not measured is None.

    Attributes:
        scene: the end of its path, as long as it takes to tell it from the others.
        capture, run: the folders of its photos and of its run.
        error: why it failed, if it did.
        psnr, ssim, lpips: means over its `test_images` held-out photos, of `test_sizes` pixels.
        train_seconds: of training alone, on `hardware`.
        peak_memory_bytes: the most that its process held: on the GPU where `device` is cuda, else
            on the host. For a run that was resumed, since then.
        file_bytes: of scene.ply, or of model.safetensors for a method other than splats.
    """

    scene: str
    capture: str
    run: str
    error: str | None = None
    psnr: float | None = None
    ssim: float | None = None
    lpips: float | None = None
    train_seconds: float | None = None
    gaussians: int | None = None
    peak_memory_bytes: int | None = None
    file_bytes: int | None = None
    steps: int | None = None
    test_images: int | None = None
    test_sizes: str | None = None
    device: str | None = None
    hardware: str | None = None


MEASURED = [field.name for field in fields(Row)][4:]
# Each averaged column's heading, its unit, and its decimals in Markdown.
_COLUMNS = {
    "psnr": ("PSNR", 1, 2),
    "ssim": ("SSIM", 1, 3),
    "lpips": ("LPIPS", 1, 3),
    "train_seconds": ("Time (s)", 1, 1),
    "gaussians": ("Gaussians", 1, 0),
    "peak_memory_bytes": ("Peak memory (MB)", 1e6, 0),
    "file_bytes": ("File (MB)", 1e6, 1),
    "steps": ("Steps", 1, 0),
}


@dataclass(frozen=True)
class Results:
    """What `splatkit.benchmark` found: a row for each scene, in the order given."""

    rows: Sequence[Row]

    @property
    def failed(self) -> list[Row]:
        """The scenes that have an `error` in place of results."""
        return [row for row in self.rows if row.error]

    @property
    def mean(self) -> dict[str, float | None]:
        """Over the scenes that finished. None for a column that any of those lacks."""
        columns = {name: [getattr(row, name) for row in self._finished] for name in _COLUMNS}
        return {
            name: fmean(values) if values and None not in values else None
            for name, values in columns.items()
        }

    @property
    def markdown(self) -> str:
        """A table, and below it the hardware and any scene that is missing."""
        lines = [["Scene", *(heading for heading, _, _ in _COLUMNS.values()), "Test photos"]]
        for row in self.rows:
            photos = f"{row.test_images} of {row.test_sizes}" if row.test_images else ""
            lines.append([_escaped(row.scene), *_figures(vars(row)), photos])
        lines.append([f"**{self._mean_name}**", *_figures(self.mean), ""])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        table = [
            f"| {' | '.join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])} |"
            for name, *cells in lines
        ]
        return "\n\n".join(["\n".join(table), *map(_escaped, self._notes())]) + "\n"

    @property
    def csv(self) -> str:
        """A line for each scene, unrounded, and the mean last."""
        text = io.StringIO()
        writer = csv.DictWriter(text, ["scene", *MEASURED, "error"], lineterminator="\n")
        writer.writeheader()
        for row in self.rows:
            # A spreadsheet would run a cell that starts so. With ./ a name is still its path.
            name = re.sub(r"^(?=[=+\-@\s])", "./", row.scene)
            error = row.error and re.sub(r"^(?=[=+\-@\s])", "'", row.error)
            measured = {column: getattr(row, column) for column in MEASURED}
            writer.writerow({"scene": _text(name), **measured, "error": error and _text(error)})
        writer.writerow({"scene": self._mean_name, **self.mean})
        return text.getvalue()

    def as_dict(self) -> dict[str, Any]:
        """What `splatkit benchmark --json` prints."""
        return {
            "scenes": [asdict(row) for row in self.rows],
            "mean": self.mean,
            "finished": len(self._finished),
            "failed": len(self.failed),
        }

    def __str__(self) -> str:
        return self.markdown

    @property
    def _finished(self) -> list[Row]:
        return [row for row in self.rows if row.psnr is not None]

    @property
    def _mean_name(self) -> str:
        done, count = len(self._finished), len(self.rows)
        return "Mean" if done == count else f"Mean of {done} of {count}"

    def _notes(self) -> list[str]:
        machines: dict[str, list[str]] = {}
        for row in self._finished:
            memory = "GPU's" if row.device == "cuda" else "host's"
            machines.setdefault(f"{row.hardware}; memory is the {memory}", []).append(row.scene)
        notes = [
            f"Trained on {machine}" + f": {', '.join(names)}" * (len(machines) > 1) + "."
            for machine, names in machines.items()
        ]
        for row in self.rows:
            if row.psnr is None:
                state = f"Failed: {row.scene}. {row.error}" if row.error else None
                notes.append(state or f"Not finished: {row.scene}.")
        return notes


def _figures(values: dict[str, Any]) -> list[str]:
    return [
        "-" if values[name] is None else f"{values[name] / unit:,.{decimals}f}"
        for name, (_, unit, decimals) in _COLUMNS.items()
    ]


def _text(text: str) -> str:
    """On one line, and with a file name's bytes that are no Unicode spelled out."""
    return printable(text).replace("\n", r"\n").encode("utf-8", "backslashreplace").decode()


def _escaped(text: str) -> str:
    """An underscore within a word means nothing to Markdown."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _text(text))
