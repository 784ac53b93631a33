"""splatkit fetch"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from splatkit.cli.parsing import parse
from splatkit.core.terminal import printable
from splatkit.viewer.onnx_runtime import VERSION, fetch_runtime, runtime_files, runtime_folder


@dataclass(frozen=True)
class Flags:
    """Download the runtime that the viewer needs for ONNX models."""

    what: tyro.conf.Positional[Literal["onnx"]]
    """onnxruntime-web, of which 30 MB are kept in the cache folder."""
    archive: Path | None = None
    """Its npm package, for a machine that is offline."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(Flags, "fetch", arguments)
    if flags.archive or not runtime_files():
        fetch_runtime(flags.archive)
    print(printable(f"onnxruntime-web {VERSION} is in {runtime_folder()}"))
